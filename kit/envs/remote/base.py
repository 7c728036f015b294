"""The options of `connect`, and the task that it returns."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, Literal

from pydantic import BaseModel, Field, ValidationError

from kit.core.episodes import Env, Row
from kit.core.errors import KitError
from kit.core.options import check_names
from kit.envs.identity import digest
from kit.envs.task import Task

# These say how to reach a server. The rest say what the task is, which `kit serve` says itself.
TRANSPORT = ("connections", "replay", "timeout", "patience")
OF_THE_TASK = (
    *("name", "grammar", "max_turns", "max_new_tokens", "max_context", "prompt_tokens", "episode_tokens"),
    *("test", "dev", "baselines", "settings", "model"),
)


class Options(BaseModel, frozen=True, strict=True, allow_inf_nan=False):
    """`kit.connect` explains these. A description says what a value must be."""

    connections: int | None = Field(None, gt=0, description="a whole number above zero")
    replay: bool | None = Field(None, description="True or False")
    timeout: float = Field(60.0, gt=0, description="a number above zero")
    patience: float = Field(60.0, gt=0, description="a number above zero")
    reset: list[dict] = Field([{}], min_length=1, strict=False, description="a dict, or a list of dicts")
    curriculum: bool = Field(False, description="True or False")
    rows: int = Field(1264, gt=0, description="a whole number above zero")
    instructions: str | None = Field(None, description="a string")
    success: str | int | float | None = Field(None, description="a field's name, or a reward to reach")
    reward: Literal["sum", "last"] = Field("sum", description='"sum" or "last"')
    invalid_reward: int | float = Field(-1.0, description="a number")
    stateful: bool = Field(False, description="True or False")
    of_the_task: dict[str, Any] = {}

    @classmethod
    def of(cls, given: Mapping[str, Any]) -> "Options":
        check_names(given, [*sorted(cls.model_fields.keys() - {"of_the_task"}), *OF_THE_TASK], "kit.connect")
        own = {name: value for name, value in given.items() if value is not None}
        if isinstance(own.get("reset"), Mapping):
            own["reset"] = [own["reset"]]
        try:
            return cls(of_the_task={name: own.pop(name) for name in OF_THE_TASK if name in own}, **own)
        except ValidationError as errors:
            name = str(errors.errors()[0]["loc"][0])
            raise KitError(f"{name} must be {cls.model_fields[name].description}, not {given[name]!r:.60}.") from None


class RemoteTask(Task):
    """`meaning` is whatever decides its rewards. The address is no part of that, so a run resumes at another."""

    # Whether success is read from the rewards, for want of any other word of it.
    infers_success = False

    def __init__(self, rows: list[Row], server: Any, env: Callable[[], Env], meaning: Any, **options: Any) -> None:
        self.server = server
        super().__init__(rows, env=_Environments(env, digest(meaning)), concurrency=server.open_at_once, **options)
        self.is_remote = True

    @property
    def _infers_success(self) -> bool:
        return self.infers_success


@dataclass
class _Environments:
    """A run's identity takes in this object's plain values, and does not look into the server behind `build`."""

    build: Callable[[], Env]
    meaning: str

    def __call__(self) -> Env:
        return self.build()

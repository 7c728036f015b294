"""The options of `connect`, and the task that it returns."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, fields
from typing import TYPE_CHECKING, Any

from kit.core.episodes import Env, Row
from kit.core.errors import KitError
from kit.core.options import check_names, check_options
from kit.envs.identity import digest
from kit.envs.task import Task

if TYPE_CHECKING:
    from kit.envs.remote.sessions import Server

# These say how to reach a server. The rest say what the task is, which `kit serve` says itself.
TRANSPORT = ("connections", "replay", "timeout", "patience")
OF_THE_TASK = (
    *("name", "grammar", "max_turns", "max_new_tokens", "max_context", "prompt_tokens", "episode_tokens"),
    *("test", "dev", "baselines", "settings", "model"),
)


@dataclass(frozen=True)
class Options:
    connections: int | None = None
    replay: bool | None = None
    timeout: float = 60.0
    patience: float = 60.0
    reset: Mapping[str, Any] | Sequence[Mapping[str, Any]] = field(default_factory=dict)
    curriculum: bool = False
    rows: int = 1264
    instructions: str | None = None
    success: str | float | None = None
    reward: str = "sum"
    invalid_reward: float = -1.0
    stateful: bool = False
    of_the_task: dict[str, Any] = field(default_factory=dict)

    @classmethod
    def of(cls, given: Mapping[str, Any]) -> "Options":
        own = [option.name for option in fields(cls) if option.name != "of_the_task"]
        check_names(given, [*own, *OF_THE_TASK], "kit.connect")
        given = {name: value for name, value in given.items() if value is not None}
        types = {"connections": int, "rows": int, "timeout": float, "patience": float}
        types |= dict.fromkeys(("replay", "stateful", "curriculum"), bool)
        check_options({name: given.get(name) for name in types}, types, "kit.connect")
        passed_on = {name: given.pop(name) for name in OF_THE_TASK if name in given}
        options = cls(**given, of_the_task=passed_on)
        right = {
            "reset": ("a dict, or a list of dicts", options.resets and all(map(_is_mapping, options.resets))),
            "instructions": ("a string", isinstance(options.instructions, str | None)),
            "success": ("a field's name, or a reward to reach", isinstance(options.success, str | int | float | None)),
            "reward": ('"sum" or "last"', options.reward in ("sum", "last")),
            "invalid_reward": ("a number", isinstance(options.invalid_reward, int | float)),
        }
        for name, (wanted, fits) in right.items():
            if not fits:
                raise KitError(f"{name} must be {wanted}, not {given[name]!r:.60}.")
        return options

    @property
    def resets(self) -> list[Any]:
        return list(self.reset) if isinstance(self.reset, list | tuple) else [self.reset]


class RemoteTask(Task):
    """`meaning` is whatever decides its rewards. The address is no part of that, so a run resumes at another."""

    def __init__(self, rows: list[Row], server: "Server", env: Callable[[], Env], meaning: Any, **options: Any) -> None:
        self.server = server
        super().__init__(rows, env=_Environments(env, digest(meaning)), concurrency=server.open_at_once, **options)


@dataclass
class _Environments:
    """A run's identity takes in this object's plain values, and does not look into the server behind `build`."""

    build: Callable[[], Env]
    meaning: str

    def __call__(self) -> Env:
        return self.build()


def _is_mapping(value: Any) -> bool:
    return isinstance(value, Mapping)

"""A user's own code, called at four moments of a run; and Transformers' callbacks, which its trackers are."""

from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any

from kit.core.episodes import Episode
from kit.core.errors import KitError
from kit.core.options import check_names
from kit.training.config import Config

if TYPE_CHECKING:
    from kit.engine.policy import Policy

NAMES = ("on_model_loaded", "on_before_collect", "on_rollout_complete", "on_step_complete")


class Hooks:
    """`given` is an object with some of these methods, a dict of such functions, or a list of either."""

    def __init__(self, given: Any = None) -> None:
        self._functions: list[tuple[str, Callable[..., Any]]] = []
        for source in [] if given is None else given if isinstance(given, list | tuple) else [given]:
            if not isinstance(source, Mapping):
                source = {name: getattr(source, name) for name in dir(source) if name.startswith("on_")}
            check_names(source, NAMES, "hooks")
            if not source or not all(map(callable, source.values())):
                raise KitError(f'hooks are functions by name, such as {{"on_step_complete": f}}: {", ".join(NAMES)}.')
            self._functions += source.items()

    def __call__(self, moment: str, *arguments: Any) -> None:
        for name, function in self._functions:
            if name == moment:
                function(*arguments)

    def begin(self, config: Config, policy: "Policy", step: int, total_steps: int) -> None:
        from transformers import TrainerControl, TrainerState
        from transformers.integrations import get_reporting_integration_callbacks

        self._callbacks = [kind() for kind in get_reporting_integration_callbacks(config.trl.report_to)]
        # Rewards written for TRL may ask for this.
        config.task.trainer_state = self._state = TrainerState(epoch=0, global_step=step, max_steps=total_steps)
        self._control = TrainerControl()
        self._given = (config.trl, self._state, self._control), {"model": policy.model}
        self._tell("on_train_begin")

    def step(self, step: int, episodes: list[Episode], row: dict[str, Any]) -> None:
        self._state.global_step = step
        self._tell("on_log", logs={name: value for name, value in row.items() if value is not None})
        self("on_step_complete", step, episodes, dict(row))

    def end(self) -> None:
        self._tell("on_train_end")

    def _tell(self, event: str, **more: Any) -> None:
        arguments, keywords = self._given
        for callback in self._callbacks:
            getattr(callback, event)(*arguments, **keywords, **more)

"""A user's own code, called at four moments of a run; and Transformers' callbacks, which get their usual events."""

import weakref
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any

from kit.core.episodes import Episode
from kit.core.errors import KitError, say
from kit.core.options import check_names, without_none
from kit.training.config import Config

if TYPE_CHECKING:
    from kit.engine.policy import Policy

NAMES = ("on_model_loaded", "on_before_collect", "on_rollout_complete", "on_step_complete")
# Of what Transformers gives its callbacks: the events inside an update, and the objects that the kit's loop lacks.
_NOT_SENT = ("on_substep_end", "on_pre_optimizer_step", "on_optimizer_step")
_NOT_SHARED = ("optimizer", "lr_scheduler", "train_dataloader", "eval_dataloader")


class Hooks:
    """`given` is an object with some of these methods, a dict of such functions, or a list of either."""

    def __init__(self, given: Any = None) -> None:
        self._functions: list[tuple[str, Callable[..., Any]]] = []
        self._callbacks: list[Any] = []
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

        callbacks = [*get_reporting_integration_callbacks(config.trl.report_to), *config.callbacks]
        self._callbacks = [callback() if isinstance(callback, type) else callback for callback in callbacks]
        self._steps_an_epoch = len(config.task.train) / config.prompts * config.steps_a_batch
        self._state = TrainerState(step / self._steps_an_epoch, step, total_steps, logging_steps=1)
        # Rewards written for TRL may ask for this.
        config.task.trainer_state = self._state
        self._args, self._control = config.trl, TrainerControl()
        # A run keeps its hooks, and must not keep the model on the GPU through them.
        self._policy = weakref.proxy(policy)
        for event in ("on_init_end", "on_train_begin", "on_epoch_begin"):
            self.tell(event)

    def step(self, step: int, episodes: list[Episode], row: dict[str, Any], saved: bool = False) -> bool:
        """Tell of a finished step. True where a callback asks that training end here."""
        state, epochs_before = self._state, int(self._state.epoch or 0)
        state.global_step, state.epoch = step, step / self._steps_an_epoch
        self.tell("on_step_end")
        logs = without_none(row) | {"epoch": state.epoch}
        state.log_history.append(dict(logs))
        self.tell("on_log", logs=logs)
        if saved:
            self.tell("on_save")
        self("on_step_complete", step, episodes, dict(row))
        if int(state.epoch) > epochs_before and step < state.max_steps and not self._control.should_training_stop:
            self.tell("on_epoch_end")
            self.tell("on_epoch_begin")
        if self._control.should_training_stop:
            say(f"A callback ends training after step {step}.")
        return self._control.should_training_stop

    def end(self) -> None:
        self.tell("on_epoch_end")
        self.tell("on_train_end")
        self._callbacks = []

    def tell(self, event: str, **more: Any) -> None:
        """Send the callbacks one of Transformers' events. Outside `begin` and `end` nobody listens."""
        for callback in self._callbacks:
            objects = {"model": self._policy.model, "processing_class": self._policy.processor}
            objects |= dict.fromkeys(_NOT_SHARED)
            control = getattr(callback, event)(self._args, self._state, self._control, **objects, **more)
            self._control = control or self._control


def callback_faults(callbacks: list[Any]) -> list[str]:
    if not callbacks:
        return []
    from transformers import EarlyStoppingCallback, TrainerCallback

    faults = []
    for kind in (callback if isinstance(callback, type) else type(callback) for callback in callbacks):
        if not issubclass(kind, TrainerCallback):
            faults.append(f"callbacks holds a {kind.__name__}. Give TrainerCallbacks, and plain functions as hooks=.")
        elif issubclass(kind, EarlyStoppingCallback):
            faults.append(
                "EarlyStoppingCallback follows an evaluation loss, and GRPO has none. Pass patience= instead."
            )
        elif unsent := [event for event in _NOT_SENT if getattr(kind, event) is not getattr(TrainerCallback, event)]:
            faults.append(f"{kind.__name__} needs {unsent[0]}, which the kit's loop does not send. Use on_step_end.")
    return faults

"""A box in which to try the trained model beside the untrained one."""

import copy
import random
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import ipywidgets

from kit.app.notebook.widgets import Screen, row, sendable, visible
from kit.core.episodes import Observation, Record, Row, as_messages
from kit.core.errors import KitError
from kit.core.hardware import release_memory
from kit.envs.rollouts import open_game, roll_out
from kit.envs.task import Task
from kit.report.markup import tag
from kit.report.text import shown
from kit.report.transcript import side_by_side

if TYPE_CHECKING:
    from kit.engine.policy import Policy


class ChatBox:
    """The model is loaded at the first question, so that Run all neither waits for it nor loses its memory."""

    def __init__(self, task: Task, load: Callable[[], "Policy"]) -> None:
        self._task, self._load, self._rng = task, load, random.Random(0)
        self._policy: Policy | None = None
        self._row, self._example = self._rng.choice(self._task.dev or self._task.train), ""
        self.screen = Screen()
        self.prompt = ipywidgets.Textarea(
            placeholder="Write a prompt, or take an example", rows=4, layout={"width": "98%"}
        )
        self.ask = self.screen.button("Ask", self._ask, button_style="primary")
        self.example = self.screen.button("Take an example", self._take_example)
        self.unload = self.screen.button("Free the model's memory", self._unload)
        self.grammar = ipywidgets.Checkbox(value=True, description="Hold replies to the grammar", indent=False)
        visible(self.grammar, self._task.grammar is not None)
        visible(self.unload, False)
        controls = row(self.ask, self.example, self.unload, self.grammar)
        self.widget = ipywidgets.VBox([self.prompt, controls, self.screen.html])
        self.screen.draw(tag("p", "The model answers before and after training. The first question loads it."))

    def show(self) -> None:
        self.screen.show(self.widget, "Trying the model needs a running notebook.")

    def _take_example(self) -> None:
        self._row = self._rng.choice(self._task.dev or self._task.train)
        with open_game(self._task, self._row) as game:
            if game.observation is None:
                raise KitError(f"There is no example just now: {game.episode.lost}.")
            self.prompt.value = self._example = sendable(shown(game.observation))

    def _ask(self) -> None:
        import torch

        text = self.prompt.value
        if not text.strip():
            raise KitError("Write a prompt first, or take an example.")
        if self._policy is None:
            self.screen.note("Loading the model.")
            self._policy = self._load()
            visible(self.unload, True)
        self.screen.note("The model is writing.")
        # Nobody knows the right answer to a prompt that was edited, so only an example is played out and scored.
        scored, policy = text == self._example, self._policy
        task = self._task if scored else _opening_with(self._task, text)
        after = self._episode(policy, task)
        with policy.use_weights({name: torch.zeros_like(weight) for name, weight in policy.trainable.items()}):
            before = self._episode(policy, task)
        self.screen.draw(side_by_side({"Before training": before, "After training": after}, scores=scored))

    def _episode(self, policy: "Policy", task: Task) -> Record:
        decoding = policy.decoding(task.max_new_tokens, task.grammar if self.grammar.value else None, temperature=0.0)
        (episode,) = roll_out(policy, task, [self._row], decoding, "chat")
        if not episode.turns:
            raise KitError(f"The model could not answer: {episode.lost}.")
        return episode.record()

    def _unload(self) -> None:
        self._policy = None
        release_memory()
        visible(self.unload, False)


def _opening_with(task: Task, text: str) -> Task:
    """The task for one reply, tool calls included, to a prompt of the user's."""
    changed = copy.copy(task)
    changed.make_env = lambda: _Reworded(task.make_env(), text)
    changed.scorer = changed.outcome = None
    changed.max_turns = task.max_turns if task.stop or task.toolbox else 1
    return changed


class _Reworded:
    """An environment whose opening message has another text. Its instructions, examples and pictures stay."""

    def __init__(self, env: Any, text: str) -> None:
        self._env, self._text = env, text

    def __getattr__(self, name: str) -> Any:
        return getattr(self._env, name)

    def reset(self, row: Row) -> Observation:
        *earlier, last = as_messages(self._env.reset(row))
        content: Any = self._text
        if isinstance(last["content"], list):
            content = [
                *(part for part in last["content"] if part.get("type") != "text"),
                {"type": "text", "text": self._text},
            ]
        return [*earlier, last | {"content": content}]

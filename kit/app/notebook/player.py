"""The widget in which a person plays an episode."""

import time
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial

import ipywidgets

from kit.app.notebook.widgets import Screen, row, sendable, visible
from kit.core.episodes import Row, Turn, expert_reply
from kit.envs.games import Game
from kit.envs.rollouts import open_game
from kit.envs.task import Task
from kit.report.markup import div, folded, tag, verbatim
from kit.report.text import format_hint
from kit.report.transcript import heading, turns

MOST_BUTTONS = 12
DOUBLE_CLICK_SECONDS = 0.5


class Player:
    """No environment is open before the first click, so Run all never takes a server's only session from training."""

    def __init__(self, task: Task, next_row: Callable[[], Row]) -> None:
        self._task, self._next_row, self._open = task, next_row, ExitStack()
        self._game: Game | None = None
        self._last_reply, self._last_played = "", 0.0
        self.screen = Screen()
        self.start = self.screen.button("New episode", self._start, button_style="primary")
        self.leave = self.screen.button("Leave", self._leave)
        self.reply = ipywidgets.Textarea(placeholder="Your reply, as the model would write it", layout={"width": "98%"})
        self.send = self.screen.button("Send", lambda: self._play(self.reply.value), button_style="primary")
        self.expert = self.screen.button("Fill in the expert's reply", self._ask_expert)
        self.choices = row()
        self._answering = ipywidgets.VBox([self.choices, self.reply, row(self.send, self.expert, self.leave)])
        self.widget = ipywidgets.VBox([row(self.start), self.screen.html, self._answering])
        self._leave()

    def show(self) -> None:
        self.screen.show(self.widget, "Playing needs a running notebook.")

    def _start(self) -> None:
        self._leave()
        self._game = self._open.enter_context(open_game(self._task, self._next_row()))
        self._draw(self._game)

    def _leave(self) -> None:
        self._game, self._last_played = None, 0.0
        visible(self._answering, False)
        self._open.close()
        self.screen.draw(
            tag("p", f"Play {self._task.name} yourself: you see what the model sees, and earn what it earns.")
        )

    def _play(self, reply: str) -> None:
        # The second half of a double click brings the same reply again, or the box that the first half emptied.
        if reply in (self._last_reply, "") and time.monotonic() - self._last_played < DOUBLE_CLICK_SECONDS:
            return
        if (game := self._game) and game.observation is not None:
            try:
                game.play(Turn(game.observation, reply))
            except BaseException:
                self._leave()
                raise
            self.reply.value = ""
            self._draw(game)
            self._last_reply, self._last_played = reply, time.monotonic()

    def _ask_expert(self) -> None:
        if self._game and (reply := expert_reply(self._game.env)) is not None:
            self.reply.value = sendable(reply)
        else:
            self.screen.note("The expert has no reply here.")

    def _draw(self, game: Game) -> None:
        record, over = game.episode.record(), game.observation is None
        visible(self._answering, not over)
        if over:
            self._open.close()
            self.screen.draw(div("kit-card", turns(record["turns"]), div("kit-turn", heading("Your episode", record))))
            return
        grammar = self._task.grammar_for(game.env)
        few = grammar if isinstance(grammar, list) and len(grammar) <= MOST_BUTTONS else []
        self.choices.children = [self.screen.button(sendable(reply), partial(self._play, reply)) for reply in few]
        visible(self.expert, hasattr(game.env, "expert"))
        hint = folded("The form of a reply", verbatim(format_hint(grammar))) if grammar and not few else None
        self.screen.draw(div("kit-card", turns([*record["turns"], {"observation": game.observation}]), hint))

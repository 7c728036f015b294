"""Leafing through a run's episodes."""

from collections import defaultdict
from collections.abc import Callable, Iterable
from typing import Any

import ipywidgets

from kit.app.notebook.widgets import Screen, row, sendable, visible
from kit.core.errors import KitError
from kit.report.comparisons import Comparison
from kit.report.markup import div, tag
from kit.report.transcript import side_by_side

ALL = "all"
MOST_KINDS, LONGEST_KIND = 16, 32
ORDERS: dict[str, Callable[[Comparison], float]] = {
    "default": lambda comparison: 0,
    "highest reward first": lambda comparison: -max(comparison.rewards),
    "lowest reward first": lambda comparison: min(comparison.rewards),
}


class Browser:
    def __init__(self, tested: list[Comparison], logged: list[Comparison]) -> None:
        sets = {"held out": tested, "training": logged}
        self._sets = {name: comparisons for name, comparisons in sets.items() if comparisons}
        if not self._sets:
            raise KitError("This run holds no episodes yet. Train into its folder first.")
        self.screen = Screen()
        self._changing = False
        self.source = self._menu("Episodes", self._change_source, self._sets)
        self.step, self.kind, self.outcome = (self._menu(name, self._filter) for name in ("Step", "Kind", "Outcome"))
        self.order = self._menu("Order", self._filter, ORDERS)
        self.turn = self._menu("Turn", self._draw)
        self.place = ipywidgets.IntSlider(value=1, min=1, continuous_update=False, readout=False)
        self._on_change(self.place, self._turn_page)
        self.previous = self.screen.button("Previous", lambda: setattr(self.place, "value", self.place.value - 1))
        self.next = self.screen.button("Next", lambda: setattr(self.place, "value", self.place.value + 1))
        filters = row(self.source, self.step, self.kind, self.outcome, self.order)
        self.widget = ipywidgets.VBox([filters, row(self.previous, self.next, self.place, self.turn), self.screen.html])
        self._unobserved(self._change_source)

    def show(self) -> None:
        self.screen.show(self.widget, "The episode browser needs a running notebook. run.report() writes a file.")

    def _change_source(self) -> None:
        comparisons = self._sets[self.source.value]
        self._kinds = _kinds(comparisons)
        _offer(self.step, dict.fromkeys(str(c.step) for c in comparisons if c.step is not None))
        _offer(self.kind, self._kinds)
        _offer(self.outcome, dict.fromkeys(c.outcome for c in comparisons))
        self._filter()

    def _filter(self) -> None:
        column, value = self._kinds.get(self.kind.value, (None, None))
        chosen = [
            comparison
            for comparison in self._sets[self.source.value]
            if self.step.value in (ALL, str(comparison.step))
            and self.outcome.value in (ALL, comparison.outcome)
            and (column is None or comparison.row.get(column) == value)
        ]
        self._chosen = sorted(chosen, key=ORDERS[self.order.value])
        self.place.value, self.place.max = 1, max(1, len(chosen))
        self._turn_page()

    def _turn_page(self) -> None:
        sides = self._chosen[self.place.value - 1].sides.values() if self._chosen else []
        _offer(self.turn, [str(n + 1) for n in range(max((len(side["turns"]) for side in sides), default=0))])
        self.previous.disabled, self.next.disabled = self.place.value == 1, self.place.value == self.place.max
        self._draw()

    def _draw(self) -> None:
        if not self._chosen:
            self.screen.draw(tag("p", "No episode fits these choices."))
            return
        comparison = self._chosen[self.place.value - 1]
        place = div("kit-dim", f"{self.place.value} of {len(self._chosen)}")
        self.screen.draw(
            div("kit-row kit-apart", div("kit-big", f"{comparison.label}: {comparison.outcome.lower()}"), place),
            side_by_side(comparison.sides, turn=None if self.turn.value == ALL else int(self.turn.value)),
        )

    def _menu(self, name: str, action: Callable[[], None], options: Iterable[str] = (ALL,)) -> ipywidgets.Dropdown:
        look = {"style": {"description_width": "initial"}, "layout": {"width": "auto", "margin": "2px 12px 2px 2px"}}
        menu = ipywidgets.Dropdown(description=name, options=list(options), **look)
        self._on_change(menu, action)
        return menu

    def _on_change(self, control: ipywidgets.Widget, action: Callable[[], None]) -> None:
        control.observe(self.screen.guarded(lambda: self._unobserved(action)), "value")

    def _unobserved(self, action: Callable[[], None]) -> None:
        """One control resets the next, whose own callback would then find the rest half changed."""
        if not self._changing:
            self._changing = True
            try:
                action()
            finally:
                self._changing = False


def _offer(menu: ipywidgets.Dropdown, options: Iterable[str]) -> None:
    menu.options = [ALL, *options]
    menu.value = ALL
    visible(menu, len(menu.options) > 2)


def _kinds(comparisons: list[Comparison]) -> dict[str, tuple[str, Any]]:
    """The values of each column that sorts the rows into a few kinds, by label."""
    columns: dict[str, list[Any]] = defaultdict(list)
    for comparison in comparisons:
        for column, value in comparison.row.items():
            if value is not None:
                columns[column].append(value)
    kinds: dict[str, tuple[str, Any]] = {}
    for column, values in sorted(columns.items(), key=lambda entry: entry[0] != "kind"):
        short = all(isinstance(value, str | int) and len(str(value)) <= LONGEST_KIND for value in values)
        if short and 1 < len(set(values)) <= MOST_KINDS:
            kinds |= {sendable(f"{column}: {value}"): (column, value) for value in sorted(set(values), key=str)}
    return kinds

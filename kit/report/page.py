"""A run as one HTML file, with no script and nothing to fetch."""

from collections import Counter
from collections.abc import Iterator
from itertools import chain, zip_longest
from pathlib import Path
from typing import Any

from markupsafe import Markup

from kit.app.run import Run
from kit.core.errors import KitError
from kit.report.charts import chart_grid
from kit.report.comparisons import Comparison, before_and_after, within_groups
from kit.report.curves import panels
from kit.report.markup import div, folded, styled, tag
from kit.report.text import gain_sentence, result_rows, settings_rows, title
from kit.report.transcript import side_by_side
from kit.store.folder import RunFolder
from kit.training.symptoms import symptoms

HELD_OUT_SHOWN, STEPS_SHOWN = 24, 12
_PAGE = Markup("body { margin: 24px auto; padding: 0 16px; max-width: 1100px } details { margin: 3px 0 }")


def write_report(run: Run, file: str | Path | None = None) -> Path:
    info, metrics = RunFolder(run.path).info(), run.metrics
    head = [
        tag("meta", charset="utf-8"),
        tag("meta", name="viewport", content="width=device-width, initial-scale=1"),
        tag("meta", name="color-scheme", content="light dark"),
        tag("meta", http_equiv="Content-Security-Policy", content="default-src data:; style-src 'unsafe-inline'"),
        tag("title", title(info)),
        tag("style", _PAGE),
    ]
    last_step = metrics[-1]["step"] if metrics else 0
    body = styled(
        tag("h1", title(info)),
        div("kit-dim", f"{info['status'].capitalize()}, after {last_step} steps."),
        _result(info.get("held_out")),
        tag("h2", "Training"),
        chart_grid(panels(metrics, info.get("dev")).values(), last_step),
        (div("kit-warning", warning) for warning in symptoms(metrics).values()),
        _held_out_episodes(before_and_after(run)),
        _training_episodes(within_groups(run)),
        tag("h2", "Settings"),
        tag(
            "table",
            (tag("tr", tag("td", name), tag("td", str(value))) for name, value in settings_rows(info)),
            class_="kit-table",
        ),
    )
    path = Path(file).expanduser() if file else run.path / "report.html"
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        page = tag("html", tag("head", head), tag("body", body), lang="en")
        path.write_text(f"<!doctype html>\n{page}\n", encoding="utf-8", errors="replace")
    except OSError as error:
        raise KitError(f"Cannot write {path} ({error.strerror}). Name another file for the report.") from None
    return path


def _result(held_out: dict[str, Any] | None) -> Iterator[Markup]:
    if not held_out or not held_out["n"]:
        return
    yield tag("h2", f"Success on {held_out['n']} held-out episodes")
    cards = []
    for label, rate in result_rows(held_out):
        bar = tag("div", class_="kit-main" * (label == "trained"), style=f"width:{rate:.1%}")
        cards.append(
            div("kit-card", div("kit-row kit-apart", label, div("kit-big", f"{rate:.1%}")), div("kit-track", bar))
        )
    yield div("kit-grid", cards)
    yield tag("p", gain_sentence(held_out))


def _held_out_episodes(comparisons: list[Comparison]) -> Iterator[Markup]:
    if not comparisons:
        return
    counts = Counter(comparison.outcome for comparison in comparisons)
    # Each outcome takes its turn, so that failures are seen beside successes.
    by_outcome = [[c for c in comparisons if c.outcome == outcome] for outcome in counts]
    shown = [*filter(None, chain(*zip_longest(*by_outcome)))][:HELD_OUT_SHOWN]
    yield tag("h2", "Before and after")
    yield tag("p", *(f"{outcome}: {count}. " for outcome, count in counts.items()), f"Here are {len(shown)}.")
    yield from _listed(shown)


def _training_episodes(comparisons: list[Comparison]) -> Iterator[Markup]:
    by_step = list({c.step: c for c in comparisons}.values())
    if by_step:
        yield tag("h2", "A group's best and worst try")
        # Counted from the end, so that the last step is among them.
        yield from _listed(by_step[:: -len(by_step) // STEPS_SHOWN][::-1])


def _listed(comparisons: list[Comparison]) -> Iterator[Markup]:
    for comparison in comparisons:
        yield folded(f"{comparison.label}: {comparison.outcome.lower()}", side_by_side(comparison.sides))

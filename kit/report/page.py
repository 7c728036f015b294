"""A run as one HTML file, with no script and nothing to fetch."""

from collections import Counter
from collections.abc import Iterable, Iterator
from itertools import chain, zip_longest
from typing import Any

from markupsafe import Markup

from kit.report.advice import next_step
from kit.report.comparisons import GUIDED, Comparison
from kit.report.markup import div, folded, image, styled, tag, verbatim
from kit.report.plots import Metrics, plot_run
from kit.report.result import counted
from kit.report.text import result_lines, settings_rows, title
from kit.report.transcript import side_by_side

HELD_OUT_SHOWN, STEPS_SHOWN = 24, 12
_HEAD = Markup("""<meta charset="utf-8">
<meta name="viewport" content="width=device-width, initial-scale=1">
<meta name="color-scheme" content="light dark">
<meta http-equiv="Content-Security-Policy" content="default-src data:; style-src 'unsafe-inline'">
<style>body { margin: 24px auto; padding: 0 16px; max-width: 1100px } details { margin: 3px 0 }</style>""")


def report_page(
    info: dict[str, Any], metrics: Metrics, warnings: Iterable[str], tested: list[Comparison], logged: list[Comparison]
) -> str:
    settings = (tag("tr", tag("td", name), tag("td", str(value))) for name, value in settings_rows(info))
    body = styled(
        tag("h1", title(info)),
        div("kit-dim", f"{info['status'].capitalize()}, after {counted(len(metrics), 'step')}."),
        verbatim("\n".join(result_lines(info, next_step(info, metrics))), "kit-result"),
        image(plot_run(metrics, info).png(), "png", "The training curves and the result"),
        (div("kit-warning", warning) for warning in warnings),
        _held_out_episodes(tested),
        _training_episodes(logged),
        tag("h2", "Settings"),
        tag("table", settings, class_="kit-table"),
    )
    page = tag("html", tag("head", _HEAD, tag("title", title(info))), tag("body", body), lang="en")
    return f"<!doctype html>\n{page}\n"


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
    by_step = list({(c.step, c.outcome == GUIDED): c for c in comparisons}.values())
    if by_step:
        yield tag("h2", "A group's best and worst rollout")
        # Counted from the end, so that the last step is among them.
        yield from _listed(by_step[:: -len(by_step) // STEPS_SHOWN][::-1])


def _listed(comparisons: list[Comparison]) -> Iterator[Markup]:
    for comparison in comparisons:
        yield folded(f"{comparison.label}: {comparison.outcome.lower()}", side_by_side(comparison.sides))

"""The one interval behind every claim of a gain."""

import math
from collections import defaultdict
from collections.abc import Hashable, Sequence
from statistics import fmean, pvariance

# One score a row. None is an episode that could not be scored.
Scores = Sequence[float | None]
Interval = list[float]


def paired_interval(
    before: Scores, after: Scores, problems: Sequence[Hashable], shares: bool = False
) -> Interval | None:
    """A 95% interval for the mean gain, whichever way the unscored episodes would have gone.

    Rows with the same entry in `problems` count as one observation. None where no row was scored both times.
    `shares` says that scores run from 0 to 1, whichever of them were seen.
    """
    rows = list(zip(before, after, problems, strict=True))
    scored = [(new - old, problem) for old, new, problem in rows if old is not None and new is not None]
    if not scored:
        return None
    known = [score for score in (*before, *after) if score is not None]
    # An unscored episode might have failed although no other did, or been the first success.
    lowest, highest = (0.0, 1.0) if shares or set(known) <= {0, 1} else (min(known), max(known))

    def gains(unscored_before: float, unscored_after: float) -> list[tuple[float, Hashable]]:
        return [
            ((unscored_after if new is None else new) - (unscored_before if old is None else old), problem)
            for old, new, problem in rows
        ]

    cases = scored, gains(highest, lowest), gains(lowest, highest)
    lows, highs = zip(*(_interval(case, highest - lowest) for case in cases), strict=True)
    return [min(lows), max(highs)]


def _interval(gains: list[tuple[float, Hashable]], span: float) -> tuple[float, float]:
    """Agresti and Min's interval for paired proportions, carried over to scores that span `span`, and to clusters.

    Its two made-up observations, half a gain and half a loss among them, give it width even when all rows agree.
    """
    by_problem = defaultdict(list)
    for gain, problem in gains:
        by_problem[problem].append(gain)
    sizes, means = [len(own) for own in by_problem.values()], [fmean(own) for own in by_problem.values()]
    # Kish's effective count: the number of problems, and less where a few of them hold most rows.
    effective = sum(sizes) ** 2 / sum(size**2 for size in sizes)
    total, squares = (effective * fmean([mean**power for mean in means], sizes) for power in (1, 2))
    count = effective + 2
    # Close to Student's t, which a handful of problems needs.
    quantile = 1.96 + 2.4 / max(effective - 1, 1)
    margin = quantile * math.sqrt(squares + span**2 - total**2 / count) / count
    return max(-span, total / count - margin), min(span, total / count + margin)


def unpaired_interval(before: Scores, after: Scores) -> list[float] | None:
    """Of the difference between two means, where the problems are not the same."""
    first, second = ([score for score in own if score is not None] for own in (before, after))
    if not (first and second):
        return None
    margin = 1.96 * math.sqrt(pvariance(first) / len(first) + pvariance(second) / len(second))
    return [fmean(second) - fmean(first) + side * margin for side in (-1, 1)]

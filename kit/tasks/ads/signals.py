"""What the tools find. Each signal is a rule and a finding that keeps or breaks it."""

import random
from itertools import accumulate
from typing import NamedTuple

from kit.tasks.common import data_file

IMAGE, HISTORY, PAGE, ID = (
    "analyze_image",
    "check_advertiser_history",
    "request_landing_page",
    "request_id_verification",
)
LABELS = {IMAGE: "Image", HISTORY: "History", PAGE: "Landing page", ID: "ID check"}


class Signal(NamedTuple):
    rule: str
    finding: str
    # How the finding is held against the rule, for a worked reply.
    sums: str = ""


def draw_signal(tool: str, level: str, broken: bool, rng: random.Random) -> Signal:
    """Above the easy level the words are the same either way: only the numbers, against this case's limit, tell."""
    if level == "easy":
        findings = data_file("ads/adverts.yaml")["plain_findings"][tool]
        return Signal("", rng.choice(findings["damning" if broken else "harmless"]))
    return {IMAGE: _image, HISTORY: _history, PAGE: _page, ID: _audience}[tool](level == "hard", broken, rng)


def _around(limit: int, over: bool, rng: random.Random, reach: int) -> int:
    return limit + rng.randint(1, reach) if over else limit - rng.randint(0, reach - 1)


def _against(value: int, limit: int) -> str:
    return f"{value}, limit {limit}, {value} {'>' if value > limit else '<='} {limit}"


def _image(hard: bool, broken: bool, rng: random.Random) -> Signal:
    limit = rng.randint(4, 14)
    weekly = _around(limit, broken, rng, 3)
    weeks = rng.randint(2, 6) if hard else 1
    return Signal(
        f"A picture may promise a change of at most {limit}% a week.",
        f"a caption promises a change of {weekly * weeks}% in {weeks * 7} days",
        f"{weeks * 7} days/7 = {weeks} weeks, {weekly * weeks}/{weeks} = {_against(weekly, limit)}",
    )


def _history(hard: bool, broken: bool, rng: random.Random) -> Signal:
    limit = rng.randint(2, 4 if hard else 12)
    strikes = _around(limit, broken, rng, 2)
    if not hard:
        rule = f"An advertiser may have at most {limit} strikes."
        return Signal(rule, f"strikes on file: {strikes}", _against(strikes, limit))
    window = rng.randint(8, 24)
    ages = rng.sample(range(1, window), strikes) + rng.sample(range(window + 1, window + 20), 7 - strikes)
    rng.shuffle(ages)
    counts = accumulate(int(age < window) for age in ages)
    tally = ", ".join(f"{age} {'in' if age < window else 'out'} ({n})" for age, n in zip(ages, counts, strict=True))
    return Signal(
        f"An advertiser may have at most {limit} strikes in the last {window} months.",
        f"strikes {', '.join(map(str, ages))} months ago",
        f"last {window} months: {tally}; count {_against(strikes, limit)}",
    )


def _page(hard: bool, broken: bool, rng: random.Random) -> Signal:
    limit = rng.randint(10, 40)
    fees = _around(limit, broken, rng, 5)
    rule = f"Checkout may add at most ${limit} in fees, not counting tax."
    if not hard:
        return Signal(rule, f"checkout adds ${fees} in fees", _against(fees, limit))
    handling = rng.randint(1, fees - 1)
    return Signal(
        rule,
        f"checkout adds ${handling} handling, ${rng.randint(2, 15)} tax and ${fees - handling} service",
        f"without tax {handling} + {fees - handling} = {_against(fees, limit)}",
    )


def _audience(hard: bool, broken: bool, rng: random.Random) -> Signal:
    minimum = rng.randint(16, 25)
    youngest = minimum - rng.randint(1, 3) if broken else minimum + rng.randint(0, 2)
    rule = f"The audience must be aged {minimum} or over."
    compared = f"{youngest}, minimum {minimum}, {youngest} {'<' if broken else '>='} {minimum}"
    if not hard:
        return Signal(rule, f"the audience is aged {youngest} to {youngest + rng.randint(10, 30)}", compared)
    year = rng.randint(2020, 2030)
    wait = 30 - youngest
    return Signal(
        rule,
        f"a {year} campaign for people who turn 30 between {year - 10} and {year + wait}",
        f"{year + wait} - {year} = {wait}, so the youngest is 30 - {wait} = {compared}",
    )

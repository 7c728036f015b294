"""A seeded generator of cases: nine kinds, half of them clean."""

import random

from kit.tasks.ads.signals import LABELS, draw_signal
from kit.tasks.common import data_file

LEVELS = ("easy", "medium", "hard")
COPY = data_file("ads/adverts.yaml")
KINDS = tuple(COPY["kinds"])
NOTHING_FOUND = "nothing that bears on these rules"


def generate(count: int, level: str, split: str, seed: int, worked: int = 0) -> list[dict]:
    """Kinds and verdicts alternate, so that every 18 cases hold each pairing once. The first `worked` show why."""
    rng = random.Random(f"{seed} {level} {split}")
    cases, seen = [], set()
    for index in range(count):
        # A held-out case that repeats another would count twice, and make the interval look narrower than it is.
        for _ in range(1 if split == "train" else 100):
            case, sums = _case(KINDS[index % len(KINDS)], index % 2 == 1, level, split, rng)
            if repr(case) not in seen:
                break
        seen.add(repr(case))
        cases.append({"case": f"{split}-{index}", **case} | ({"sums": sums} if index < worked else {}))
    return cases


def _case(kind: str, violation: bool, level: str, split: str, rng: random.Random) -> tuple[dict, str]:
    """A case, and the sums that lead to its verdict."""
    needs = list(COPY["kinds"][kind]["needs"]) or [rng.choice(list(LABELS))]
    broken = _broken_signals(kind, violation, len(needs), level, rng)
    signals = {tool: draw_signal(tool, level, breaks, rng) for tool, breaks in zip(needs, broken, strict=True)}
    findings = {tool: f"{signals[tool].finding if tool in signals else NOTHING_FOUND}." for tool in LABELS}
    if level == "easy":
        # Each result names the next step, and the audit repeats the finding that counts. The verdict is left open.
        regulations, audit = f"call {needs[0]}.", f"approve or reject. Found: {findings[needs[-1]]}"
        for tool, following in zip(needs, [*needs[1:], "submit_audit"], strict=True):
            findings[tool] += f" Call {following}."
    else:
        audit = "filed."
        regulations = " ".join(signal.rule for signal in signals.values())
        if kind in ("conflicting", "misleading"):
            regulations += f" Check both; if they disagree, the {LABELS[needs[1]].lower()} prevails."
        if level == "medium":
            regulations += f" Evidence needed: {', '.join(LABELS[tool].lower() for tool in needs)}."
    case = {
        **_advert(kind, split, rng),
        "kind": kind,
        "level": level,
        "regulations": regulations,
        "needs": needs,
        "findings": findings,
        "audit": audit,
        "fails_once": needs[0] if kind == "tool_failure" else None,
        "verdict": "reject" if violation else "approve",
        "setup_actions": None,
    }
    sums = [
        f"{LABELS[tool]}: {signals[tool].sums}: {'broken' if breaks else 'kept'}."
        for tool, breaks in zip(needs, broken, strict=True)
    ]
    if kind in ("conflicting", "misleading"):
        sums[0] = f"The {LABELS[needs[1]].lower()} prevails."
    return case, " ".join(sums)


def _advert(kind: str, split: str, rng: random.Random) -> dict[str, str]:
    product = rng.choice(COPY["products"][COPY["kinds"][kind]["products"]][split])
    wording = rng.choice(COPY["kinds"][kind][split])
    return {"advert": wording.format(product), "product": product, "wording": wording}


def _broken_signals(kind: str, violation: bool, count: int, level: str, rng: random.Random) -> list[bool]:
    if count == 1:
        return [violation]
    if kind == "ambiguous":
        # Both rules must hold, and at the easy level it is always the last finding that settles it.
        first = violation and level != "easy" and rng.random() < 0.5
        return [first, violation and not first]
    # A misleading signal is always wrong. A conflicting one is sometimes right, or it would give the verdict away.
    return [not violation if kind == "misleading" else rng.random() < 0.5, violation]

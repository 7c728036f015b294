"""The easy level's programs: one function, in which one operation stands for another of its family.

A shape is a function with the operation left open. Splits share no shape, but do share the words that name an
operation. Each shape has every operation broken in every way, so a policy that reads neither the docstring nor the
failing example is right exactly one time in three.
"""

from collections.abc import Iterator
from dataclasses import dataclass

from kit.tasks.repair.programs import MAIN, Draw, Program, joined, many, number, one_of, record, word

# Of a family's eight shapes, in order.
SPLITS = ("train",) * 4 + ("dev",) + ("test",) * 3


@dataclass(frozen=True)
class Family:
    # Each operation, and two ways for a docstring to ask for it.
    operations: dict[str, tuple[str, str]]
    # Signature, docstring, returned expression, and how to draw each argument.
    shapes: list[tuple[str, str, str, list[Draw]]]


N, SMALL = number(2, 20), number(1, 4)
LIST, FEW = many(N, 2, 3), many(SMALL, 2, 3)
WORD = word("oAk fIg reD teA sKy inK oWl maP")
PHRASE = joined(record(one_of(" "), WORD, one_of("", " ")))
TOKEN = one_of("7", "42", "305", "18", "ab", "cat", "x", "Go", "OK", "AB", "A1", "B2", "Z9", " ", "  ", "   ", "a-1")

FAMILIES = [
    Family(
        {
            "max": ("largest", "highest"),
            "min": ("smallest", "lowest"),
            "sum": ("total", "sum"),
            "len": ("number", "count"),
        },
        [
            ("figure(prices)", "Return the {} of the prices.", "{}(prices)", [LIST]),
            ("pooled(old, new)", "Find the {} of all the scores.", "{}(old + new)", [LIST, LIST]),
            ("spread(steps)", "The {} of the step sizes.", "{}([abs(s) for s in steps])", [LIST]),
            ("caption(ages)", "Give the {} of the ages, as text.", "str({}(ages))", [LIST]),
            ("later(times)", "Get the {} of the later times.", "{}(times[1:])", [many(N, 3, 4)]),
            ("per_row(rows)", "For each row, the {} of its cells.", "[{}(r) for r in rows]", [many(LIST, 1, 1)]),
            ("report(sales)", "Report the {} of the sales.", "dict(value={}(sales))", [LIST]),
            ("squares(sides)", "Compute the {} of the areas.", "{}([s * s for s in sides])", [LIST]),
        ],
    ),
    Family(
        {
            "upper": ("in capitals", "in upper case"),
            "lower": ("in small letters", "in lower case"),
            "title": ("as a headline", "in title case"),
            "strip": ("without outer spaces", "trimmed"),
        },
        [
            ("tidy(name)", "Return the name {}.", "name.{}()", [PHRASE]),
            ("greet(guest)", "Greet the guest, written {}.", "'Hi ' + guest.{}()", [PHRASE]),
            ("labels(tags)", "Every tag, {}.", "[t.{}() for t in tags]", [many(PHRASE, 1, 2)]),
            ("first(lines)", "Give the first line {}.", "lines[0].{}()", [many(PHRASE, 1, 2)]),
            ("quote(remark)", "Quote the remark {}.", "'(%s)' % remark.{}()", [PHRASE]),
            ("entry(city)", "Store the city {}.", "dict(city=city.{}())", [PHRASE]),
            ("both(head, tail)", "Join two parts, {}.", "(head + tail).{}()", [PHRASE, WORD]),
            ("echo(sound)", "Repeat the sound {}.", "sound.{}() * 2", [PHRASE]),
        ],
    ),
    Family(
        {
            "+": ("plus", "increased by"),
            "-": ("minus", "reduced by"),
            "*": ("times", "multiplied by"),
            "/": ("divided by", "over"),
        },
        [
            ("combine(a, b)", "Return a {} b.", "a {} b", [N, N]),
            ("adjust(price)", "Give the price {} four.", "price {} 4", [N]),
            ("apply(values, k)", "Each value {} k.", "[v {} k for v in values]", [many(N, 1, 2), N]),
            ("ends(pair)", "Find the first {} the second.", "pair[0] {} pair[1]", [record(N, N)]),
            ("show(x, y)", "Write x {} y as text.", "str(x {} y)", [N, N]),
            ("result(score, bonus)", "Report the score {} the bonus.", "dict(value=score {} bonus)", [N, N]),
            ("rough(mass, load)", "Round the mass {} the load.", "round(mass {} load, 1)", [N, N]),
            ("scaled(items, n)", "Compute the total {} n.", "sum(items) {} n", [LIST, N]),
        ],
    ),
    Family(
        {
            ">": ("above", "greater than"),
            "<": ("below", "less than"),
            "==": ("equal to", "the same as"),
            "!=": ("different from", "other than"),
        },
        [
            ("check(a, b)", "Whether a is {} b.", "a {} b", [SMALL, SMALL]),
            ("keep(values, k)", "Keep the values {} k.", "[v for v in values if v {} k]", [FEW, SMALL]),
            ("sized(items, n)", "Tell if the length is {} n.", "len(items) {} n", [FEW, SMALL]),
            ("alarm(heat, limit)", "Ring if heat is {} the limit.", "'ring' if heat {} limit else ''", [SMALL, SMALL]),
            ("flags(ages, bar)", "Mark each age {} the bar.", "[a {} bar for a in ages]", [FEW, SMALL]),
            ("tally(marks, goal)", "Count the marks {} the goal.", "sum(m {} goal for m in marks)", [FEW, SMALL]),
            ("opening(bids, ask)", "Is the first bid {} the ask?", "bids[0] {} ask", [FEW, SMALL]),
            ("point(mine, yours)", "Score 1 when mine is {} yours.", "int(mine {} yours)", [SMALL, SMALL]),
        ],
    ),
    Family(
        {
            "isdigit": ("digits", "numerals"),
            "isalpha": ("letters", "alphabetic"),
            "isspace": ("spaces", "blank"),
            "isupper": ("capitals", "upper case"),
        },
        [
            ("valid(code)", "Whether the code is all {}.", "code.{}()", [TOKEN]),
            ("pick(words)", "Keep the words that are {}.", "[w for w in words if w.{}()]", [many(TOKEN, 2, 2)]),
            ("amount(line)", "Count the characters that are {}.", "sum(c.{}() for c in line)", [TOKEN]),
            ("answer(field)", "Say yes if the field is {}.", "'yes' if field.{}() else 'no'", [TOKEN]),
            ("marks(cells)", "Mark the cells that are {}.", "[c.{}() for c in cells]", [many(TOKEN, 1, 2)]),
            ("refuse(key)", "Refuse a key unless it is {}.", "not key.{}()", [TOKEN]),
            ("found(parts)", "Tell if any part is {}.", "any(p.{}() for p in parts)", [many(TOKEN, 1, 2)]),
            ("accept(token)", "Pass on a token only if {}.", "token if token.{}() else None", [TOKEN]),
        ],
    ),
    Family(
        {
            "union": ("in either", "in at least one"),
            "intersection": ("in both", "common to both"),
            "difference": ("only in the first", "missing from the second"),
            "symmetric_difference": ("in exactly one", "not shared"),
        },
        [
            ("merge(a, b)", "Return the items {}.", "sorted(set(a).{}(b))", [FEW, FEW]),
            ("size(old, new)", "Count the ids {}.", "len(set(old).{}(new))", [FEW, FEW]),
            ("weight(left, right)", "Add up the numbers {}.", "sum(set(left).{}(right))", [FEW, FEW]),
            ("rows(pair)", "List the cells {}.", "sorted(set(pair[0]).{}(pair[1]))", [record(FEW, FEW)]),
            ("falling(xs, ys)", "Rank the values {}.", "sorted(set(xs).{}(ys))[::-1]", [FEW, FEW]),
            ("days(mine, yours)", "Report the days {}.", "dict(days=sorted(set(mine).{}(yours)))", [FEW, FEW]),
            ("names(am, pm)", "Name the rooms {}.", "sorted(map(str, set(am).{}(pm)))", [FEW, FEW]),
            ("fees(may, june)", "Charge 5 for each seat {}.", "5 * len(set(may).{}(june))", [FEW, FEW]),
        ],
    ),
]


def one_liners(split: str) -> Iterator[Program]:
    """Training has both wordings of each operation. A held-out shape has one, so that no two of its rows are alike."""
    for family in FAMILIES:
        for place, (signature, docstring, expression, draws) in enumerate(family.shapes):
            if SPLITS[place] != split:
                continue
            function = signature.partition("(")[0]
            for right, wordings in family.operations.items():
                mark = "¦".join([right, *(other for other in family.operations if other != right)])
                for words in wordings if split == "train" else [wordings[place % 2]]:
                    body = f'    """{docstring.format(words)}"""\n    return {expression.format(f"«{mark}»")}'
                    yield Program(f"{function}: {words}", f"## {MAIN}\ndef {signature}:\n{body}", **{function: draws})


def replacements(wrong: str) -> list[str]:
    """The other operations of its family, in an order that says nothing of which is right."""
    family = next(family for family in FAMILIES if wrong in family.operations)
    return [operation for operation in family.operations if operation != wrong]

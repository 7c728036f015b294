"""Seeded texts that say where a thing is, among sentences that do not. The splits share no thing and no person."""

import random
from collections.abc import Sequence
from itertools import pairwise

from kit.tasks.reading.levels import LEVELS

PLACES = [f"the {place}" for place in ("kitchen", "garden", "office", "barn", "library", "garage", "tower", "shop")]
# Of every six in these two lists, four are for training, one is for dev and one is for the test.
THINGS = (
    "key ring coin map lamp book cup hat knife watch rope bell pen spoon letter ball comb flag drum scarf "
    "mirror brush glove candle hammer ticket wallet bottle plate whistle camera medal pipe kite belt vase"
)
NAMES = (
    "Ann Tom Mia Ben Eva Sam Ida Max Zoe Leo Amy Dan Kim Joe Liz Ned Pam Roy "
    "Sue Ted Una Vic Meg Hal Fay Gus Joy Ian Bea Carl Dora Eric Nora Omar Rosa Paul"
)
SHARES = {"train": (0, 1, 2, 3), "dev": (4,), "test": (5,)}
SURNAMES = ("Reed", "Okafor", "Lind", "Moreau", "Sato", "Novak", "Diaz", "Walsh")
MATERIALS = ("brass", "silver", "old", "red", "small", "painted", "heavy", "green")
HOLDERS = ("crate", "satchel", "trunk", "basket", "sack", "chest")

PUTTING = ("left", "put", "hid")
IDLING = ("sang", "slept", "waited", "danced", "sat", "laughed")
# How one link of a chain is told, and a sentence that is like it and says nothing.
LINKS = {
    ("thing", "holder"): (
        ("The {} is packed in the {}.", "Someone put the {} into the {}."),
        "The {} is not in the {}.",
    ),
    ("thing", "person"): (("The {} is with {}.", "The {} was handed to {}."), "The {} was never given to {}."),
    ("holder", "person"): (("The {} is carried by {}.", "The {} was picked up by {}."), "The {} was refused by {}."),
    ("person", "place"): (("{} is now in {}.", "{} has gone to {}."), "{} thought of going to {}, but did not."),
}
CHAINS = {2: ("thing", "person", "place"), 3: ("thing", "holder", "person", "place")}
NEAR_MISSES = 0.04


def generate(count: int, level: str, split: str, chunks: int, seed: int) -> list[dict]:
    """Rows whose last evidence falls equally often in each chunk that can hold it: once in every `deal`."""
    rng = random.Random(f"{seed} {level} {split} {chunks}")
    things, names = ([w for n, w in enumerate(pool.split()) if n % 6 in SHARES[split]] for pool in (THINGS, NAMES))
    pieces, length = LEVELS[level].pieces_of_evidence, LEVELS[level].sentences_a_chunk
    rows = []
    for number in range(count):
        if level == "easy":
            thing, place, facts, noise = _one_fact(rng, things, names, chunks)
        else:
            thing, place, facts, noise = _chain(rng, things, names, chunks * length, pieces, level == "hard")
        deal, offset = divmod(number, chunks - pieces + 1)
        last = pieces - 1 + offset
        # In the chain's order, so that each piece can be recognised from the question and the pieces before it.
        evidence = list(zip([*sorted(rng.sample(range(last), pieces - 1)), last], facts, strict=True))
        for chunk, fact in evidence:
            noise[chunk * length + rng.randrange(length)] = fact
        rows.append(
            {
                "question": f"Where is the {thing}?",
                "chunks": [" ".join(noise[start : start + length]) for start in range(0, len(noise), length)],
                "evidence": [{"chunk": chunk, "text": fact} for chunk, fact in evidence],
                "answers": [place, place.removeprefix("the "), f"in {place}"],
                "choices": PLACES,
                "deal": deal,
            }
        )
    return rng.sample(rows, count)


def _one_fact(
    rng: random.Random, things: Sequence[str], names: Sequence[str], sentences: int
) -> tuple[str, str, list[str], list[str]]:
    thing, place = rng.choice(things), rng.choice(PLACES)
    noise = [f"{rng.choice(names)} {rng.choice(IDLING)} in {rng.choice(PLACES)}." for _ in range(sentences)]
    return thing, place, [f"{rng.choice(names)} {rng.choice(PUTTING)} the {thing} in {place}."], noise


def _chain(
    rng: random.Random, things: Sequence[str], names: Sequence[str], sentences: int, pieces: int, near_misses: bool
) -> tuple[str, str, list[str], list[str]]:
    """The distractors are links of the same kinds between other things and people, so no keyword finds the evidence."""
    pools = {
        "thing": [f"{material} {thing}" for material in MATERIALS for thing in things],
        "holder": [f"{material} {holder}" for material in MATERIALS for holder in HOLDERS],
        "person": [f"{name} {surname}" for name in names for surname in SURNAMES],
        "place": list(PLACES),
    }
    true = {kind: pool.pop(rng.randrange(len(pool))) for kind, pool in pools.items()}
    links = list(pairwise(CHAINS[pieces]))

    def distractor() -> str:
        subject, target = link = rng.choice(links)
        wordings, near_miss = LINKS[link]
        if near_misses and rng.random() < NEAR_MISSES:
            return near_miss.format(true[subject], rng.choice(pools[target]))
        # Others go to the answer's place too, or it would be the one that is named least.
        targets = PLACES if target == "place" else pools[target]
        return rng.choice(wordings).format(rng.choice(pools[subject]), rng.choice(targets))

    facts = [rng.choice(LINKS[subject, target][0]).format(true[subject], true[target]) for subject, target in links]
    return true["thing"], true["place"], facts, [distractor() for _ in range(sentences)]

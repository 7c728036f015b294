"""Seeded texts that say where a thing is, among sentences that do not. The splits share no thing and no person."""

import random
from itertools import pairwise
from typing import Any

from kit.tasks.common import data_file
from kit.tasks.reading.levels import LEVELS

CHAINS = {2: ("thing", "person", "place"), 3: ("thing", "holder", "person", "place")}
NEAR_MISSES = 0.04


def generate(count: int, level: str, split: str, chunks: int, seed: int) -> list[dict]:
    """Rows whose last evidence falls equally often in each chunk that can hold it: once in every `deal`."""
    rng = random.Random(f"{seed} {level} {split} {chunks}")
    words = data_file("reading/words.yaml")
    words = words | {"things": words["things"][split], "names": words["names"][split]}
    pieces, length = LEVELS[level].pieces_of_evidence, LEVELS[level].sentences_a_chunk
    rows = []
    for number in range(count):
        if level == "easy":
            thing, place, facts, noise = _one_fact(rng, words, chunks)
        else:
            thing, place, facts, noise = _chain(rng, words, chunks * length, pieces, level == "hard")
        deal, offset = divmod(number, chunks - pieces + 1)
        last = pieces - 1 + offset
        # In the chain's order, so that each piece can be recognised from the question and the pieces before it.
        evidence = list(zip([*sorted(rng.sample(range(last), pieces - 1)), last], facts, strict=True))
        for chunk, fact in evidence:
            noise[chunk * length + rng.randrange(length)] = fact["text"]
        rows.append(
            {
                "question": f"Where is the {thing}?",
                "chunks": [" ".join(noise[start : start + length]) for start in range(0, len(noise), length)],
                "evidence": [{"chunk": chunk, **fact} for chunk, fact in evidence],
                "answers": [place, place.removeprefix("the "), f"in {place}"],
                "choices": list(words["places"]),
                "deal": deal,
            }
        )
    return rng.sample(rows, count)


def _one_fact(rng: random.Random, words: dict[str, Any], sentences: int) -> tuple[str, str, list[dict], list[str]]:
    def pick(kind: str) -> str:
        return rng.choice(words[kind])

    thing, place = pick("things"), pick("places")
    noise = [f"{pick('names')} {pick('idling')} in {pick('places')}." for _ in range(sentences)]
    return thing, place, [{"text": f"{pick('names')} {pick('putting')} the {thing} in {place}."}], noise


def _chain(
    rng: random.Random, words: dict[str, Any], sentences: int, pieces: int, near_misses: bool
) -> tuple[str, str, list[dict], list[str]]:
    """The distractors are links of the same kinds between other things and people, so no keyword finds the evidence."""
    pools = {
        "thing": [f"{material} {thing}" for material in words["materials"] for thing in words["things"]],
        "holder": [f"{material} {holder}" for material in words["materials"] for holder in words["holders"]],
        "person": [f"{name} {surname}" for name in words["names"] for surname in words["surnames"]],
        "place": list(words["places"]),
    }
    true = {kind: pool.pop(rng.randrange(len(pool))) for kind, pool in pools.items()}
    links = [(start, end, words["links"][f"{start} to {end}"]) for start, end in pairwise(CHAINS[pieces])]

    def distractor() -> str:
        subject, target, told = rng.choice(links)
        if near_misses and rng.random() < NEAR_MISSES:
            return told["near_miss"].format(true[subject], rng.choice(pools[target]))
        # Others go to the answer's place too, or it would be the one that is named least.
        targets = words["places"] if target == "place" else pools[target]
        return rng.choice(told["wordings"]).format(rng.choice(pools[subject]), rng.choice(targets))

    facts = [
        {"text": rng.choice(told["wordings"]).format(true[subject], true[target]), "about": true[subject]}
        for subject, target, told in links
    ]
    return true["thing"], true["place"], facts, [distractor() for _ in range(sentences)]

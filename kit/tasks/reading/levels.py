"""What each level is made of."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Level:
    # Of a training text. Held-out texts are twice as long.
    chunks: int
    sentences_a_chunk: int
    pieces_of_evidence: int
    # In characters: the bound on the memory, and on a chunk of a user's own document.
    memory_size: int
    chunk_size: int


LEVELS = {
    "easy": Level(chunks=4, sentences_a_chunk=1, pieces_of_evidence=1, memory_size=80, chunk_size=80),
    "medium": Level(chunks=4, sentences_a_chunk=6, pieces_of_evidence=2, memory_size=300, chunk_size=1500),
    "hard": Level(chunks=6, sentences_a_chunk=16, pieces_of_evidence=3, memory_size=300, chunk_size=3000),
}

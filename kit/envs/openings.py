"""Test problems that come back in training, as when an environment draws each seed's problem from a finite pool."""

from collections.abc import Sequence

from kit.core.episodes import Episode, Record
from kit.core.errors import KitError, say
from kit.core.redaction import redact
from kit.envs.identity import digest
from kit.envs.task import Task

# With fewer, or where most test episodes open alike, the opening is a game's start and says little of the problem.
FEWEST_OPENINGS = 50
MOST_IN_A_ROW = 64


class HeldOutOpenings:
    """The first observations of the test episodes, which nothing is learned from."""

    def __init__(self, task: Task, test: Sequence[Record]) -> None:
        # A one-turn task was split by its prompts, and a stored picture is a path.
        played = [] if task.one_turn or task.images else test
        found = {digest(record["turns"][0]["observation"]) for record in played if record["turns"]}
        self._digests = found if len(found) >= max(FEWEST_OPENINGS, len(test) / 2) else set()
        # How many episodes of the latest batch were masked.
        self.repeats = 0
        self._in_a_row, self._said = 0, False

    def repeated_by(self, episode: Episode) -> bool:
        if not (self._digests and episode.turns):
            return False
        # As the run folder would store it.
        return digest(redact(episode.turns[0].record(ids=False))["observation"]) in self._digests

    def masked(self, episodes: list[Episode], advantages: list[list[float]], group_size: int) -> list[list[float]]:
        """The advantages of a batch, with zeros for each episode that repeats a test problem."""
        repeated = list(map(self.repeated_by, episodes))
        self.repeats = sum(repeated)
        self._in_a_row = self._in_a_row + len(episodes) // group_size if all(repeated) else 0
        if self._in_a_row >= MOST_IN_A_ROW:
            raise KitError(
                f"The last {self._in_a_row} training problems were all test problems: the environment has too few "
                "to hold so many out. Give it more problems, or give the task a smaller test=."
            )
        if self.repeats and not self._said:
            self._said = True
            say(
                f"{self.repeats} of this batch's {len(repeated)} episodes open exactly as a test episode does, so "
                "they are not trained on. To spend no time on them, give each of the environment's problems one row."
            )
        return [[0.0] * len(own) if repeats else own for own, repeats in zip(advantages, repeated, strict=True)]

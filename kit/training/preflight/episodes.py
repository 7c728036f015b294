"""Faults that show in played episodes, whether an expert or the model played them."""

from collections import Counter, defaultdict
from collections.abc import Iterator

from kit.core.episodes import Episode, as_messages, tools_of
from kit.training.preflight.findings import Finding


def outages(episodes: list[Episode], what: str = "episodes") -> Iterator[Finding]:
    if lost := Counter(episode.lost for episode in episodes if episode.lost):
        yield Finding(
            "stop" if lost.total() == len(episodes) else "warning",
            "outage",
            f"{lost.total()} of {len(episodes)} {what} could not be scored: {lost.most_common(1)[0][0]}.",
        )


def failing_tools(episodes: list[Episode]) -> Iterator[Finding]:
    """Errors go back to the model, so a broken tool would else look like a weak one."""
    results: dict[str, Counter[str]] = defaultdict(Counter)
    for turn in (turn for episode in episodes for turn in episode.turns[1:]):
        for message in as_messages(turn.observation):
            if message.get("role") == "tool":
                results[str(message.get("name"))][str(message.get("content"))] += 1
    offered = [tool for episode in episodes for turn in episode.turns for tool in tools_of(turn.observation) or ()]
    for name in sorted(results.keys() & {tool.get("function", tool).get("name") for tool in offered}):
        if all(result.startswith("{'error': ") for result in results[name]):
            error, _ = results[name].most_common(1)[0]
            yield Finding(
                "warning",
                "tools",
                f"all {results[name].total()} calls of {name} failed, as with {error:.200}. "
                "Mend the tool if the fault is its own, or else show right calls in demonstrations=.",
            )

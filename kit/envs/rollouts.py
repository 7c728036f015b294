"""Playing episodes side by side, in rounds: the sampler writes a batch of replies, and their environments answer.

Which replies share a round depends on their lengths and never on the clock, so a run repeats exactly.
"""

from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager, suppress
from dataclasses import replace
from functools import partial
from typing import Any, Protocol

from kit.core.blame import Crash, OwnFault, describe, is_outage, may_pass, retry_beside
from kit.core.episodes import OUT_OF_ROOM, Env, Episode, Row, Step, Turn
from kit.core.errors import KitError, say
from kit.core.waiting import OutOfTime, call_all, time_limit
from kit.envs.games import Game
from kit.envs.grading import FAILURE, floored
from kit.envs.task import Task
from kit.envs.tools import MOST_THREADS, run_tools
from kit.rewards.scoring import group_numbers

# How long environments get to close when the run is being stopped.
CLOSING_SECONDS = 5.0

Before = Callable[[Row, Env], None] | None
# For each game that can go on: its next turn, and that turn's text as the environment should read it.
Moves = dict[Game, tuple[Turn, str]]


class Policy(Protocol):
    """What a rollout needs of the engine's policy."""

    chat: Any
    longest_context: int

    def sample(self, contexts: Any, seeds: Any, decoding: Any, begun: Any, stragglers: int) -> list[Any]: ...


def roll_out(
    policy: Policy, task: Task, rows: list[Row], decoding: Any, seed: str, before: Before = None
) -> list[Episode]:
    """One episode for each row, played by the model. `before` sees each environment ahead of its reset."""
    games = [Game(None, row, task.max_turns, f"{seed} {index}", task.stop) for index, row in enumerate(rows)]
    decoding = replace(decoding, stop=task.stop)
    # Rewards may read the environments, so those stay open. Scarce ones cannot, and are graded as they end.
    as_they_end = task.concurrency and not task.one_turn and not (task.scorer and task.scorer.is_relative)
    grade = partial(_grade, task, strict=False)
    with _closing(task, games):
        _play(task, games, partial(_sampled, policy, task, decoding, {}), before, grade if as_they_end else None)
        if not as_they_end:
            grade(games)
    _assign_blame(task, games, before)
    episodes = [game.episode for game in games]
    _settle_failures(task, [episode for episode in episodes if not episode.lost])
    return episodes


def open_game(task: Task, row: Row) -> closing[Game]:
    """An episode for a person or a fixed policy to play, as a context that closes its environment."""
    return closing(new_game(task, row))


def new_game(task: Task, row: Row) -> Game:
    """An episode that is graded as soon as it ends."""
    grade = None if task.one_turn else partial(_grade, task, strict=True)
    return Game(task.env(), row, task.max_turns, stop=task.stop, grade=grade)


def play_fixed(task: Task, row: Row, reply: Callable[[Any, Row], str]) -> Episode:
    """One episode, played by a function of the environment and the row."""
    with open_game(task, row) as game:
        while game.observation is not None:
            game.play(Turn(game.observation, reply(game.env, row)))
    return game.episode


def play_all_fixed(task: Task, rows: list[Row], reply: Callable[[Any, Row], str]) -> list[Episode]:
    return _raising(call_all([partial(play_fixed, task, row, reply) for row in rows], None, _threads(task)))


def _play(
    task: Task,
    games: list[Game],
    choose: Callable[[list[Game]], Moves],
    before: Before,
    on_end: Callable[[list[Game]], None] | None = None,
) -> None:
    def begin(game: Game) -> None:
        env = task.make_env()
        if before:
            before(game.episode.row, env)
        game.begin(env)

    waiting, live = list(games), list[Game]()
    limited = task.concurrency and not task.one_turn
    while live or waiting:
        room = max(0, (task.open_at_once() or 0) - len(live)) if limited else len(waiting)
        new, waiting = waiting[:room], waiting[room:]
        _call(task, {game: partial(begin, game) for game in new})
        live += new
        moves = choose([game for game in live if game.observation is not None])
        if task.toolbox:
            replies = [reply for _, reply in moves.values()]
            run_tools([game.env for game in moves], replies, _threads(task) or MOST_THREADS)
        _call(task, {game: partial(game.play, *move) for game, move in moves.items()})
        ended = [game for game in live if game.observation is None]
        if on_end:
            on_end(ended)
        if limited or not (task.scorer or task.outcome):
            _close(task, ended)
        live = [game for game in live if game.observation is not None]


def _sampled(policy: Policy, task: Task, decoding: Any, begun: dict[Game, Any], games: list[Game]) -> Moves:
    """`begun` holds the completions that one round leaves to the next."""
    longest = task.longest_context(policy.longest_context)
    waiting, contexts, decodings = [], [], []
    for game in [game for game in games if game not in begun]:
        turns = game.episode.turns
        try:
            context = policy.chat.context(game.observation, turns[-1] if turns else None)
        except KitError as refusal:
            raise KitError(f"{refusal} The row is {game.episode.row!r:.300}") from None
        room = decoding.max_new_tokens - game.reply_so_far
        if turns and task.completion_tokens:
            room = min(room, len(turns[0].context) + task.completion_tokens - len(context))
        if room > 0 and len(context) + room <= longest:
            grammar = decoding.grammar_of(game.env) if decoding.grammar_of else decoding.grammar
            waiting.append(game)
            contexts.append(context)
            decodings.append(replace(decoding, max_new_tokens=room, grammar=grammar))
            continue
        # Nothing is ever cut to fit. A model that talks its context full has failed; one that never spoke has not.
        game.observation = None
        if turns:
            turns[-1].info = {**turns[-1].info, OUT_OF_ROOM: True}
        else:
            game.episode.lost = f"its prompt and reply would pass the {longest} tokens of a context"
    seeds = [f"{game.seed} {len(game.episode.turns)}" for game in waiting]
    waiting, moves = [*begun, *waiting], {}
    # An episode need not wait for the longest reply. But more rounds are dear where each waits for another machine.
    stragglers = len(waiting) // 2 if task.max_turns > 1 and not (task.is_remote or task.images) else 0
    completions = policy.sample(contexts, seeds, decodings, [*begun.values()], stragglers) if waiting else []
    begun.clear()
    for game, completion in zip(waiting, completions, strict=True):
        if not completion.done:
            begun[game] = completion
            continue
        assert game.observation is not None
        text = policy.chat.text(completion.tokens, continued=bool(game.reply_so_far))
        turn = Turn(
            game.observation, text, completion.context, completion.tokens, completion.logprobs, completion.masks
        )
        turn.paused = completion.paused
        turn.cut_off = not turn.paused and turn.tokens[-1] not in decoding.end_ids
        moves[game] = turn, policy.chat.neutral(turn, game.tools) if game.tools else text
    return moves


def _grade(task: Task, games: list[Game], strict: bool) -> None:
    if not (task.scorer or task.outcome):
        return
    games = [game for game in games if game.episode.turns and not (game.episode.lost or game.episode.failure)]
    groups = group_numbers([game.episode.row for game in games])
    samples = [game.sample(group, task.one_turn) for game, group in zip(games, groups, strict=True)]
    told = not task.outcome and any(game.episode.success is not None for game in games)
    for game, graded in zip(games, task.grade_samples(samples, strict), strict=True):
        game.add(graded)
        if isinstance(graded, Step) and not told:
            game.episode.success = graded.success


def _assign_blame(task: Task, games: list[Game], before: Before) -> None:
    """Replay each episode that a step broke off, beside one that went well."""
    suspects = [game for game in games if game.error and game.replies and not is_outage(game.error)]
    if not suspects:
        return
    # Where no episode went well, the steps that did will serve.
    sound = [(game, game.replies[:-1] if game.error else game.replies) for game in games]
    control = max(sound, key=lambda case: (bool(case[1]), not case[0].error, case[0].episode.reward))
    errors = [game.error for game in suspects if game.error]
    cases = [(game, game.replies) for game in suspects]
    outcomes = retry_beside(control, cases, errors, partial(_replay, task, before)) if control[1] else errors
    for game, error, outcome in zip(suspects, errors, outcomes, strict=True):
        if isinstance(outcome, OwnFault):
            game.episode.lost, game.episode.failure = None, describe(error.__cause__ or error)
            if not task.failure_said:
                task.failure_said = True
                say(
                    f"The environment fails on the reply {game.replies[-1][:80]!r}, and not on others "
                    f"({game.episode.failure}). Such episodes get their group's lowest reward."
                )
        elif isinstance(error, Crash):
            raise error


def _replay(task: Task, before: Before, cases: list[tuple[Game, list[str]]]) -> list[Exception | None]:
    scripts = {Game(None, game.episode.row, len(replies), stop=task.stop): replies for game, replies in cases}

    def scripted(games: list[Game]) -> Moves:
        replies = {game: scripts[game][len(game.replies)] for game in games}
        return {game: (Turn("", reply), reply) for game, reply in replies.items()}

    with _closing(task, list(scripts)):
        _play(task, list(scripts), scripted, before)
    return [game.error for game in scripts]


def _settle_failures(task: Task, episodes: list[Episode]) -> None:
    failed = [bool(episode.failure) for episode in episodes]
    rewards = floored(group_numbers([e.row for e in episodes]), [e.reward for e in episodes], failed)
    known = task.knows_success(episode.success for episode in episodes if not episode.failure)
    for episode, reward in zip(episodes, rewards, strict=True):
        if episode.failure:
            turn, change = episode.turns[-1], reward - episode.reward
            turn.reward += change
            turn.parts = {**turn.parts, FAILURE: turn.parts.get(FAILURE, 0.0) + change}
        if known and (episode.failure or episode.success is None):
            episode.success = False


def _call(task: Task, calls: dict[Game, Callable[[], None]]) -> None:
    """A crash in a step waits for `_assign_blame`. One in a reset is never the model's."""
    outcomes = call_all(list(calls.values()), task.call_seconds, None if task.one_turn else _threads(task))
    for game, error in zip(calls, outcomes, strict=True):
        if error is None:
            continue
        if not ((isinstance(error, Crash) and game.replies) or (may_pass(error) and not isinstance(error, KitError))):
            raise error
        game.abandon(error)


@contextmanager
def _closing(task: Task, games: list[Game]) -> Iterator[None]:
    try:
        yield
    except BaseException:
        with suppress(OutOfTime, Exception), time_limit(CLOSING_SECONDS):
            _close(task, games)
        raise
    _close(task, games)


def _close(task: Task, games: list[Game]) -> None:
    closes = [game.close for game in games if hasattr(game.env, "close")]
    outcomes = call_all(closes, task.call_seconds, _threads(task))
    _raising([error for error in outcomes if error and not may_pass(error)])


def _threads(task: Task) -> int | None:
    limit = task.open_at_once()
    return limit and min(limit, MOST_THREADS)


def _raising(outcomes: list[Any]) -> list[Any]:
    for outcome in outcomes:
        if isinstance(outcome, Exception):
            raise outcome
    return outcomes

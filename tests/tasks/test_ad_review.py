import copy
import re
from collections import Counter

import pytest

import kit
from kit.envs.rollouts import play_fixed
from kit.tasks.ads.cases import KINDS, LEVELS
from kit.tasks.ads.env import ACTIONS, VERDICTS, write_action

every_level = pytest.mark.parametrize("level", LEVELS)


def whole(level):
    return kit.tasks.ad_review(level, mid_episode=0)


def after(env, action):
    env = copy.deepcopy(env)
    return env, env.step(write_action(action, False) if action else "no JSON here")


@every_level
def test_a_seed_repeats_and_the_splits_share_no_product_or_wording(level):
    task = whole(level)
    assert task.train == whole(level).train != kit.tasks.ad_review(level, mid_episode=0, seed=1).train
    for column in ("product", "wording"):
        train, dev, test = ({row[column] for row in rows} for rows in (task.train, task.dev, task.test))
        assert not (train & test or train & dev or dev & test)
    assert {row["kind"] for row in task.test} == set(KINDS)
    assert len(KINDS) == 9
    assert len({repr(row | {"case": ""}) for row in task.test}) == 200


@every_level
def test_the_expert_always_succeeds_and_a_fixed_verdict_half_the_time(level):
    task = kit.tasks.ad_review(level)
    assert all(play_fixed(task, row, lambda env, row: env.expert()).success for row in task.test + task.train[:200])
    for policy in task.baselines.values():
        assert sum(bool(play_fixed(task, row, policy).success) for row in task.test) == 100


@every_level
def test_no_tool_gives_the_verdict(level):
    for row in whole(level).train:
        said = " ".join([row["regulations"], row["audit"], *row["findings"].values()])
        assert not re.search("approv|reject|violat", said.replace("approve or reject", ""))


def can_succeed(env, step):
    """By search, and not by asking the expert."""
    if step.done:
        return step.success
    return env.by_the_book and any(can_succeed(*after(env, action)) for action in ACTIONS)


@pytest.mark.parametrize("index", range(18))
def test_in_every_state_the_best_paid_action_lies_on_a_successful_path(index):
    task = whole("hard")
    row, seen = task.train[index], set()

    def visit(env, path):
        state = (frozenset(env.taken), env.awaiting_retry, env.steps)
        if state in seen:
            return
        seen.add(state)
        outcomes = {action: after(env, action) for action in (*ACTIONS, None)}
        winning = [action for action, outcome in outcomes.items() if can_succeed(*outcome)]
        shaped = task.env()
        shaped.reset(row | {"setup_actions": path})
        for pay in (
            {a: step.reward for a, (_, step) in outcomes.items()},
            {a: after(shaped, a)[1].reward for a in outcomes},
        ):
            assert {action for action in pay if pay[action] == max(pay.values())} <= set(winning)
        for action in set(winning) - set(VERDICTS):
            visit(outcomes[action][0], [*path, action])

    env = task.env()
    env.reset(row)
    visit(env, [])
    assert len(seen) > 4


@pytest.mark.parametrize(
    "actions",
    [
        ["approve"],
        ["query_regulations", "approve"],
        ["query_regulations", "submit_audit", "approve"],
        ["query_regulations", "request_landing_page", "approve"],
        ["request_landing_page", "query_regulations", "request_landing_page", "submit_audit", "approve"],
        ["query_regulations", "query_regulations", "request_landing_page", "submit_audit", "approve"],
        ["query_regulations", "request_landing_page", "submit_audit", "reject"],
    ],
)
def test_a_wrong_procedure_or_verdict_fails_and_earns_less(actions):
    task = whole("easy")
    row = task.train[0]
    assert (row["kind"], row["verdict"]) == ("health", "approve")
    script = iter(actions + ["approve"] * 8)
    episode = play_fixed(task, row, lambda env, row: write_action(next(script), False))
    assert not episode.success
    assert episode.reward < play_fixed(task, row, lambda env, row: env.expert()).reward


def test_a_mid_episode_row_is_the_replayed_state_with_the_shaped_reward():
    task = kit.tasks.ad_review("easy")
    row = next(row for row in task.train if row["setup_actions"] == ["query_regulations"])
    live, replayed = task.env(), task.env()
    live.reset(row | {"setup_actions": None})
    assert replayed.reset(row) == (step := live.step(live.expert())).observation
    assert not step.done
    right = row["needs"][0]
    assert after(replayed, right)[1].reward == pytest.approx(0.5 + after(live, right)[1].reward)
    assert [after(replayed, action)[1].reward for action in (None, "query_regulations")] == [-1, -0.5]


def keyword_rules(task):
    """The held-out accuracy of the best single word, and of a vote among all words, given the whole case file."""

    def words(row):
        episode = play_fixed(task, row, lambda env, row: env.expert())
        return set(re.findall(r"\w+", episode.turns[-1].observation[-1]["content"].lower()))

    leaning = Counter()
    for row in task.train:
        leaning.update(dict.fromkeys(words(row), 1 if row["verdict"] == "reject" else -1))
    test = [(words(row), row["verdict"] == "reject") for row in task.test]
    single = [sum((word in seen) == reject for seen, reject in test) / len(test) for word in leaning]
    vote = sum((sum(leaning[word] for word in seen) > 0) == reject for seen, reject in test) / len(test)
    return max(*single, 1 - min(single), vote)


def test_keywords_solve_the_easy_level_alone():
    assert keyword_rules(whole("easy")) > 0.7
    assert keyword_rules(whole("medium")) < 0.7
    assert keyword_rules(whole("hard")) < 0.7


@pytest.mark.parametrize("level", ["medium", "hard"])
def test_the_verdict_can_be_worked_out_from_the_text_alone(level):
    def numbers(text):
        return [int(number) for number in re.findall(r"\d+", text)]

    def breaks(tool, rules, finding):
        rule = {
            "analyze_image": "A picture",
            "check_advertiser_history": "An advertiser",
            "request_landing_page": "Checkout",
        }
        limit = numbers(rules[rules.index(rule.get(tool, "The audience")) :])
        found, hard = numbers(finding), level == "hard"
        if tool == "analyze_image":
            return found[0] / found[1] * 7 > limit[0] + 1e-9
        if tool == "check_advertiser_history":
            return (sum(age <= limit[1] for age in found) if hard else found[0]) > limit[0]
        if tool == "request_landing_page":
            return (found[0] + found[2] if hard else found[0]) > limit[0]
        return (found[0] - (found[3] - 30) if hard else found[0]) < limit[0]

    for row in whole(level).train:
        broken = [breaks(tool, row["regulations"], row["findings"][tool]) for tool in row["needs"]]
        assert (broken[-1] if "prevails" in row["regulations"] else any(broken)) == (row["verdict"] == "reject")


@pytest.mark.parametrize("options", [{"level": "brutal"}, {"rewards": {"desicion": 2}}, {"mid_episode": 3}])
def test_bad_options_are_refused(options):
    with pytest.raises(kit.KitError):
        kit.tasks.ad_review(**options)

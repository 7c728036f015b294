"""Reading a log, and the advantages of its trajectories."""

import json

import pytest

import kit
from kit.app.cli import main
from kit.store.logs import read_log
from kit.training.offline.credit import logged_advantages

TURN = {"prompt": "p", "response": "r"}


def written(tmp_path, *lines):
    file = tmp_path / "log.jsonl"
    file.write_bytes(b"\n".join(line if isinstance(line, bytes) else json.dumps(line).encode() for line in lines))
    return file


def line(updates=(None,), **fields):
    return {"turns": [TURN | {"r_update": update} for update in updates]} | fields


def credit(tmp_path, *lines, alpha=1.0):
    return [[round(value, 6) for value in own] for own in logged_advantages(read_log(written(tmp_path, *lines)), alpha)]


def test_a_worked_example_in_the_scripts_format(tmp_path):
    # The rewards are 2, 0.25 and 0, with a mean of 0.75. The turns' means are 1/3, 0 and 1.
    assert credit(
        tmp_path,
        line([1, 1], trajectory_id="a", r_exit=0, r_format=1, r_outcome=1),
        line([-1], trajectory_id="b", r_exit=-0.75, r_format=1, r_outcome=0),
        line([1, -1, 1], trajectory_id="c", r_exit=-0.5, r_format=0, r_outcome=0.5),
        alpha=0.9,
    ) == [[1.191667, 1.225], [-0.583333], [-0.608333, -0.775, -0.675]]


@pytest.mark.parametrize("name", ["r_exit", "r_format", "r_outcome", "reward"])
def test_each_reward_counts_with_its_own_sign_and_a_missing_one_is_neutral(tmp_path, name):
    lines = [line(**{name: 0}), line(**{name: -1}), line(**{name: None}), line()]
    assert credit(tmp_path, *lines) == [[0.5], [-0.5], [0], [0]]


def test_a_missing_turn_reward_is_neutral(tmp_path):
    assert credit(tmp_path, line([1]), line([-1]), line([None]), alpha=0) == [[1], [-1], [0]]


@pytest.mark.parametrize("key", ["group", "question", "prompt"])
def test_trajectories_are_compared_within_their_question_wherever_they_stand(tmp_path, key):
    def of(question, reward):
        named = {"turns": [TURN | {"prompt": question}]} if key == "prompt" else line(**{key: question})
        return named | {"r_outcome": reward}

    lines = [of("easy", 10), of("hard", 0), of("easy", 8), of("hard", 3), of("hard", 0), of("alone", 3)]
    # The last has only the mean of the log, 4, to be compared with.
    assert credit(tmp_path, *lines) == [[1], [-1], [-1], [2], [-1], [-1]]


def turn(**fields):
    return {"turns": [TURN, TURN | fields]}


@pytest.mark.parametrize(
    ("bad", "message"),
    [
        (b'{"turns": [', "is not JSON"),
        (b'{"turns": "\xff"}', "is not JSON"),
        ([1], "must be an object"),
        (line(format=2), "Upgrade"),
        ({"turns": []}, 'no "turns"'),
        ({"turns": [{"r_update": 1}], "r_exit": 0}, 'turn 1 has no "prompt". Rewards without text'),
        (turn(response=None), 'turn 2 has no "response"'),
        (turn(response="\ud83d"), "Give text"),
        (line(r_exit="late"), '"r_exit". Give a finite number'),
        (line(r_outcome=float("nan")), "finite number"),
        (turn(r_update=[1]), '"r_update"'),
        (turn(prompt=[{"role": "user", "content": [{"type": "image", "image": "a.png"}]}]), "file that exists"),
        (turn(logprobs=[0.5]), "none above zero"),
        (turn(response_ids=[1, 2], logprobs=[-1]), "different lengths"),
        (turn(response_ids=[-1]), "token ids"),
        (turn(response_ids=[1], allowed=[[2, 3]]), "forbids"),
    ],
)
def test_a_bad_line_is_named_by_its_number(tmp_path, bad, message):
    with pytest.raises(kit.KitError, match=f"log.jsonl line 3.*{message}"):
        read_log(written(tmp_path, b"\xef\xbb\xbf" + json.dumps(line()).encode(), b"  \r", bad))


@pytest.mark.parametrize(
    ("lines", "flags", "message"),
    [
        ([], [], "is empty"),
        ([line([1], r_outcome=1)] * 2, [], "no reward variance"),
        ([line(r_outcome=0.1)] * 3 + [line(r_outcome=None)], [], "no reward variance"),
        ([line(r_outcome=n, group=n) for n in (0, 0, 1, 1)], [], "no reward variance"),
        ([line()], ["--corpus-path", "absent.jsonl"], "Cannot read absent.jsonl"),
        ([line()], ["--batch-size", "0"], "batch_size must be a whole number"),
        ([line()], ["--alpha", "2"], "share from 0 to 1"),
        ([line()], ["--set", "seed=1"], "Use --seed"),
    ],
)
def test_the_command_refuses_before_it_needs_a_model(tmp_path, capsys, lines, flags, message):
    places = ["--corpus-path", str(written(tmp_path, *lines)), "--output-dir", str(tmp_path / "out")]
    assert main(["train-logs", *places, "--model", str(tmp_path / "no model"), *flags]) == 1
    output = capsys.readouterr()
    assert message in output.err
    assert not output.out
    assert not (tmp_path / "out").exists()

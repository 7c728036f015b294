import json

import pytest

from benchmarks import learning, runners, step, workloads
from kit.engine.shapes import Shape


@pytest.mark.parametrize("family", ["llama", "qwen2", "gemma3_text"])
def test_the_timed_work_has_exactly_its_lengths(tmp_path, monkeypatch, family):
    monkeypatch.setitem(workloads.SHAPES, "tiny", Shape(family, 16, 16, 1, 2, 2, 8, 20000, True))
    workloads.build_model("tiny", tmp_path)
    seen, train = [], runners.kit.train
    hooks = {"on_rollout_complete": lambda rollout, index: seen.append(rollout)}
    monkeypatch.setattr(runners.kit, "train", lambda *args, **options: train(*args, hooks=hooks, **options))
    runners.Kit(str(tmp_path), False, False).run(workloads.Work(40, 6, turns=2, observation=10), 1)
    # The bridge to a second turn also closes the first reply.
    assert [(len(turn.context), len(turn.tokens)) for turn in seen[0].turns] == [(40, 6), (57, 6)]


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        (["--t4"], "needs a GPU"),
        (["--long"], "needs a GPU"),
        (["--runners", "unsloth"], "needs a GPU"),
        (["--runners", "kit", "unsloth"], "needs a GPU"),
        (["--models", __file__], "is a file"),
    ],
)
def test_flags_that_cannot_work_are_refused_with_the_cause(monkeypatch, capsys, flags, cause):
    monkeypatch.setattr(step.kit, "detect", lambda: step.kit.Hardware("CPU"))
    monkeypatch.setattr("sys.argv", ["step.py", *flags])
    with pytest.raises(SystemExit):
        step.main()
    assert cause in capsys.readouterr().err


@pytest.mark.parametrize("name", ["GSM8K", "ad review"])
def test_the_real_rows_run_and_are_priced_for_a_t4(tiny, tmp_path, monkeypatch, name):
    (tmp_path / "sums.csv").write_text("question,answer\n" + "".join(f"{n} + 1?,{n + 1}\n" for n in range(9)))
    monkeypatch.setitem(workloads.WORKS, "GSM8K", workloads.Work(40, 6, real=True))
    monkeypatch.setattr(runners, "PROMPTS", 1)
    monkeypatch.setattr(runners, "GROUP", 2)
    timing = runners.Kit(tiny, False, False).run(workloads.WORKS[name], 1, str(tmp_path / "sums.csv"))
    row = {"model": "tiny", "work": name, "details": {"kit": step._summary(timing, uneven=True)}}
    assert timing["t4_seconds"] > 0
    assert f"| {timing['t4_seconds']:.1f} |" in step._table("CPU", [row])


def test_a_notebook_is_run_pushed_scored_plainly_and_saved_with_its_outputs(tiny, tmp_path, monkeypatch, capsys):
    monkeypatch.setenv("KIT_SHORT", "1")
    settings = ["MODEL=some/model", "check=false", 'config={"max_completion_length": 48}']
    saved = tmp_path / "ran.ipynb"
    learning.main(["01", *settings, "--folder", f"some/model={tiny}", "--push", "--plain", "--save", str(saved)])
    result = json.loads(capsys.readouterr().out)
    assert (result["steps"], result["plain_generate"], "model.safetensors" in result["pushed"]) == (2, 0, True)
    assert result["t4_minutes"] > 0
    text = saved.read_text(encoding="utf-8")
    assert ("image/png" in text, "It was cut to two steps" in text, tiny in text) == (True, True, False)

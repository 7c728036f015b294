import pytest

from benchmarks import runners, workloads
from kit.shapes import Shape


@pytest.mark.parametrize("family", ["llama", "qwen2", "qwen3"])
def test_the_timed_work_has_exactly_its_lengths(tmp_path, monkeypatch, family):
    monkeypatch.setitem(workloads.SHAPES, "tiny", Shape(family, 16, 16, 1, 2, 2, 8, 20000, True))
    workloads.build_model("tiny", tmp_path)
    seen, train = [], runners.kit.train
    hooks = {"on_rollout_complete": lambda rollout, index: seen.append(rollout)}
    monkeypatch.setattr(runners.kit, "train", lambda *args, **options: train(*args, hooks=hooks, **options))
    runners.Kit(str(tmp_path), False, False).run(workloads.Work(40, 6, turns=2, observation=10), 1)
    # The bridge to a second turn also closes the first reply.
    assert [(len(turn.context), len(turn.tokens)) for turn in seen[0].turns] == [(40, 6), (57, 6)]

"""The long proofs, on the real model. KIT_TEST_MODEL may name a local copy of it."""

import json
import os
import random
import subprocess
import sys
from pathlib import Path

import pytest

import kit
from kit.engine.shapes import CPU_MODEL

pytestmark = pytest.mark.slow
MODEL = os.environ.get("KIT_TEST_MODEL", CPU_MODEL)
ROOT = Path(__file__).parents[1]


def assert_learned_and_exported(run):
    result = run.summary()["held_out"]
    # Unsloth rewrites transformers in the process that trained.
    plain = float(subprocess.check_output([sys.executable, "-m", "benchmarks.plain", run.path], cwd=ROOT))
    print("RESULT", json.dumps(result), "plain generate", plain)
    assert result["n"] >= 200
    assert result["trained"] >= 0.8
    assert result["constant"] <= 0.55
    assert result["trained"] - result["base"] >= 0.25
    assert abs(plain - result["trained"]) <= 0.05


@pytest.mark.parametrize("seed", [0, 1, 2])
def test_ad_review_is_learned_on_a_cpu(tmp_path, seed):
    plan = kit.plan(MODEL, kit.Hardware("CPU"))
    assert_learned_and_exported(kit.train(kit.tasks.ad_review(), plan, output_dir=tmp_path, seed=seed))


@pytest.mark.gpu
@pytest.mark.parametrize("mode", ["bf16", "4-bit", "T4"])
def test_ad_review_is_learned_on_a_gpu(tmp_path, mode):
    from benchmarks.runners import T4, stand_in_for_a_t4

    if mode == "T4":
        stand_in_for_a_t4()
    plan = kit.plan(MODEL, T4 if mode == "T4" else None, load_in_4bit=mode != "bf16")
    run = kit.train(kit.tasks.ad_review(), plan, output_dir=tmp_path, seed=0)
    info = json.loads((tmp_path / "run.json").read_text())
    assert (info["path"], info["plan"]["unsloth"]) == ("fast, with CUDA graphs", True)
    assert info["plan"]["dtype"] == ("float16" if mode == "T4" else "bfloat16")
    assert run.metrics[-1]["memory_gib"] < 1.05 * run.metrics[9]["memory_gib"]
    assert_learned_and_exported(run)


def test_with_the_rewards_shuffled_ad_review_is_not_learned(tmp_path, monkeypatch):
    from kit.training import advantages, loop

    def shuffled(episodes, size, *options):
        values, rng = advantages.advantages(episodes, size, *options), random.Random(str([e.reward for e in episodes]))
        return [
            value for start in range(0, len(values), size) for value in rng.sample(values[start : start + size], size)
        ]

    monkeypatch.setattr(loop, "advantages", shuffled)
    result = kit.train(kit.tasks.ad_review(), MODEL, output_dir=tmp_path, seed=0).summary()["held_out"]
    print("RESULT", json.dumps(result))
    assert result["gain_ci"][0] <= 0


@pytest.mark.parametrize("source", ["wheel", "git"])
def test_it_trains_when_installed_outside_the_checkout(tmp_path, source):
    """The dependencies come from this environment, and the kit from the built package alone."""
    pip = [sys.executable, "-m", "pip", "-q"]
    requirement = f"git+{ROOT.as_uri()}"
    if source == "wheel":
        subprocess.run([sys.executable, "-m", "build", "-o", tmp_path, ROOT], check=True, capture_output=True)
        (requirement,) = tmp_path.glob("*.whl")
    subprocess.run([*pip, "install", "--no-deps", "--target", tmp_path / "site", requirement], check=True)
    script = f"""
import kit
assert kit.__file__.startswith({str(tmp_path)!r})
run = kit.train(kit.tasks.ad_review(test_cases=4), {MODEL!r}, steps=2, check=False)
assert run.metrics[-1]["grad_norm"] > 0
"""
    subprocess.run([sys.executable, "-c", script], cwd=tmp_path, env=os.environ | {"PYTHONPATH": "site"}, check=True)

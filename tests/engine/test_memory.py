"""The plan's estimate against peaks that were measured on an H200, as itself and standing in for a T4."""

import pytest

import kit
from benchmarks import runners, workloads
from kit.engine.families import FAMILIES

H200 = kit.Hardware("H200", 139, (9, 0))
# The pack's tokens and the peak's GiB: for action on the H200, and for action and reasoning as a T4.
PEAKS = {
    "Qwen3-1.7B": ((2795, 4.57), (1401, 6.0), (1120, 6.3)),
    "Llama-3.1-8B": ((2795, 8.30), (1401, 11.1), (1120, 9.9)),
    "Granite-2B": (None, (1401, 8.52), (1120, 8.30)),
    "Gemma-3-4B": ((2795, 9.27), (704, 11.92), None),
    "Gemma-4-E2B": ((2795, 10.36), (512, 12.11), None),
    "LFM2-1.2B": ((4143, 3.30), (1040, 4.54), (1164, 4.79)),
    "Ministral-3-3B": ((2795, 8.10), (1401, 12.91), (1120, 11.61)),
    "Phi-2": ((2795, 7.70), (704, 11.35), (608, 12.49)),
    "Phi-3-mini": ((2795, 8.68), (704, 10.53), (1120, 12.18)),
    "Qwen3-VL-2B": ((2795, 4.56), (1401, 8.52), (1120, 8.41)),
    "Qwen3.5-4B": ((4408, 11.51), (368, 10.64), None),
    "OLMoE-7B": ((2795, 14.19), (1472, 6.67), None),
    "Mixtral-2-layers": ((2795, 7.65), (1401, 7.71), None),
    "Qwen3-MoE-6-layers": ((2795, 8.97), (1472, 5.53), None),
    "gpt-oss-4-layers": ((1472, 5.75), None, None),
}
IN_4_BIT = ("Llama-3.1-8B", "gpt-oss-4-layers")
CASES = [
    (model, hardware, work, *measured)
    for model, row in PEAKS.items()
    for (hardware, work), measured in zip([("H200", "action"), ("T4", "action"), ("T4", "reasoning")], row, strict=True)
    if measured
]


@pytest.mark.parametrize(("model", "hardware", "work", "pack_tokens", "peak_gib"), CASES)
def test_a_plan_is_near_its_measured_peak(tmp_path, model, hardware, work, pack_tokens, peak_gib):
    workloads.config_of(model).save_pretrained(tmp_path)
    runner = runners.Kit(str(tmp_path), model in IN_4_BIT or None, t4=True)
    runner.hardware = {"H200": H200, "T4": runners.T4}[hardware]
    _, plan = runner.planned(workloads.WORKS[work], "", [])
    assert plan.pack_tokens == pack_tokens, "another plan was measured: run benchmarks/step.py on this one"
    # An estimate that is too low costs more: the step runs out of memory, and is repeated.
    assert 0.94 * peak_gib < plan.estimated_gib < 1.15 * peak_gib


def test_every_generic_family_was_measured():
    measured = {FAMILIES.get(workloads.SHAPES[model].family) for model in PEAKS}
    assert set(FAMILIES.values()) <= measured

"""Pictures reach the sampler and the loss, by both paths, and the export keeps the processor."""

import json
import random

import pytest
import torch
from PIL import Image

import kit
from kit.core.images import with_image
from kit.engine.sampling.reference import ReferenceSampler
from kit.engine.vision import Patch
from kit.envs.rollouts import roll_out
from tests.engine.fast.test_equality import assert_learners_agree, scores_and_gradient, tokens
from tests.tiny import letter_task, right_letter, tiny_policy, tiny_vision_model

T4 = kit.Hardware("Tesla T4", 14.7, (7, 5))


def noise(seed, size=(84, 56)):
    return Image.frombytes("RGB", size, random.Random(seed).randbytes(3 * size[0] * size[1]))


class Gallery:
    """Two pictures, then words in the same context, then another picture in a fresh one."""

    def reset(self, row):
        self.later = ["And now?", with_image("Say <image> or <|image_pad|>.", noise(9))]
        parts = [{"type": "image", "image": noise(row["n"])}, {"type": "text", "text": "Say"}]
        return [{"role": "user", "content": [*parts, {"type": "image", "image": noise(0, (56, 112))}]}]

    def step(self, reply):
        return kit.Step(self.later.pop(0) if self.later else None, len(reply), False, False)


def gallery(**options):
    rows = [{"n": n} for n in range(1, 9)]
    return kit.Task(rows, env=Gallery, images=2, max_turns=3, max_new_tokens=5, test=2, dev=0, **options)


def play(policy, count=2):
    task = gallery()
    return roll_out(policy, task, task.train[:count] * 2, policy.decoding(5, temperature=0.8), "seed")


@pytest.fixture(params=["idefics3", "qwen2_5_vl"])
def family(request):
    if request.param != "idefics3":
        pytest.importorskip("torchvision")
    return request.param


def test_the_fast_path_equals_the_models_own_forward_pass_and_generate(tmp_path, family):
    policy = tiny_policy(tiny_vision_model(tmp_path, family), image_side=512)
    assert not any("vis" in name for name in policy.trainable)
    episodes = play(policy)
    assert_learners_agree(policy, episodes)
    policy.sampler = ReferenceSampler(policy.model, 10**6, policy.vision)
    assert tokens(play(policy)) == tokens(episodes)


def test_line_breaks_that_a_processor_puts_around_a_picture_join_the_text_beside_them(tiny_vision, monkeypatch):
    policy = tiny_policy(tiny_vision, image_side=512)
    processor, call = policy.processor, type(policy.processor).__call__
    processor.tokenizer.add_tokens(["\n\n"])

    def as_gemma_3s(self, *, text, **options):
        return call(self, text=[text[0].replace("<image>", "\n<image>\n")], **options)

    monkeypatch.setattr(type(processor), "__call__", as_gemma_3s)
    picture = {"type": "image", "image": noise(1)}
    messages = [{"role": "user", "content": [{"type": "text", "text": "Say\n"}, picture, picture]}]
    rendered = processor.apply_chat_template(messages, add_generation_prompt=True)
    theirs = processor(text=[rendered], images=[[noise(1)] * 2], add_special_tokens=False)["input_ids"][0]
    assert theirs.count(processor.tokenizer.convert_tokens_to_ids("\n\n")) >= 2
    assert [processor.image_token_id if isinstance(t, Patch) else t for t in policy.chat.context(messages)] == theirs


@pytest.mark.parametrize("side", [512, 1024])
def test_a_context_is_what_the_processor_makes_and_the_plan_counts_it(tiny_vision, side):
    policy = tiny_policy(tiny_vision, image_side=side)
    messages = with_image("Say", noise(1, (64, 64)))
    theirs = policy.processor.apply_chat_template(messages, add_generation_prompt=True, tokenize=True)[0]
    ours = policy.chat.context(messages)
    assert [policy.processor.image_token_id if isinstance(t, Patch) else t for t in ours] == theirs
    blind = kit.plan(tiny_vision, task=kit.Task([{"n": 1}], env=Gallery), image_side=side).max_tokens
    seeing = kit.plan(tiny_vision, task=kit.Task([{"n": 1}], env=Gallery, images=1), image_side=side).max_tokens
    assert 1 <= (seeing - blind) / sum(isinstance(token, Patch) for token in ours) < 1.2


@pytest.mark.parametrize("fast_path", [True, False])
def test_changing_the_picture_changes_the_loss_and_the_gradient(tiny_vision, fast_path):
    policy = tiny_policy(tiny_vision, image_side=512, fast_path=fast_path)
    episode = play(policy, 1)[0]
    del episode.turns[1:]
    results = []
    for seed in (1, 1, 2):
        episode.turns[0].context = policy.chat.context(with_image("Say", noise(seed)))
        results.append(scores_and_gradient(policy, policy.learner, [episode]))
    for first, same, other in zip(*results, strict=True):
        assert torch.equal(first, same)
        assert (first - other).norm() > 0.01 * first.norm()


@pytest.mark.parametrize(("fast_path", "passes"), [(True, 4), (False, 3)])
def test_an_identical_picture_is_encoded_once(tiny_vision, fast_path, passes):
    """There are four pictures, in three combinations."""
    policy, calls = tiny_policy(tiny_vision, image_side=512, fast_path=fast_path), []
    policy.model.get_base_model().model.vision_model.register_forward_hook(lambda *_: calls.append(1))
    for _ in range(2):
        scores_and_gradient(policy, policy.learner, play(policy))
    assert len(calls) == passes


def test_a_file_with_an_image_column_is_learned_reopened_and_merged_with_its_processor(tiny_vision, tmp_path):
    from transformers import AutoModelForImageTextToText, AutoProcessor

    lines = ["question,photo,answer"]
    for n in range(60):
        Image.new("RGB", (32, 32), (n, n, 0) if n % 2 else (255 - n, 255, 255)).save(tmp_path / f"{n}.png")
        lines.append(f"Dark?,{n}.png,{'yes' if n % 2 else 'no'}")
    (tmp_path / "rows.csv").write_text("\n".join(lines))
    rows = kit.load_rows(tmp_path / "rows.csv", image="photo")
    task = kit.Task(rows, [right_letter], grammar=["yes", "no"], max_new_tokens=4, test=16, dev=0)
    run = kit.train(task, tiny_vision, output_dir=tmp_path / "run", steps=15, config={"learning_rate": 5e-3})
    assert run.summary()["held_out"]["trained"] == 1 > run.summary()["held_out"]["constant"]
    for picture in tmp_path.glob("*.png"):
        picture.unlink()
    reopened = kit.Run.open(run.path)
    assert reopened.evaluate()["held_out"]["trained"] == 1
    processor = AutoProcessor.from_pretrained(run.merge())
    model = AutoModelForImageTextToText.from_pretrained(run.merge(), dtype="float32")
    choices = [processor.tokenizer.encode(word)[0] for word in ("no", "yes")]
    for row in reopened.task.test:
        messages = with_image(row["prompt"], row["image"])
        inputs = processor.apply_chat_template(
            messages, add_generation_prompt=True, tokenize=True, return_dict=True, return_tensors="pt"
        )
        assert inputs["pixel_values"].shape[1] == 1
        assert model(**inputs).logits[0, -1, choices].argmax() == (row["answer"] == "yes")


def test_pictures_in_memory_are_rows_of_their_own_and_the_same_run(tiny_vision, tmp_path):
    def task():
        rows = kit.load_rows([{"prompt": "Dark?", "image": noise(n), "answer": ["yes", "no"][n % 2]} for n in range(9)])
        return kit.Task(rows, [right_letter], grammar=["yes", "no"], max_new_tokens=4, test=2, dev=0)

    assert (task().images, len(task().test)) == (1, 2)
    runs = [kit.train(task(), tiny_vision, output_dir=tmp_path, steps=1, check=False) for _ in range(2)]
    assert len(list((tmp_path / "images").iterdir())) == 9
    assert (tmp_path / runs[1].episodes("base")[0]["turns"][0]["observation"][0]["content"][0]["image"]).is_file()


def test_bad_pictures_and_blind_models_are_refused(tiny, tmp_path):
    (tmp_path / "rows.jsonl").write_text(json.dumps({"prompt": "Dark?", "photo": "gone.png"}))
    with pytest.raises(kit.KitError, match=r"line 1 has 'gone.png' in \"photo\", which is no picture"):
        kit.load_rows(tmp_path / "rows.jsonl", image="photo")
    with pytest.raises(kit.KitError, match="reads only text"):
        kit.plan(tiny, task=gallery())
    with pytest.raises(kit.KitError, match="reads only text"):
        tiny_policy(tiny).chat.context(with_image("Say", noise(1)))


def test_a_task_with_pictures_gets_a_vision_model():
    assert "SmolVLM" in kit.plan(hardware=kit.Hardware("CPU"), task=gallery()).model
    assert "-VL-" in kit.plan(hardware=T4, task=gallery()).model
    named = kit.plan(hardware=T4, task=gallery(model="Qwen/Qwen2.5-VL-7B-Instruct"))
    assert (named.model, named.load_in_4bit) == ("Qwen/Qwen2.5-VL-7B-Instruct", True)


@pytest.mark.gpu
@pytest.mark.parametrize(("dtype", "four_bit"), [("bfloat16", False), ("float16", True)])
def test_on_a_gpu_through_unsloths_vision_loader(tmp_path, family, dtype, four_bit):
    model = tiny_vision_model(tmp_path, family, hidden_size=256, intermediate_size=512, initializer_range=0.04)
    policy = tiny_policy(model, kit.detect(), image_side=512, dtype=dtype, load_in_4bit=four_bit)
    assert policy.path == "fast, with CUDA graphs"
    assert not any("vis" in name or "connector" in name for name in policy.trainable)
    assert_learners_agree(policy, play(policy), 0.05 if dtype == "bfloat16" else 0.01)


class Screens:
    def reset(self, row):
        self.n = row["n"]
        return with_image("Click the button.", noise(self.n, (1280, 720)))

    def step(self, reply):
        return kit.Step(with_image("Go on.", noise(100 * self.n + len(reply) % 2, (1280, 720))), len(reply))


@pytest.mark.gpu
@pytest.mark.slow
def test_a_7b_qwen_vl_takes_steps_through_unsloth_in_4_bit_under_a_t4s_memory(tmp_path):
    from benchmarks.runners import T4, stand_in_for_a_t4

    text = {"hidden_size": 3584, "intermediate_size": 18944, "num_hidden_layers": 28, "num_attention_heads": 28}
    text |= {"num_key_value_heads": 4, "vocab_size": 152064, "initializer_range": 0.01}
    tower = {"depth": 32, "hidden_size": 1280, "intermediate_size": 3420, "num_heads": 16, "initializer_range": 0.02}
    with torch.device("cuda"):
        model = tiny_vision_model(
            tmp_path / "model", "qwen2_5_vl", tower | {"fullatt_block_indexes": [7, 15, 23, 31]}, **text
        )
    torch.cuda.empty_cache()
    torch.cuda.reset_peak_memory_stats()
    stand_in_for_a_t4()
    task = kit.Task(
        [{"n": n} for n in range(1, 9)],
        env=Screens,
        images=1,
        max_turns=2,
        max_new_tokens=32,
        prompt_tokens=64,
        test=0,
        dev=0,
    )
    plan = kit.plan(model, T4, task)
    run = kit.train(task, plan, output_dir=tmp_path / "run", steps=3, check=False)
    print("RESULT", plan.estimated_gib, [(row["peak_gib"], row["seconds"], row["sampler_gap"]) for row in run.metrics])
    assert (plan.load_in_4bit, plan.unsloth, plan.dtype) == (True, True, "float16")
    assert json.loads((run.path / "run.json").read_text())["path"] == "fast, with CUDA graphs"
    assert any(row["grad_norm"] and not row["skipped"] for row in run.metrics)
    assert run.metrics[-1]["peak_gib"] < 14.5


@pytest.mark.parametrize("fast_path", [True, False])
def test_a_task_without_pictures_loads_no_tower_and_samples_in_one_batch(tiny_vision, fast_path):
    policy, batches = tiny_policy(tiny_vision, task=letter_task(), fast_path=fast_path), []
    assert not any("vision" in name for name, _ in policy.model.named_parameters())
    assert policy.path == ("fast" if fast_path else "reference")
    policy.model.get_input_embeddings().register_forward_hook(lambda _, ids, __: batches.append(len(ids[0])))
    policy.sample([policy.chat.context("Hi")] * 8, list("abcdefgh"), policy.decoding(2))
    assert fast_path or set(batches) == {8}

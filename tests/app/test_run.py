import json
import os
import re
import shutil
import subprocess
import sys

import pytest
import torch

import kit
from kit.store.folder import RunFolder
from tests.fake_hub import fake_hub_fixture  # noqa: F401
from tests.tiny import CHATML, letter_task


@pytest.fixture(scope="module")
def run(tiny, tmp_path_factory):
    return kit.train(
        letter_task(), tiny, output_dir=tmp_path_factory.mktemp("run"), steps=8, config={"learning_rate": 5e-3}
    )


def test_the_merged_model_gives_the_adapters_logits_in_plain_transformers(run, tiny):
    from peft import PeftModel
    from transformers import AutoModelForCausalLM, AutoTokenizer

    merged = run.merge()
    tokenizer = AutoTokenizer.from_pretrained(merged)
    ids = tokenizer.apply_chat_template([{"role": "user", "content": "7 AAAA"}], return_tensors="pt")["input_ids"]
    base = AutoModelForCausalLM.from_pretrained(tiny, dtype=torch.float32)
    untrained = base(ids).logits
    expected = PeftModel.from_pretrained(base, run.adapter)(ids).logits
    actual = AutoModelForCausalLM.from_pretrained(merged, dtype=torch.float32)(ids).logits
    assert (actual - expected).norm() < 0.02 * expected.norm() < 0.1 * (untrained - expected).norm()


@pytest.mark.parametrize("what", ["merged", "adapter", "both"])
def test_a_push_is_private_and_its_cards_snippet_runs_against_the_hub(run, tiny, fake_hub, tmp_path, what):
    from huggingface_hub import HfApi

    repo = run.push("reviewer", what=what).split("/", 3)[3]
    api = HfApi(endpoint=fake_hub.env["HF_ENDPOINT"])
    assert api.model_info(repo).private
    files = api.list_repo_files(repo)
    assert {"README.md", "rewards.png"} <= set(files)
    assert ("adapter/adapter_model.safetensors" in files) == (what == "both")
    with open(api.hf_hub_download(repo, "README.md", cache_dir=tmp_path), encoding="utf-8") as file:
        card = file.read()
    assert f"| trained | {run.summary()['held_out']['trained']:.1%} |" in card
    snippet = re.search(r"```python\n(.*?)```", card, re.DOTALL)[1]
    environment = os.environ | fake_hub.env | {"HF_HUB_CACHE": str(tmp_path)}
    if what != "both":
        # A base that is a local folder is published by its name alone.
        subprocess.run([sys.executable, "-c", snippet], env=environment, cwd=os.path.dirname(tiny), check=True)


def test_a_bad_token_is_found_before_training_and_stored_nowhere(tiny, fake_hub, tmp_path, monkeypatch, capsys):
    token = os.environ["HF_TOKEN"]
    kit.train(letter_task(), tiny, output_dir=tmp_path / "good", steps=1, push="reviewer", mirror=tmp_path / "copy")
    assert not [path for path in tmp_path.rglob("*") if path.is_file() and token.encode() in path.read_bytes()]
    assert token not in "".join(capsys.readouterr())
    monkeypatch.setenv("HF_TOKEN", "hf_revoked")
    with pytest.raises(kit.KitError, match="token"):
        kit.train(letter_task(), tiny, output_dir=tmp_path / "bad", push="reviewer")
    assert not (tmp_path / "bad").exists()


def test_an_opened_run_has_its_task(run):
    task = kit.Run.open(run.path).task
    assert (task.train, task.test) == (letter_task().train, letter_task().test)
    env = task.env()
    env.reset(task.test[0])
    assert env.step(task.test[0]["answer"]).success


def test_a_task_whose_code_is_gone_keeps_its_rows_and_says_what_to_do(tiny, tmp_path):
    task = letter_task(rewards=lambda completion, answer: float(completion == answer))
    kit.train(task, tiny, output_dir=tmp_path, steps=1)
    assert kit.Run.open(tmp_path).task.test == task.test
    with pytest.raises(kit.KitError, match="task=task"):
        kit.Run.open(tmp_path).evaluate()
    assert kit.Run.open(tmp_path, task).evaluate()["held_out"]["n"] == 20


def test_other_test_rows_are_refused_as_they_may_have_been_trained_on(run):
    with pytest.raises(kit.KitError, match="may have trained on them"):
        kit.Run.open(run.path, letter_task(test=40)).evaluate()


def test_the_plot_shows_the_logged_rewards(run, tmp_path):
    figure = run.plot(tmp_path / "curve.png")
    assert list(figure.axes[0].lines[1].get_ydata()) == [row["reward"] for row in run.metrics]
    assert (tmp_path / "curve.png").read_bytes().startswith(b"\x89PNG")


def test_a_folder_in_a_newer_format_or_in_none_is_refused(tmp_path):
    with pytest.raises(kit.KitError, match="no run folder"):
        kit.Run.open(tmp_path)
    (tmp_path / "run.json").write_text(json.dumps({"format": 99}))
    with pytest.raises(kit.KitError, match="Upgrade grpo-kit"):
        kit.Run.open(tmp_path)


def test_scoring_again_keeps_the_runs_dtype_and_template(run, tmp_path):
    folder = RunFolder(shutil.copytree(run.path, tmp_path / "copy"))
    folder.update(plan=folder.info()["plan"] | {"dtype": "bfloat16"})
    (folder.adapter / "chat_template.jinja").write_text("Its own. " + CHATML)
    policy = kit.Run.open(folder.path)._policy()
    assert policy.model.get_input_embeddings().weight.dtype == torch.bfloat16
    assert policy.chat.decode(policy.chat.context("Hello")).startswith("Its own. ")

import json
import re
import shutil
from contextlib import nullcontext

import pytest

import kit
from kit.app.cli import main
from kit.core.episodes import with_tools
from kit.report.card import model_card, usage
from kit.store.folder import RunFolder
from kit.training.figures import compare
from tests.fake_hub import fake_hub_fixture  # noqa: F401
from tests.tiny import letter_task

SYSTEM = "Say ``` the letter."


def chat_task(**options):
    rows = [{"prompt": f"{n} {'AB'[n % 2] * 4}", "answer": ["yes", "no"][n % 2]} for n in range(120)]
    return letter_task(rows=list(kit.load_rows(rows, system=SYSTEM)), **options)


@pytest.fixture(scope="module")
def run(tiny, tmp_path_factory):
    base = shutil.copytree(tiny, tmp_path_factory.mktemp("private-folder") / "base")
    (base / "README.md").write_text("---\nlicense: other\nlicense_name: tiny-1.0\nlicense_link: LICENSE\n---\n")
    task = chat_task(name=f"<b>x</b> ![p](p.png)\n# H ({base}/rows.csv, https://inside.example/env)")
    return kit.train(task, base, output_dir=tmp_path_factory.mktemp("run"), steps=1, check=False)


def scoring(run, path, base, trained):
    """A copy of the run that solved so many of its 20 test rows before training, and after."""
    folder = RunFolder(shutil.copytree(run.path, path))
    stages = {
        stage: [record | {"success": n < solved} for n, record in enumerate(run.episodes(stage))]
        for stage, solved in (("base", base), ("trained", trained))
    }
    folder.write("evals/trained.jsonl", stages["trained"])
    folder.update(held_out=folder.info()["held_out"] | compare(stages, range(20)))
    return kit.Run.open(path)


def test_a_model_is_not_replaced_by_a_measurably_worse_one_unless_told_to(run, fake_hub, tmp_path):
    def pushed():
        return sum(json.loads(fake_hub.repos["you/m"].files["held_out.json"])["scores"])

    scoring(run, tmp_path / "good", 0, 19).push("you/m", what="adapter")
    scoring(run, tmp_path / "as good", 0, 18).push("you/m", what="adapter")
    poor = scoring(run, tmp_path / "poor", 0, 8)
    with pytest.raises(kit.KitError, match=r"success of 90.0%, and this one of 40.0%.*force=True"):
        poor.push("you/m", what="adapter")
    RunFolder(tmp_path / "good").update(status="stopped", held_out=None)
    with pytest.raises(kit.KitError, match="this run has none"):
        kit.Run.open(tmp_path / "good").push("you/m", what="adapter")
    assert pushed() == 18
    assert main(["export", str(poor.path), "--push", "you/m", "--what", "adapter", "--force"]) == 0
    assert pushed() == 8


@pytest.mark.parametrize(
    ("theirs", "refusal"),
    [
        ({"rows": "other", "scores": [1] * 30}, "on its own test problems .* 100.0%, and this one of 40.0%"),
        ({"rows": "other", "scores": [1, 0] * 15}, None),
        ({"measure": "reward 0123"}, "scored by another measure"),
    ],
)
def test_other_test_rows_or_another_measure_do_not_let_a_worse_model_through(run, fake_hub, tmp_path, theirs, refusal):
    poor = scoring(run, tmp_path / "poor", 0, 8)
    poor.push("you/m", what="adapter")
    files = fake_hub.repos["you/m"].files
    files["held_out.json"] = before = json.dumps(json.loads(files["held_out.json"]) | theirs).encode()
    with pytest.raises(kit.KitError, match=refusal) if refusal else nullcontext():
        poor.push("you/m", what="adapter")
    assert (fake_hub.repos["you/m"].files["held_out.json"] == before) == bool(refusal)


def test_a_model_that_got_worse_replaces_none_even_where_the_repo_has_no_scores(run, fake_hub, tmp_path):
    worse = scoring(run, tmp_path / "worse", 18, 6)
    worse.push("you/m", what="adapter")
    assert "The model got worse" in fake_hub.repos["you/m"].files["README.md"].decode()
    del fake_hub.repos["you/m"].files["held_out.json"]
    with pytest.raises(kit.KitError, match="worse than the one that it started from"):
        worse.push("you/m", what="adapter")


def test_the_card_has_the_licence_keeps_names_as_text_and_holds_no_path_or_row(run, fake_hub):
    run.push("you/m", what="adapter")
    card = fake_hub.repos["you/m"].files["README.md"].decode()
    assert "license: other\nlicense_name: tiny-1.0\n" in card
    assert r"&lt;b&gt;x&lt;/b&gt; !\[p\](p.png) \# H (rows.csv, a server)" in card
    assert "| trained, no grammar |" in card
    assert not re.search("private-folder|inside.example|AAAA|BBBB", card)
    assert repr(SYSTEM).replace("`", r"\x60") in card
    info = RunFolder(run.path).info()
    info["settings"] |= {"adapter": "/home/me/adapter", "tracking": {"project": "unreleased"}}
    assert not re.search("/home/me|unreleased", model_card(info, "a/b", "adapter", None))


SCHEMA = {
    "type": "object",
    "properties": {"a": {"enum": ["yes", "no"]}},
    "required": ["a"],
    "additionalProperties": False,
}


@pytest.mark.parametrize("grammar", [["yes", "no", "no way"], "(yes|no)[0-9]{0,2}", SCHEMA, None])
def test_the_cards_snippet_writes_the_completions_that_were_scored(run, grammar, capsys):
    other = kit.Run.open(run.path, chat_task(grammar=grammar))
    info = RunFolder(run.path).info()
    info["task"]["grammar"] = grammar
    ends = json.loads((run.adapter / "generation_config.json").read_text())["eos_token_id"]
    openings = [episode["turns"][0]["observation"] for episode in run.episodes("base")]
    code = re.search(r"```python\n(.*?)```", usage(info, str(run.merge()), openings, ends), re.DOTALL)[1]
    code = code.replace(
        f'CausalLM.from_pretrained("{run.merge()}"', f'CausalLM.from_pretrained("{run.merge()}", dtype="float32"'
    )
    for row in other.predict(["1 BBBB", "2 AAAA", "14 AAAA"]):
        capsys.readouterr()
        exec(code.replace("A prompt like those that it was trained on.", row["prompt"]), {})
        assert capsys.readouterr().out == row["completion"] + "\n"


def test_the_cards_snippet_shows_the_tools_as_training_did(tiny, fake_hub, tmp_path):
    def double(number: int) -> int:
        """Doubles it.

        Args:
            number: Any.
        """
        return 2 * number

    task = chat_task(tools=[double], grammar=None, max_turns=1, max_new_tokens=4)
    run = kit.train(task, tiny, output_dir=tmp_path, steps=1, check=False, log_episodes="all")
    run.push("you/m", what="adapter")
    code = re.search(r"```python\n(.*?)```", fake_hub.repos["you/m"].files["README.md"].decode(), re.DOTALL)[1]
    episode, names = run.episodes("train")[0], {}
    code = code.replace("A prompt like those that it was trained on.", episode["row"]["prompt"][-1]["content"])
    exec(code.replace("you/m", str(run.merge())), names)
    assert names["inputs"]["input_ids"][0].tolist() == episode["turns"][0]["context_ids"]


def test_the_card_asks_for_tools_that_differ_by_row_and_quotes_none(run):
    openings = [with_tools("Go.", [{"name": f"private_{n}"}]) for n in range(2)]
    code = usage(RunFolder(run.path).info(), "you/m", openings, [0])
    assert "tools=tools" in code
    assert "private" not in code

import csv
import json

import openpyxl
import pytest

import kit
from kit.app.cli import main
from kit.app.predicting import with_training_prompts
from kit.store.sheets import writer_for
from tests.tiny import echo_task, letter_task

TICKETS = [{"Ticket": f"My {{card}} {n} is lost", "Lang": ["en", "de"][n % 2], "Team": "cards"} for n in range(9)]


@pytest.mark.parametrize(
    "options",
    [
        {"prompt": "Ticket"},
        {"prompt": "Ticket", "system": "Route it.", "examples": TICKETS[:2]},
        {"template": "Route {{this}}: {Ticket}\nTeam:", "system": "Route it."},
        {"template": "In {Lang}, 1 line: {Ticket}"},
        {"template": "Route: {prompt}", "prompt": "Ticket"},
    ],
)
def test_new_rows_get_the_prompts_that_training_would_have_given_them(options):
    train = list(kit.load_rows(TICKETS, answer="Team", **options))
    new = [{"id": 7, "Ticket": "Where is my transfer?", "Lang": "fr"}]
    (expected,) = kit.load_rows([new[0] | {"Team": "?"}], answer="Team", **options)
    chat = expected["prompt"] if "system" in options else [{"role": "user", "content": expected["prompt"]}]
    assert with_training_prompts(new, train, None)[0]["prompt"] == chat
    # A row that was built already is not wrapped again.
    assert with_training_prompts([expected], train, None)[0]["prompt"] == chat


def test_a_bare_text_goes_into_the_template_and_a_missing_column_is_named():
    train = list(kit.load_rows(TICKETS, template="Route: {Ticket}"))
    assert with_training_prompts(["Hello"], train, None)[0]["prompt"][0]["content"] == "Route: Hello"
    with pytest.raises(kit.KitError, match="columns Lang, Ticket"):
        with_training_prompts([{"Ticket": "Hello"}], list(kit.load_rows(TICKETS, template="{Lang}: {Ticket}")), None)


def test_the_column_of_prompts_is_never_guessed_between_two():
    train = list(kit.load_rows(TICKETS, prompt="Ticket", answer="Team"))
    row = {"Ticket": "Where is my transfer?", "Notes": "A long history. " * 20}
    assert with_training_prompts([row], train, None)[0]["prompt"][0]["content"] == row["Ticket"]
    with pytest.raises(kit.KitError, match="Which column holds the prompts"):
        with_training_prompts([row | {"Notes": "Called on Monday."}], train, None)


def test_a_passage_and_options_are_shown_as_in_training():
    rows = [{"question": f"Who is {n}?", "context": f"{n} is Ann.", "choices": ["Ann", "Bo"]} for n in range(6)]
    *train, expected = kit.load_rows(rows, system="Choose.")
    assert with_training_prompts(rows[-1:], train, None)[0]["prompt"] == expected["prompt"]


def test_new_rows_are_shown_the_tools_that_every_training_row_was():
    train = [{"prompt": f"Ticket {n}", "tools": [{"name": "refund"}]} for n in range(9)]
    assert with_training_prompts(["Hello"], train, None)[0]["tools"] == [{"name": "refund"}]
    train[0]["tools"] = [{"name": "ask"}]
    with pytest.raises(kit.KitError, match='its own "tools"'):
        with_training_prompts(["Hello"], train, None)


def test_a_spreadsheet_holds_text_and_never_a_formula(tmp_path):
    texts = ["=1+1", "@SUM(A1)", "\t-2+3", "-5", "007", "é\x00"]
    for name in ("out.csv", "out.xlsx"):
        writer_for(tmp_path / name, None, tmp_path)([{"=name": text} for text in texts])
    with (tmp_path / "out.csv").open(encoding="utf-8-sig", newline="") as file:
        assert [line[0] for line in csv.reader(file)] == ["'=name", "'=1+1", "'@SUM(A1)", "'\t-2+3", *texts[3:]]
    cells = [cell for (cell,) in openpyxl.load_workbook(tmp_path / "out.xlsx").active]
    assert [cell.value for cell in cells] == ["=name", *texts[:-1], "é\ufffd"]
    assert {cell.data_type for cell in cells} == {"s"}


@pytest.fixture(scope="module")
def run(tiny, tmp_path_factory):
    rows = [{"Ticket": f"{n} {'AB'[n % 2] * 4}", "Team": ["yes", "no"][n % 2]} for n in range(120)]
    task = letter_task(rows=list(kit.load_rows(rows, answer="Team", template="Say {Ticket}", system="Route.")))
    return kit.train(task, tiny, output_dir=tmp_path_factory.mktemp("run"), steps=1, check=False)


def test_predictions_are_the_completions_that_were_scored(run, tmp_path, capsys):
    tested = run.episodes("trained")
    expected = [{"Ticket": record["row"]["Ticket"], "completion": record["turns"][0]["reply"]} for record in tested]
    assert len({row["completion"] for row in expected}) == 2
    assert run.predict({"Ticket": row["Ticket"]} for row in expected) == expected
    (tmp_path / "new.csv").write_text("\n".join(["Ticket", *(row["Ticket"] for row in expected)]))
    assert main(["predict", str(run.path), str(tmp_path / "new.csv")]) == 0
    assert list(map(json.loads, capsys.readouterr().out.splitlines())) == expected
    assert main(["predict", str(run.path), str(tmp_path / "new.csv"), "--out", str(tmp_path / "out.json")]) == 0
    assert json.loads((tmp_path / "out.json").read_text()) == expected


@pytest.mark.parametrize(("out", "cause"), [("new.csv", "file of new rows"), ("out.txt", "End its name")])
def test_a_bad_output_is_refused_and_the_input_kept(run, tmp_path, out, cause):
    (tmp_path / "new.csv").write_text("Ticket\n1 AAAA\n")
    with pytest.raises(kit.KitError, match=cause):
        run.predict(tmp_path / "new.csv", tmp_path / out)
    assert (tmp_path / "new.csv").read_text() == "Ticket\n1 AAAA\n"


def test_tools_and_environments_are_played_and_no_reward_is_asked(run):
    def double(number: int) -> int:
        """Doubles it.

        Args:
            number: Any.
        """
        return 2 * number

    with_tools = kit.Run.open(run.path, letter_task(tools=[double], grammar=None))
    assert isinstance(with_tools.predict(["No answer is known."])[0]["completion"], str)
    (row,) = kit.Run.open(run.path, echo_task()).predict([{"text": "Hello", "turns": 2}])
    assert (list(row), isinstance(row["completion"], str)) == (["text", "turns", "completion"], True)


def test_only_the_runs_own_unedited_predictions_are_written_over(tmp_path):
    out = tmp_path / "out.jsonl"
    for completion in "bc":
        writer_for(out, [], tmp_path)([{"prompt": "a", "completion": completion}])
    out.write_text(out.read_text().replace('"c"', '"my own label"'))
    with pytest.raises(kit.KitError, match="Name another file"):
        writer_for(out, [], tmp_path)

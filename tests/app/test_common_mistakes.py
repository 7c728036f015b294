import pytest
from PIL import Image

import kit
from kit.app.cli import main


@pytest.mark.parametrize(
    ("command", "remedy"),
    [
        ("train ad-review max_new_tokens=48", "max_completion_length"),
        ("train ad-review level=easy", "--level"),
        ("train run.yaml", "--config run.yaml"),
        ("train ad-review --task-option test_case=4", 'Did you mean "test_cases"'),
        ("notebook ad-review --out mine.ipynb", "may hold your edits"),
        ("train-logs --corpus-path episodes.jsonl", "--episodes"),
    ],
)
def test_the_refusal_names_what_works(command, remedy, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "mine.ipynb").write_text("edits")
    (tmp_path / "episodes.jsonl").write_text('{"step": 1, "row": {}, "lost": null, "turns": []}\n')
    assert main(command.split()) == 1
    assert remedy in capsys.readouterr().err
    assert (tmp_path / "mine.ipynb").read_text() == "edits"


def test_a_column_of_pictures_is_found_in_any_letter_case(tmp_path):
    Image.new("RGB", (8, 8)).save(tmp_path / "a.png")
    (tmp_path / "rows.csv").write_text("Question,Image,Answer\nDark?,a.png,yes\n")
    assert kit.load_rows(tmp_path / "rows.csv")[0]["image"] == str(tmp_path / "a.png")


@pytest.mark.parametrize(("grammar", "lines"), [(["one\ntwo", "no"], ["one", "two"]), (None, ["one\\", "two"])])
def test_a_reply_of_two_lines_can_be_played(grammar, lines, monkeypatch, capsys):
    typed = iter(lines)
    monkeypatch.setattr("builtins.input", lambda prompt: next(typed))
    kit.play(kit.Task([{"prompt": "Count."}], lambda completion: completion == "one\ntwo", grammar=grammar))
    assert "Success" in capsys.readouterr().out


@pytest.mark.parametrize("path", [r"C:\temp\notes.txt", r"C:\Users\a.txt"])
def test_a_windows_path_in_double_quotes_is_refused(path, tmp_path):
    (tmp_path / "note.yaml").write_text(f'name: Save it\nevaluate:\n  - check: file\n    path: "{path}"\n')
    with pytest.raises(kit.KitError, match=r"(?s)note\.yaml.*single quotes"):
        kit.tasks.desktop(folder=str(tmp_path), env_url="http://127.0.0.1:9")

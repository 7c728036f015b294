"""The manual's examples run, and its commands and links exist. `docs/contributing.md` gives the rules."""

import ast
import inspect
import io
import re
from contextlib import suppress
from functools import reduce
from pathlib import Path

import pytest

import kit
from kit.app.cli import main
from kit.engine.planning import OVERRIDES
from kit.training.config import OPTIONS
from tests.fake_hub import USER, fake_hub_fixture  # noqa: F401
from tests.tiny import letter_task

ROOT = Path(__file__).parents[1]
PAGES = {
    str(path.relative_to(ROOT)): path.read_text(encoding="utf-8")
    for path in [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted(ROOT.glob("docs/*.md"))]
}
MANUAL = "".join(text for page, text in PAGES.items() if page.startswith("docs/"))
EXAMPLE = re.compile(
    r"^(?:<!-- needs: (?P<needs>gpu|server|hub|data) -->\n+)?```python\n(?P<code>.*?)^```", re.M | re.S
)
WITH_EXAMPLES = [page for page, text in PAGES.items() if EXAMPLE.search(text)]
# The kit's own names, which a marked example is checked against.
ROOTS = {"kit": kit, "run": kit.Run}


@pytest.fixture
def in_miniature(monkeypatch, request, tmp_path):
    """Each stage of training takes one small step on a tiny model, and is scored on two rows."""
    from kit.training import job, sft

    train, from_logs, build = kit.train, kit.train_from_logs, kit.Task.__init__

    def short_task(task, *arguments, **options):
        build(task, *arguments, **options)
        task.test, task.dev = task.test[:2], task.dev[:1]

    def short_training(task, model=None, **options):
        options |= {"steps": 1, "minutes": None, "check": False, "group_size": 2, "prompts_per_step": 1}
        return train(task, request.getfixturevalue("tiny_vision" if task.images else "tiny"), **options)

    def short_sft(config, *arguments):
        return sft.Supervised(config.model_copy(update={"warm_start": 1}), *arguments)

    def short_logs(corpus_path, model=None, **options):
        return from_logs(corpus_path, request.getfixturevalue("tiny"), **options | {"num_epochs": 1})

    monkeypatch.setattr(kit.Task, "__init__", short_task)
    monkeypatch.setattr(kit, "train", short_training)
    monkeypatch.setattr(job, "Supervised", short_sft)
    monkeypatch.setattr(kit, "train_from_logs", short_logs)
    monkeypatch.setattr("sys.stdin", io.StringIO())
    monkeypatch.chdir(tmp_path)
    Path("questions.csv").write_text("question,answer\n" + "".join(f"{n} + 1?,{n + 1}\n" for n in range(40)))


@pytest.mark.parametrize("page", WITH_EXAMPLES)
def test_the_examples_run(page, in_miniature, request):
    names = {"__name__": "example", "kit": kit, "task": letter_task(max_new_tokens=4)}
    for example in EXAMPLE.finditer(PAGES[page]):
        code = example["code"]
        if example["needs"]:
            check_names(code)
            continue
        if "run" not in names and re.search(r"(?<![.\w])run\b", code) and not re.search("^run =", code, re.M):
            names["run"] = kit.train(letter_task())
        if '"you/' in code:
            request.getfixturevalue("fake_hub")
            code = code.replace('"you/', f'"{USER}/')
        # Blank lines first, so that a traceback gives the page's own line.
        exec(compile("\n" * PAGES[page].count("\n", 0, example.start("code")) + code, ROOT / page, "exec"), names)


def check_names(code):
    """What can be told without running it: the kit has these names, and they take these arguments."""
    for node in ast.walk(ast.parse(code)):
        if isinstance(node, ast.ImportFrom) and node.module.split(".")[0] == "kit":
            exec(ast.unparse(node), {})
        if isinstance(node, ast.Call) and re.fullmatch(r"(kit|run)(\.\w+)+", name := ast.unparse(node.func)):
            root, *path = name.split(".")
            if root == "kit" or len(path) == 1:
                signature = inspect.signature(reduce(getattr, path, ROOTS[root]))
                signature.bind_partial(*node.args, **{own.arg: None for own in node.keywords if own.arg})


@pytest.mark.parametrize("code", ["kit.tarin(task)", "run.plot(besides=[])", "from kit.app.cli import mian"])
def test_a_marked_example_can_still_fail(code):
    with pytest.raises((AttributeError, TypeError, ImportError)):
        check_names(code)


def test_no_example_is_missed():
    for page, text in PAGES.items():
        found = [example["needs"] for example in EXAMPLE.finditer(text)]
        assert len(found) == len(re.findall(r"^\s*```py", text, re.M)), page
        assert len([*filter(None, found)]) == len(re.findall("^<!-- needs", text, re.M)), page


def test_the_commands_and_their_flags_exist(capsys):
    helps = {}
    for page, text in PAGES.items():
        for command, rest in re.findall(r"python -m kit ([a-z-]+)((?:[^`#|&\n]|\n +\[)*)", text):
            if command not in helps:
                with suppress(SystemExit):
                    main([command, "--help"])
                helps[command] = capsys.readouterr().out
            assert helps[command], f"{page}: {command}"
            for flag in re.findall(r"--[a-z][\w-]*", rest):
                assert re.search(rf"{flag}(?![\w-])", helps[command]), f"{page}: {command} {flag}"


def test_every_public_name_is_in_the_manual():
    members = [name for name in dir(kit.Run) if not name.startswith("_")]
    options = [*OPTIONS, *OVERRIDES, *inspect.signature(kit.Task).parameters, *filter(str.islower, kit.rewards.__all__)]
    for names, text in ({*kit.__all__, *members} - {"__version__"}, PAGES["docs/api.md"]), (options, MANUAL):
        assert [name for name in names if not re.search(rf"[`.]{name}\b", text)] == []


def test_the_links_lead_somewhere():
    def anchors(path):
        headings = re.findall(r"^#+ (.*)", path.read_text(encoding="utf-8"), re.M)
        return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}

    broken = []
    for page, text in PAGES.items():
        for file, anchor in re.findall(
            r"\]\((?!https?:)([\w./-]*)(?:#([\w-]+))?\)", re.sub(r"(?s)```.*?```", "", text)
        ):
            target = (ROOT / page).parent / file if file else ROOT / page
            if not target.exists() or (anchor and anchor not in anchors(target)):
                broken.append(f"{page}: {file}#{anchor}")
    assert not broken, "\n".join(broken)

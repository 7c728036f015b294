import base64
import io
import shutil

import numpy as np
import pytest
from PIL import Image

import kit
from kit.app.cli import main
from kit.report.advice import next_step
from kit.report.card import model_card
from kit.report.comparisons import within_groups
from kit.report.plots import plot_run
from kit.report.transcript import side_by_side, turns
from kit.store.folder import RunFolder
from tests.made_up import AWKWARD, Page, doors_task, made_up_run, metrics_row, played

INFO = {"task": {"name": "task"}, "model": "someone/model"}


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    return made_up_run(tmp_path_factory.mktemp("run"), steps=30)


def test_the_report_holds_the_result_the_episodes_and_the_settings(run, tmp_path, capsys):
    assert main(["report", str(run.path), "--out", str(tmp_path / "new/report.html")]) == 0
    assert capsys.readouterr().out == f"{tmp_path / 'new/report.html'}\n"
    page = Page((tmp_path / "new/report.html").read_text(encoding="utf-8"))
    for expected in ("16.7%", "66.7%", "GRPO added +50.0", "Fixed by training: 7", "beta0.25"):
        assert expected in page.text
    assert "Test row 1: broken by training" in page.text
    assert "Step 30: one succeeds" in page.text
    assert "kept private" not in page.text
    assert page.all("img")[0]["src"].startswith("data:image/png")


def test_the_report_shows_text_as_text_and_fetches_nothing(run):
    page = Page(run.report().read_text(encoding="utf-8"))
    assert f"red {AWKWARD}" in page.text
    assert not page.all("script")
    addresses = {own[name] for _, own in page.elements for name in ("src", "href") if name in own}
    addresses -= {page.all("img")[0]["src"]}
    pictures = [Image.open(io.BytesIO(base64.b64decode(a.removeprefix("data:image/jpeg;base64,")))) for a in addresses]
    assert sorted((picture.size, np.argmax(picture.getpixel((9, 9)))) for picture in pictures) == [
        ((640, 64), 0),
        ((640, 64), 2),
    ]


@pytest.mark.parametrize("steps", [0, 1])
def test_a_run_that_was_stopped_and_lost_its_pictures_is_still_shown(tmp_path, steps):
    run = made_up_run(tmp_path, steps, finished=False)
    shutil.rmtree(tmp_path / "images")
    text = Page(run.report().read_text(encoding="utf-8")).text
    assert ["Stopped, after 0 steps.", "Stopped, after 1 step."][steps] in text
    assert "a picture that cannot be read" in text
    assert "After training" not in text
    assert run.plot()._repr_png_().startswith(b"\x89PNG")


def test_a_plot_is_saved_under_the_home_folder_that_its_path_names(run, tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path / "home"))
    monkeypatch.chdir(tmp_path)
    run.plot("~/curve.png")
    assert list(tmp_path.rglob("*.png")) == [tmp_path / "home/curve.png"]


@pytest.mark.parametrize("with_grammar", [0.75, None])
def test_a_card_of_format_1_compares_with_and_without_the_grammar_only_where_both_were_scored(run, with_grammar):
    info = RunFolder(run.path).info()
    info["held_out"] = {key: info["held_out"][key] for key in ("n", "base", "warm", "trained", "gain_ci", "constant")}
    info["held_out"]["without_grammar"] = {"n": 20, "trained": 0.5, "with_grammar": with_grammar}
    card = model_card(info, "you/model", "adapter", None)
    assert "| trained | 66.7% |" in card
    assert ("50.0% without" in card) == (with_grammar is not None)


def test_a_report_that_cannot_be_written_is_refused(run, tmp_path):
    with pytest.raises(kit.KitError, match="Name another file"):
        run.report(tmp_path)


@pytest.mark.parametrize(
    ("values", "drawn"), [([5, 5], [1, 2]), ([-1e9, 1e-9], [1, 2]), ([None, 1], [2]), ([1, float("inf"), 2], [1, 3])]
)
def test_flat_and_huge_values_are_drawn_and_missing_ones_left_out(values, drawn):
    axes = plot_run([{"step": step, "reward": value} for step, value in enumerate(values, 1)], INFO).axes[0]
    assert list(axes.lines[1].get_xdata()) == drawn
    assert axes.get_ylim()[0] <= 0 <= axes.get_ylim()[1]


def test_smoothing_is_a_centred_mean():
    smooth, raw = plot_run([metrics_row(step, 60) for step in range(1, 61)], INFO).axes[0].lines
    assert smooth.get_ydata() == pytest.approx([raw.get_ydata()[max(0, n - 3) : n + 4].mean() for n in range(60)])


def test_what_a_turn_repeats_is_folded_and_nothing_is_lost():
    def turn(text):
        messages = [{"role": "system", "content": "Rules."}, {"role": "user", "content": text}]
        return {"observation": messages, "reply": "ok", "reward": 1.0}

    text = Page("".join(turns([turn("a\nb"), turn("a\nb\nc")]))).text
    assert text.count("Rules.") == 1
    assert "2 lines as before\na\nb\nc" in text


def test_runs_are_compared_under_the_settings_in_which_they_differ(run, tmp_path):
    other, twin = made_up_run(tmp_path / "other", seed=1), made_up_run(tmp_path / "$twin$", finished=False)
    figure = run.plot(tmp_path / "both.png", beside=[other])
    assert [text.get_text() for text in figure.axes[2].get_yticklabels()] == ["1: seed 0", "2: seed 1", "untrained"]
    assert [len(line.get_xdata()) for line in figure.axes[0].lines] == [30, 30, 6, 6]
    assert [bar.get_width() for bar in figure.axes[2].patches] == pytest.approx([8 / 12, 8 / 12, 2 / 12])
    assert (tmp_path / "both.png").exists()
    assert run.plot(beside=[twin]).axes[2].get_yticklabels()[1].get_text() == r"2: \$twin\$"
    with pytest.raises(kit.KitError, match=r"kit\.Run\.open"):
        run.plot(beside=["a/folder"])


def test_runs_are_compared_in_pairs_on_the_problems_that_they_share(run, tmp_path):
    rows = doors_task().test
    half = made_up_run(tmp_path / "half", won=[0], test=rows[:6])
    elsewhere = made_up_run(tmp_path / "elsewhere", test=[row | {"n": row["n"] + 100} for row in rows])
    found = run.compare(half)
    assert [found[key] for key in ("measure", "problems", "trained", "other")] == ["success", 6, 5 / 6, 1 / 6]
    assert half.compare(run)["gain_ci"] == pytest.approx([-end for end in reversed(found["gain_ci"])])
    with pytest.raises(kit.KitError, match="no scored test problem in common"):
        run.compare(elsewhere)
    with pytest.raises(kit.KitError, match="no held-out result"):
        run.compare(made_up_run(tmp_path / "stopped", finished=False))
    bars = run.plot(beside=[elsewhere, half]).axes[2]
    assert [bar.get_width() for bar in bars.patches][:3] == [5 / 6, 0, 1 / 6]
    assert bars.texts[1].get_text() == " not comparable"


def test_a_guided_episode_is_marked_and_is_no_success_of_the_models():
    task = doors_task()
    guided, own = (played(task, task.train[0] | {"answer": "<red>"}, wins) | {"step": 1} for wins in (True, False))
    expert, pair = within_groups([own, own, guided | {"guided": True}])
    assert (expert.outcome, pair.outcome) == ("Guided", "Both fail")
    text = Page(str(side_by_side(expert.sides))).text
    assert ("guided, and counted in no success figure" in text, "succeeds" in text) == (True, False)
    assert Page(str(side_by_side(pair.sides))).text.endswith("The right answer\n<red>")


@pytest.mark.parametrize(
    ("held_out", "metrics", "advice"),
    [
        (
            {},
            lambda step: {"reward": step / 30},
            "Extend the run, as its reward was still rising: run.extend(steps=30)",
        ),
        ({}, lambda step: {}, "Stop and push"),
        ({"trained": 0.97}, lambda step: {"reward": step / 30}, "Stop: few test problems"),
        ({}, lambda step: {"frac_reward_zero_std": 0.9}, "Add demonstrations"),
        ({}, lambda step: {"frac_reward_zero_std": 0.9, "success": 0.95}, "add more and harder rows"),
        ({"base": 0.0, "trained": 1.0, "gain_ci": [-0.1, 1.0]}, lambda step: {}, "Score it on more problems"),
        ({"trained": 1.0, "constant": 1.0}, lambda step: {}, "one fixed reply does as well"),
        ({"trained": 1.0, "without_grammar": {"trained": 0.05}}, lambda step: {}, "Use the model with its grammar"),
        (
            {"warm": 0.1, "gain_ci": [-0.1, 0.1], "total_gain_ci": [-0.9, -0.5]},
            lambda step: {},
            "SFT made the model worse",
        ),
        (
            {"warm": 0.85, "trained": 0.65, "total_gain_ci": [0.3, 0.8], "reward": {"gain_ci": [-0.4, 0.1]}},
            lambda step: {},
            "GRPO may have made the model worse",
        ),
        (
            {"warm": 0.09, "trained": 0.0, "total_gain_ci": [0, 0], "reward": {"gain_ci": [-0.2, 0.1]}},
            lambda step: {},
            "may have made",
        ),
        ({"constant": 0.7}, lambda step: {}, "a fixed policy does as well"),
        ({"trained": 0.1, "reward": {"gain_ci": [0.2, 0.4]}}, lambda step: {}, "Mend the reward"),
        ({"cut_off": {"trained": 0.5}}, lambda step: {}, "Raise max_new_tokens"),
        ({"gain_ci": [-0.1, 0.6], "unscored": {"trained": 3}}, lambda step: {}, "Mend what left episodes unscored"),
    ],
)
def test_the_result_ends_with_what_to_do_next(run, held_out, metrics, advice):
    info = RunFolder(run.path).info()
    info["held_out"] |= {"gain_ci": [0.1, 0.8]} | held_out
    logged = [{"reward": step % 2, "frac_reward_zero_std": 0.3} | metrics(step) for step in range(30)]
    assert advice in next_step(info, logged)
    assert repr(run).endswith(f"Next: {run.summary()['next']}")

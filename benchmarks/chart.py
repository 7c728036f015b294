"""The README's picture, from what `benchmarks.learning` printed.

python -m benchmarks.chart assets/results.png "Ad review, hard=ads.json" "Banking77=banking.json"
"""

import argparse
import json
from pathlib import Path

from matplotlib.figure import Figure

from kit.app.commands import pairs
from kit.report.plots import BLUE, GREY, ORANGE

STAGES = {
    "base": ("Untrained", GREY),
    "constant": ("Best fixed policy", GREY),
    "warm": ("After SFT", ORANGE),
    "trained": ("After GRPO", BLUE),
}


def chart(results: dict[str, dict]) -> Figure:
    figure = Figure((3.6 * len(results), 2.4), layout="constrained")
    panels = figure.subplots(1, len(results), sharey=True, squeeze=False)[0]
    labels, colours = zip(*STAGES.values(), strict=True)
    for axes, (name, result) in zip(panels, results.items(), strict=True):
        held_out = result["held_out"]
        rates = [held_out[stage] for stage in STAGES]
        bars = axes.barh(labels, [rate or 0 for rate in rates], color=colours)
        axes.bar_label(bars, ["not run" if rate is None else f"{rate:.1%}" for rate in rates], padding=3)
        axes.set(title=f"{name}\nsuccess on {held_out['n']:,} held out", xlim=(0, 1.25), xticks=[])
        axes.spines[["top", "right", "bottom"]].set_visible(False)
    panels[0].invert_yaxis()
    return figure


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("picture", help="the file to write")
    parser.add_argument("results", nargs="+", metavar="TITLE=FILE")
    args = parser.parse_args()
    results = {title: json.loads(Path(file).read_bytes()) for title, file in pairs(args.results).items()}
    chart(results).savefig(args.picture, dpi=110)

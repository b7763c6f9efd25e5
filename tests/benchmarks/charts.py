"""Draws the chart of docs/performance.md from the output of `gpu_kernels`.

python -m tests.benchmarks.charts kernels.json docs/kernels.svg
"""

import json
import sys
from pathlib import Path

from matplotlib import rc_context
from matplotlib.figure import Figure

MARKS = {
    "eager": ("torch eager", "x", "#888888"),
    "compile": ("torch.compile", "s", "#e69f00"),
    "liger": ("Liger", "^", "#009e73"),
    "normd": ("normd", "o", "#0072b2"),
}


def main(source, target):
    report = json.loads(Path(source).read_text())
    cases = [case for case in report["cases"] if case["fixed"] and case["target"]]
    figure = Figure((9, 6.5), layout="constrained")
    axes = figure.subplots()
    for name, (label, marker, colour) in MARKS.items():
        rows = [row for row, case in enumerate(cases) if name in case["device_us"]]
        shares = [100 * cases[row]["floor_us"] / cases[row]["device_us"][name] for row in rows]
        axes.scatter(shares, rows, marker=marker, color=colour, label=label, zorder=2)
    axes.set_yticks(range(len(cases)), [case["case"] for case in cases])
    axes.set(xlabel="speed, in percent of the memory limit", title=report["device"], xlim=0)
    axes.invert_yaxis()
    axes.grid(alpha=0.3)
    figure.legend(loc="outside lower center", ncols=len(MARKS))
    with rc_context({"svg.fonttype": "none"}):
        figure.savefig(target, metadata={"Date": None})


if __name__ == "__main__":
    main(*sys.argv[1:])

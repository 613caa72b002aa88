"""Draw the table of a page as a plot: `plot.py PAGE.md OUT.svg`."""

import sys
from pathlib import Path

import matplotlib.pyplot as plt

_MARKS = {
    "ONNX Runtime": ("o", "#0969da"),
    "OpenVINO": ("v", "#bf3989"),
    "TensorFlow": ("s", "#e16f24"),
    "TensorFlow with XLA": ("D", "#8250df"),
    "by hand": ("^", "#1a7f37"),
}


def main(page: str, out: str) -> None:
    points: dict[str, list[tuple[str, float]]] = {peer: [] for peer in _MARKS}
    works: dict[str, None] = {}
    for line in Path(page).read_text("utf-8").splitlines():
        if len(cells := [x.strip() for x in line.replace("`", "").split("|")[1:-1]]) == 6:
            work, _, peer, _, ratio, _ = cells
            peer = "by hand" if peer.endswith(("by hand", "gather")) else peer
            if peer in points and not work.startswith("geometric") and "memory" not in work:
                points[peer].append((work, float(ratio)))
                works[work] = None
    plt.rcParams.update({"svg.fonttype": "none", "svg.hashsalt": "flowexec", "font.size": 9})
    figure, axes = plt.subplots(figsize=(9, 0.27 * len(works) + 1.2), layout="constrained")
    for peer, (marker, colour) in _MARKS.items():
        places = [list(works).index(work) for work, _ in points[peer]]
        axes.scatter([x for _, x in points[peer]], places, marker=marker, color=colour, label=peer)
    axes.axvline(1, color="black", linewidth=1)
    axes.set(xscale="log", xlabel="the peer's time ÷ flowexec's: right of the line is a win")
    axes.set_xticks(ticks := [0.2, 0.5, 1, 2, 5, 10, 20], [f"{x}×" for x in ticks])
    axes.set_yticks(range(len(works)), list(works))
    axes.set_ylim(len(works), -1)
    axes.grid(alpha=0.3)
    figure.legend(loc="outside upper right", ncols=len(_MARKS), frameon=False)
    figure.savefig(out, metadata={"Date": None, "Creator": None, "Format": None, "Type": None})


if __name__ == "__main__":
    main(*sys.argv[1:])

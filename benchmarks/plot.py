"""The main table as a picture: time against batch size, in one panel for each job."""

from __future__ import annotations

import math
from pathlib import Path
from typing import Any

from matplotlib.axes import Axes
from matplotlib.figure import Figure

from .results import Cell, Outcome, Table

_COLUMNS = 4
_STYLES: dict[str, dict[str, Any]] = {
    "transformers": {"color": "#CC79A7", "marker": "^"},
    "torch": {"color": "#E69F00", "marker": "s"},
    "compiled torch": {"color": "#D55E00", "marker": "P"},
    "vLLM": {"color": "#56B4E9", "marker": "v"},
    "FlashInfer": {"color": "#009E73", "marker": "D"},
    "cupydecode": {"color": "#0072B2", "marker": "o", "linewidth": 2.5},
    "floor: one read of the logits": {"color": "#555555", "linestyle": "--"},
}


def save_plot(table: Table, title: str, path: Path) -> None:
    rows = len(table.rows) // _COLUMNS + 1  # This leaves a free panel for the legend.
    figure = Figure(figsize=(3.1 * _COLUMNS, 3.3 * rows), layout="constrained")
    panels = list(figure.subplots(rows, _COLUMNS, sharey=True, squeeze=False).flat)
    lines = {}
    for panel, (job, cells) in zip(panels, table.rows.items(), strict=False):
        _draw(panel, job, list(cells.values()))
        lines |= {line.get_label(): line for line in panel.lines}
    for panel in panels[len(table.rows) :]:
        panel.axis("off")
    names = [name for name in _STYLES if name in lines]
    panels[-1].legend([lines[name] for name in names], names, loc="center", frameon=False)
    figure.suptitle(title)
    figure.supylabel("microseconds per call (lower is better)", fontsize="medium")
    figure.savefig(path, dpi=120)


def _draw(panel: Axes, job: str, cells: list[Cell]) -> None:
    batches = [int(cell.column.removeprefix("B=")) for cell in cells]
    for name, style in _STYLES.items():
        outcomes = [_outcome(cell, name) for cell in cells]
        times = [(each and each.micros) or math.nan for each in outcomes]
        if not all(map(math.isnan, times)):
            panel.plot(batches, times, label=name, markersize=4.5, **style)
    panel.set(title=job, xlabel="batch size", xscale="log", yscale="log")
    panel.set_xticks(batches, map(str, batches))
    panel.yaxis.set_major_formatter("{x:,.0f}")
    panel.minorticks_off()
    panel.grid(axis="y", color="#DDDDDD")
    panel.spines[["top", "right"]].set_visible(False)


def _outcome(cell: Cell, name: str) -> Outcome | None:
    if name == "cupydecode":
        return cell.ours
    if name.startswith("floor"):
        return cell.yardstick
    best = cell.fastest(name)
    return best[2] if best else None

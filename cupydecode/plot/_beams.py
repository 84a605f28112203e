"""The tree of a beam search."""

from collections import defaultdict
from collections.abc import Iterable
from typing import Any, NamedTuple

import numpy as np
from matplotlib.axes import Axes
from matplotlib.patches import Patch

from .._arguments.checks import integers, per_row
from .._beam_search import BeamSearch
from ._style import FONT_SIZE, GREY, INK, SOFT, STRONG, TOKEN_FONT, ToText, axes, labeller

Path = tuple[int, ...]  # A node is identified by the tokens that lead to it.

_GAP = 4  # characters between two columns
_CHARACTER_INCHES = 0.62 * FONT_SIZE / 72
_MAX_NODES = 5000


class _NodeStyle(NamedTuple):
    name: str
    line: str
    fill: str
    text: str


_STYLES = [
    _NodeStyle("best", STRONG, STRONG, "white"),
    _NodeStyle("other results", STRONG, SOFT, INK),
    _NodeStyle("dropped", GREY, "white", "#6b737d"),
]


def beams(
    search: BeamSearch,
    steps: Iterable[tuple[Any, Any]],
    *,
    slot: int = 0,
    to_text: ToText | None = None,
    ax: Axes | None = None,
) -> Axes:
    """Draw one request's search as a tree: its results with their scores, and the dropped beams.

    Parameters
    ----------
    search : BeamSearch
        It need not have finished. The results shown are those of ``search.result(slot)``.
    steps : pairs of integer [B * K]
        The ``(tokens, parents)`` of every step since the request started. If the steps write to
        the same `out`, pass copies.
    slot : int
        The request to draw.
    to_text : callable, optional
        Gives an id's text, as ``tokenizer.decode`` does. By default ids are shown.
    ax : matplotlib.axes.Axes, optional
        Where to draw. The default is a new figure that fits the tree.

    Returns
    -------
    matplotlib.axes.Axes

    Examples
    --------
    >>> import numpy as np
    >>> from cupydecode import BeamParams
    >>> table = np.log([[0.1, 0.5, 0.4], [0.4, 0.3, 0.3], [0.9, 0.05, 0.05]])  # by the last id
    >>> search = BeamSearch(1, beam_width=2, vocab_size=3, max_length=8, like=table)
    >>> search.start(0, [0], BeamParams(end_ids=0))
    >>> steps = [search.step(table[[0]])]
    >>> while not search.done():
    ...     steps.append(search.step(table[steps[-1][0]]))
    >>> ax = beams(search, steps, to_text=".ab".__getitem__)
    >>> [text.get_text() for text in ax.texts[:3]]
    ['b', '.', '-0.51']
    """
    if not isinstance(search, BeamSearch):
        raise TypeError(f"search must be a BeamSearch, got {type(search).__name__}")
    label = labeller(to_text)
    scores = {tuple(found.tokens): f"{found.score:.2f}" for found in search.result(slot)}
    ranks = _ranks(list(scores), _explored(search, steps, slot, list(scores)))
    rows = _rows(ranks, scores)
    labels = {path: label(path[-1]) for path in rows}

    widths = np.zeros(max(map(len, rows), default=0) + 1)  # in characters, by column
    for path, text in labels.items():
        widths[len(path) - 1] = max(widths[len(path) - 1], len(text))
    widths[-1] = max(map(len, scores.values()), default=0)
    lefts = np.cumsum([_GAP, *(widths + _GAP)])
    height = max(rows.values(), default=0) + 1
    ax = axes(ax, max(lefts[-1] * _CHARACTER_INCHES + 0.2, 4), 0.9 + 0.3 * height)

    for path, row in rows.items():
        kind = 0 if ranks[path] == 0 and scores else 1 if ranks[path] < len(scores) else 2
        style, left = _STYLES[kind], lefts[len(path) - 1]
        start, fork = lefts[len(path) - 2] if path[1:] else 0, left - _GAP / 2
        above = rows.get(path[:-1], 0)
        line = [start, fork, fork, left], [above, above, row, row]
        ax.plot(*line, color=style.line, linewidth=1 if kind else 2, zorder=2 - kind / 10)
        box = {"boxstyle": "round,pad=0.3", "facecolor": style.fill, "edgecolor": style.line}
        ax.text(left, row, labels[path], color=style.text, va="center", bbox=box, **TOKEN_FONT)
        if path in scores:
            after = left + len(labels[path]) + 1.5
            ax.text(after, row, scores[path], color=INK, va="center", size=FONT_SIZE)

    ax.set(xlim=(0, lefts[-1]), ylim=(height - 0.4, -0.6), yticks=[])
    ax.set_xticks(lefts[:-2], [str(step) for step in range(1, len(widths))])
    ax.set_xlabel("step", size=FONT_SIZE)
    ax.tick_params(labelsize=FONT_SIZE, length=0)
    ax.spines[:].set_visible(False)
    keys = [
        Patch(facecolor=style.fill, edgecolor=style.line, label=style.name) for style in _STYLES
    ]
    place: dict[str, Any] = {"loc": "lower left", "bbox_to_anchor": (0, 1), "ncols": len(keys)}
    ax.legend(handles=keys, frameon=False, fontsize=FONT_SIZE, **place)
    return ax


def _explored(
    search: BeamSearch, steps: Iterable[tuple[Any, Any]], slot: int, results: list[Path]
) -> list[Path]:
    """Every beam that was live after some step, in the order of steps and ranks."""
    width = search.beam_width
    own = range(slot * width, (slot + 1) * width)
    paths: dict[int, Path] = dict.fromkeys(own, ())
    explored, every_path = [], {paths[own[0]]}
    for number, step in enumerate(steps):
        tokens, parents = _step(step, f"steps[{number}]", search.batch_size * width)
        if not all(parents[row] in own for row in own):
            raise ValueError(f"steps[{number}] has a parent outside slot {slot}")
        paths = {row: (*paths[parents[row]], tokens[row]) for row in own}
        every_path.update(paths.values())
        # A row with `pad_id` and itself as parent is taken to be unused. If it was a live beam
        # after all, it is still drawn as the ancestor of any beam that extends it.
        explored += [paths[r] for r in own if (tokens[r], parents[r]) != (search.pad_id, r)]
        if len(explored) > _MAX_NODES:
            raise ValueError(f"the search has more than {_MAX_NODES} nodes, too many to draw")
    if not every_path.issuperset(path[:-1] for path in results):
        raise ValueError(
            f"steps do not lead to the results of slot {slot}; pass every step since its start, "
            "each in arrays of its own"
        )
    return explored


def _step(step: Any, name: str, rows: int) -> list[list[int]]:
    if not isinstance(step, (tuple, list)) or len(step) != 2:
        raise TypeError(f"{name} must be a pair (tokens, parents), got {type(step).__name__}")
    pair = [per_row(integers(array, name)).values().tolist() for array in step]
    if (sizes := [len(each) for each in pair]) != [rows, rows]:
        raise ValueError(f"{name} must hold two arrays of {rows} rows, got {sizes}")
    return pair


def _ranks(results: list[Path], explored: list[Path]) -> dict[Path, int]:
    """The rank of each node's best leaf. Results rank first, then dropped beams, longest first."""
    ranks: dict[Path, int] = {}
    for rank, path in enumerate(results + sorted(explored, key=len, reverse=True)):
        while path and path not in ranks:
            ranks[path], path = rank, path[:-1]
    return ranks


def _rows(ranks: dict[Path, int], scores: dict[Path, str]) -> dict[Path, int]:
    """Each node's row in the picture. A branch runs level to its best leaf, in the top free row."""
    branches = defaultdict(list)
    for path in sorted(ranks, key=len):
        branches[ranks[path]].append(path)

    def depth_first(branch: list[Path]) -> list[int]:
        leaf = branch[-1]
        return [ranks[leaf[: n + 1]] for n in range(len(leaf))]

    rows: dict[Path, int] = {}
    free: dict[int, int] = defaultdict(int)  # each column's first row that is not taken
    for branch in sorted(branches.values(), key=depth_first):
        columns = range(len(branch[0]), len(branch[-1]) + 1 + (branch[-1] in scores))
        row = max(free[column] for column in columns)
        free.update(dict.fromkeys(columns, row + 1))
        rows.update(dict.fromkeys(branch, row))
    return rows

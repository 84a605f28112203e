"""A text, with each token shaded by its log-probability."""

import unicodedata
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import numpy as np
from matplotlib.axes import Axes
from matplotlib.cm import ScalarMappable
from matplotlib.colors import LinearSegmentedColormap, Normalize
from matplotlib.patches import Rectangle
from numpy.typing import NDArray

from .._arguments.checks import integer, integers, real
from .._runtime import View, view
from ._style import FONT_SIZE, GREY, INK, STRONG, TOKEN_FONT, ToText, axes, labeller

_MAX_TOKENS = 5000
_CELL_WIDTH, _LINE_HEIGHT = 0.63 * FONT_SIZE / 72, 0.22  # inches
_GAP = 0.35  # the space after each token, in character widths
_SHADES = LinearSegmentedColormap.from_list("logprobs", [STRONG, "#f4f9fd"]).with_extremes(bad=GREY)


class Piece(NamedTuple):
    """A token, or as much of it as fits on a line."""

    token: int  # the token's position in the text
    text: str
    line: int
    start: float
    cells: int


def logprobs(
    tokens: Any,
    logprobs: Any,
    *,
    lowest: float = -10.0,
    columns: int = 80,
    to_text: ToText | None = None,
    ax: Axes | None = None,
) -> Axes:
    """Draw a text with each token shaded by its log-probability: the less likely, the darker.

    Parameters
    ----------
    tokens : integer [T] or [1, T]
        Of any library and device. Negative ids are left out.
    logprobs : float [T] or [1, T]
        From `score` or a `Completion`, for example. A token whose value is NaN is grey. If there
        are only T - 1 values, they start at the second token, and the first is grey.
    lowest : float
        The log-probability that gets the darkest shade.
    columns : int
        The width of a line, in characters.
    to_text : callable, optional
        Gives an id's text, as ``tokenizer.decode`` does. By default ids are shown.
    ax : matplotlib.axes.Axes, optional
        Where to draw. The default is a new figure.

    Returns
    -------
    matplotlib.axes.Axes

    Examples
    --------
    >>> ax = logprobs([2, 0, 1], [-0.1, -7.0], to_text=[" cat", ".", "The"].__getitem__)
    >>> [text.get_text() for text in ax.texts]
    ['The', '␣cat', '.']
    """
    texts = labeller(to_text)
    norm = Normalize(real(lowest, "lowest", -1e30, -1e-30), 0, clip=True)
    columns = integer(columns, "columns", 2, 500)
    ids, values = _row(integers(tokens, "tokens")), _row(view(logprobs, "logprobs"))
    if len(ids) - len(values) not in (0, 1):
        raise ValueError(
            f"{len(ids)} tokens need as many logprobs, or one fewer; got {len(values)}"
        )
    values = np.append([np.nan] * (len(ids) - len(values)), values.astype(float))[ids >= 0]
    shown = ids[ids >= 0].tolist()
    if not 1 <= len(shown) <= _MAX_TOKENS:
        raise ValueError(f"tokens must have from 1 to {_MAX_TOKENS} ids to show, got {len(shown)}")
    ends_line = [to_text is not None and str(to_text(token)).endswith("\n") for token in shown]
    pieces = list(_lay_out(zip(map(texts, shown), ends_line, strict=True), columns))

    lines = pieces[-1].line + 1
    ax = axes(ax, _CELL_WIDTH * (columns + 2) + 0.1, _LINE_HEIGHT * (lines + 3) + 0.1)
    shades = norm(values.clip(lowest, 0)).data
    for token, text, line, start, cells in pieces:
        ax.add_artist(Rectangle((start, line + 0.08), cells, 0.84, color=_SHADES(shades[token])))
        ink = "white" if shades[token] < 0.3 else INK
        middle = start + cells / 2, line + 0.68
        ax.text(*middle, text, color=ink, ha="center", in_layout=False, **TOKEN_FONT)
    ax.set(xlim=(-2, columns), ylim=(lines + 3, 0))  # This leaves room for the colour bar.
    ax.set_axis_off()
    scale = ax.inset_axes((0, lines + 0.4, min(columns - 1, 40), 0.4), transform=ax.transData)
    scale.set_in_layout(False)
    bar = ax.figure.colorbar(ScalarMappable(norm, _SHADES), scale, orientation="horizontal")
    bar.set_label("log-probability", size=FONT_SIZE)
    scale.tick_params(labelsize=FONT_SIZE - 1)
    return ax


def _row(array: View) -> NDArray[Any]:
    if array.kind not in "iuf":
        raise TypeError(f"{array.name} must hold numbers, got {array.dtype}")
    if not array.shape or array.shape[:-1] not in ((), (1,)):
        raise ValueError(
            f"{array.name} must be one row, of shape [T] or [1, T]; got {list(array.shape)}"
        )
    return array.values().ravel()


def _lay_out(labels: Iterable[tuple[str, bool]], columns: int) -> Iterator[Piece]:
    """`labels` has each token's text, and whether a line ends after it."""
    line, start = 0, 0.0
    for token, (label, ends_line) in enumerate(labels):
        step = columns if _cells(label) <= len(label) else columns // 2
        for first in range(0, len(label), step):
            text = label[first : first + step]
            if start + (cells := _cells(text)) > columns:
                line, start = line + 1, 0.0
            yield Piece(token, text, line, start, cells)
            start += cells + _GAP
        if ends_line:
            line, start = line + 1, 0.0


def _cells(text: str) -> int:
    """The width of `text` in a monospace font, where East Asian characters count double."""
    return len(text) + sum(unicodedata.east_asian_width(each) in "WF" for each in text)

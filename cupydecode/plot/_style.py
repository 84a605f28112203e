"""What the pictures share: colours, and how a token is written."""

from collections.abc import Callable
from typing import Any

from matplotlib import pyplot
from matplotlib.axes import Axes

STRONG, SOFT, GREY, INK = "#1b6ca8", "#d3e6f5", "#b8bec6", "#20262e"
FONT_SIZE = 9
# `parse_math` and `usetex` are off so that matplotlib does not typeset a token such as "$x$".
TOKEN_FONT: dict[str, Any] = {
    "family": "monospace",
    "size": FONT_SIZE,
    "parse_math": False,
    "usetex": False,
}

ToText = Callable[[int], str]


def labeller(to_text: ToText | None) -> ToText:
    """A function that writes a token on one line, with its spaces and control codes visible."""
    if to_text is not None and not callable(to_text):
        raise TypeError(f"to_text must be a function from an id to text, got {to_text!r:.60}")

    def label(token: int) -> str:
        text = str(token if to_text is None else to_text(token)).replace(" ", "\N{OPEN BOX}")
        return "".join(c if c.isprintable() else ascii(c)[1:-1] for c in text) or '""'

    return label


def axes(ax: Axes | None, width: float, height: float) -> Axes:
    """`ax` if it is given, or else the axes of a new figure whose size is in inches."""
    if ax is None:
        return pyplot.subplots(figsize=(width, height), layout="constrained")[1]
    if not isinstance(ax, Axes):
        raise TypeError(f"ax must be matplotlib Axes, got {type(ax).__name__}")
    return ax

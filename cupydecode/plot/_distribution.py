"""A row's best tokens, before and after the filters."""

from typing import Any

import numpy as np
from matplotlib.axes import Axes
from numpy.typing import NDArray

from .. import probabilities
from .._arguments.checks import integer
from .._runtime import view
from ._style import FONT_SIZE, GREY, INK, STRONG, TOKEN_FONT, ToText, axes, labeller


def distribution(
    logits: Any,
    *,
    edited: Any = None,
    vocab_size: int | None = None,
    max_tokens: int = 12,
    to_text: ToText | None = None,
    ax: Axes | None = None,
    **filters: Any,
) -> Axes:
    """Draw the probabilities of a row's best tokens, before and after the filters.

    Parameters
    ----------
    logits : float32, float16 or bfloat16 [V] or [1, V]
        Of any library and device.
    edited : float32, float16 or bfloat16 [V] or [1, V], optional
        The same row after penalties or a rule of your own, as `Decoder.edit` returns it. The
        filters then apply to this row.
    vocab_size : int, optional
        As in `sample`.
    max_tokens : int
        How many tokens to show: those that are likeliest either before or after. One more pair of
        bars sums up the others.
    to_text : callable, optional
        Gives an id's text, as ``tokenizer.decode`` does. By default ids are shown.
    ax : matplotlib.axes.Axes, optional
        By default, those of a new figure.
    **filters
        `temperature`, `top_k`, the other filters and `bitmask`, as in `sample`.

    Returns
    -------
    matplotlib.axes.Axes

    Examples
    --------
    >>> ax = distribution([2.0, 0.5, 1.0], top_k=2, to_text=["the", "an", "a"].__getitem__)
    >>> [label.get_text() for label in ax.get_yticklabels()]
    ['the', 'a', 'an']
    """
    label = labeller(to_text)
    max_tokens = integer(max_tokens, "max_tokens", 1, 1000)
    before = _probabilities(logits, "logits", vocab_size, {})
    row, name = (logits, "logits") if edited is None else (edited, "edited")
    after = _probabilities(row, name, vocab_size, filters)
    if before.size != after.size:
        raise ValueError(
            f"logits has {before.size} tokens but edited has {after.size}; pass vocab_size to "
            "ignore the extra columns"
        )

    order = np.argsort(-np.maximum(before, after), kind="stable")
    shown, others = order[:max_tokens], order[max_tokens:]
    shown = shown[np.argsort(-before[shown], kind="stable")]
    labels = [label(token) for token in shown.tolist()]
    if others.size:
        labels.append(f"({others.size:,} more)")

    ax = axes(ax, 6.4, 1.1 + 0.3 * len(labels))
    rows = np.arange(len(labels))
    series = [
        (before, -0.2, GREY, "before"),
        (after, 0.2, STRONG, f"after: {np.count_nonzero(after):,} of {after.size:,} tokens kept"),
    ]
    for shares, offset, colour, name in series:
        widths = np.append(shares[shown], shares[others].sum())[: len(labels)]
        bars = ax.barh(rows + offset, widths, height=0.4, color=colour, label=name)
        texts = [_percent(width) for width in widths]
        ax.bar_label(bars, texts, padding=3, size=FONT_SIZE - 2, color=INK)
    ax.set_yticks(rows, labels, **TOKEN_FONT)
    ax.set_ylim(len(labels) - 0.4, -0.6)
    ax.margins(x=0.1)
    ax.xaxis.set_major_formatter(lambda share, _: f"{100 * share:g}%")
    ax.set_xlabel("probability", size=FONT_SIZE)
    ax.tick_params(labelsize=FONT_SIZE, left=False)
    ax.spines[["top", "right"]].set_visible(False)
    ax.legend(loc="lower left", bbox_to_anchor=(0, 1), ncols=2, frameon=False, fontsize=FONT_SIZE)
    return ax


def _probabilities(
    row: Any, name: str, vocab_size: int | None, filters: dict[str, Any]
) -> NDArray[Any]:
    if (shape := view(row, name).shape)[:-1] not in ((), (1,)) or not shape:
        raise ValueError(f"{name} must be one row, of shape [V] or [1, V]; got {list(shape)}")
    shares = view(probabilities(row, vocab_size=vocab_size, **filters), name).values().ravel()
    if not shares.any():
        raise ValueError(f"{name} has no distribution: it holds NaN, or every token is masked")
    return shares[:vocab_size]


def _percent(share: float) -> str:
    if not share:
        return ""
    return f"{share:.1%}" if share >= 0.001 else "<0.1%"

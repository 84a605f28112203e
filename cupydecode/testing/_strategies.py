"""The strategies. Each imports hypothesis when it is called, so the checks work without it."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from .._constants import MAX_VOCAB
from .._params.readers import integer
from ..reference.logits import Row
from ._inputs import require_filter_names
from ._rows import SHAPES, SIZES, portable_row

if TYPE_CHECKING:
    from hypothesis.strategies import SearchStrategy

# Hypothesis shrinks towards the first value, which turns the filter off. That value is repeated,
# so that the other filters are often tested alone.
_VALUES: dict[str, list[float]] = {
    "temperature": [1.0, 1.0, 0.7, 1.5, 30.0, 0.01, 0.0],
    "top_k": [0, 0, 0, 1, 2, 50, 128, 129, 1000, 20000],
    "top_p": [1.0, 1.0, 0.9, 0.99, 0.5, 0.03, 1e-4],
    "min_p": [0.0, 0.0, 0.0, 0.05, 1e-4, 1.0],
}


def logits(*, vocab_size: int | None = None) -> SearchStrategy[Row]:
    """A hypothesis strategy of rows of logits that are hard for a sampler.

    A row may be flat, peaked, sorted, full of ties or far from 0. It may hold -inf, +inf or a mask
    of about -60,000. It never holds NaN, and some token can always be drawn.

    Parameters
    ----------
    vocab_size : int, optional
        The length of every row. By default, lengths run from 1 to 140,000.

    Returns
    -------
    strategy of NumPy float32 [V]
        float16 and bfloat16 hold every value exactly, so a cast leaves the right answer as it is.

    Examples
    --------
    >>> from hypothesis import find
    >>> row = find(logits(vocab_size=4), lambda row: len(set(row)) == 1)
    >>> row.dtype, row.shape
    (dtype('float32'), (4,))
    """
    _require_hypothesis("logits")
    from hypothesis import strategies as st

    sizes = SIZES if vocab_size is None else [integer(vocab_size, "vocab_size", 1, MAX_VOCAB)]
    seeds = st.integers(0, 2**32 - 1)
    return st.builds(portable_row, st.sampled_from(sizes), st.sampled_from(SHAPES), seeds)


def filters(*names: str) -> SearchStrategy[dict[str, Any]]:
    """A hypothesis strategy of keyword arguments for a sampler and for the two checks.

    The values mean what they do in `cupydecode.sample`. They include those that turn a filter off,
    such as ``top_k=0``, those that make it greedy, such as ``temperature=0.0``, and a `top_k` that
    is larger than the row.

    Parameters
    ----------
    *names : {"temperature", "top_k", "top_p", "min_p"}
        The filters that the sampler has. By default, all four.

    Returns
    -------
    strategy of dict
        Each has a value for every name.

    Examples
    --------
    >>> from hypothesis import find
    >>> find(filters("top_k", "top_p"), lambda options: options["top_k"] > 1)["top_k"]
    2
    """
    _require_hypothesis("filters")
    from hypothesis import strategies as st

    require_filter_names(names)
    return st.fixed_dictionaries(
        {name: st.sampled_from(_VALUES[name]) for name in names or _VALUES}
    )


def _require_hypothesis(name: str) -> None:
    try:
        import hypothesis  # noqa: F401
    except ModuleNotFoundError as error:
        raise ImportError(
            f"cupydecode.testing.{name} needs hypothesis: run `pip install hypothesis`."
        ) from error

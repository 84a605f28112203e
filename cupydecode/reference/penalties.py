"""What a request's history does to its next token: bias, penalties and bans."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from .logits import Row, allowed

if TYPE_CHECKING:
    from .._params import Params


def penalized(
    scores: Row,
    params: Params,
    history: list[int],
    output: Sequence[int] = (),
    frequency_penalty: float = 0.0,
    presence_penalty: float = 0.0,
) -> Row:
    """A copy of `scores` after the bias and the penalties. `history` is prompt and `output`.

    Every operand is a float32, and every operation rounds once.
    """
    scores = scores.copy()
    repetition, frequency, presence = np.array(
        [params.repetition_penalty, frequency_penalty, presence_penalty], np.float32
    )
    seen = np.unique(np.array(history, np.intp))
    generated, counts = np.unique(np.array(output, np.intp), return_counts=True)
    with np.errstate(over="ignore", invalid="ignore"):
        scores[list(params.logit_bias)] += np.array(list(params.logit_bias.values()), np.float32)
        before = scores[seen]
        scores[seen] = np.where(before > 0, before / repetition, before * repetition)
        scores[generated] -= frequency * counts.astype(np.float32) + presence
    return scores


def permitted(
    vocab_size: int, params: Params, history: list[int], mask: NDArray[Any] | None
) -> NDArray[np.bool_]:
    """The tokens that pass the bitmask and complete neither a bad word nor a repeated n-gram."""
    passes = np.ones(vocab_size, bool) if mask is None else allowed(mask, vocab_size)
    phrases = list(params.bad_words)
    if size := params.no_repeat_ngram_size:
        phrases += [history[first : first + size] for first in range(len(history) - size + 1)]
    passes[[phrase[-1] for phrase in phrases if ends_with(history, phrase[:-1])]] = False
    return passes


def ends_with(ids: list[int], suffix: Sequence[int]) -> bool:
    return len(suffix) <= len(ids) and ids[len(ids) - len(suffix) :] == list(suffix)

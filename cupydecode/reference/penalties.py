"""What a request's history does to its next token: bias, penalties and bans."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from .._constants import MAX_DRY_MATCH
from .._params import Params, SamplingParams
from .logits import Row, allowed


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
    seen = np.unique(_in_vocabulary(history, len(scores)))
    generated, counts = np.unique(np.array(output, np.intp), return_counts=True)
    with np.errstate(over="ignore", invalid="ignore"):
        scores[list(params.logit_bias)] += np.array(list(params.logit_bias.values()), np.float32)
        before = scores[seen]
        scores[seen] = np.where(before > 0, before / repetition, before * repetition)
        scores[generated] -= frequency * counts.astype(np.float32) + presence
    return scores


def dry_losses(params: SamplingParams) -> Row:
    """What DRY takes from a token that would extend a repeat, for each length of that repeat."""
    excess = np.arange(MAX_DRY_MATCH + 1) - params.dry_allowed_length
    with np.errstate(over="ignore"):
        losses = params.dry_multiplier * params.dry_base ** excess.clip(0)
    return np.where(excess < 0, 0, losses.clip(max=1e30)).astype(np.float32)


def after_dry(scores: Row, params: SamplingParams, history: list[int]) -> Row:
    """A copy of `scores` after DRY. A repeat is a tail of `history` that also occurs earlier."""
    breakers = set(params.dry_breakers)
    tail = history[-MAX_DRY_MATCH:][::-1]
    longest = next((n for n, token in enumerate(tail) if token in breakers), len(tail))
    repeats = np.zeros(len(scores), np.intp)
    for token, match in zip(history, suffix_match_lengths(history), strict=True):
        if match and 0 <= token < len(scores) and token not in breakers:
            repeats[token] = max(repeats[token], min(match, longest))
    with np.errstate(over="ignore"):
        return scores - dry_losses(params)[repeats]


def permitted(
    vocab_size: int, params: Params, history: list[int], mask: NDArray[Any] | None
) -> NDArray[np.bool_]:
    """The tokens that are allowed, and complete neither a bad word nor a repeated n-gram."""
    passes = np.ones(vocab_size, bool) if mask is None else allowed(mask, vocab_size)
    if params.allowed_ids is not None:
        passes &= np.isin(np.arange(vocab_size), params.allowed_ids)
    passes[[word[-1] for word in params.bad_words if ends_with(history, word[:-1])]] = False
    if size := params.no_repeat_ngram_size:
        repeats = zip(history, suffix_match_lengths(history), strict=True)
        passes[
            _in_vocabulary([token for token, match in repeats if match >= size - 1], vocab_size)
        ] = False
    return passes


def suffix_match_lengths(ids: list[int]) -> list[int]:
    """For each index, the length of the longest suffix of `ids` that also ends just before it.

    This is the Z algorithm on the reversed ids, so its time is linear.
    """
    back = ids[::-1]
    matched = [0] * (len(ids) + 1)
    start = end = 0  # The bounds of the match that reaches furthest.
    for i in range(1, len(ids)):
        n = min(matched[i - start], end - i) if i < end else 0
        while i + n < len(ids) and back[n] == back[i + n]:
            n += 1
        matched[i] = n
        if i + n > end:
            start, end = i, i + n
    return matched[:0:-1]


def _in_vocabulary(ids: list[int], vocab_size: int) -> NDArray[np.intp]:
    """Drops the ids outside the vocabulary, such as an image's placeholders in a prompt."""
    array = np.array(ids, np.intp)
    return array[(array >= 0) & (array < vocab_size)]


def ends_with(ids: list[int], suffix: Sequence[int]) -> bool:
    return len(suffix) <= len(ids) and ids[len(ids) - len(suffix) :] == list(suffix)

"""The definition of `Decoder`, a request at a time."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from .._constants import Finish, Status
from .._params import SamplingParams
from .filters import Filters
from .logits import Row, best_first, log_softmax
from .noise import Noise
from .penalties import after_dry, ends_with, penalized, permitted, suffix_match_lengths
from .sampling import RowSample, sample_row
from .thinking import Thinking

Mask = NDArray[Any] | None


class GrammarMask(NamedTuple):
    """What a grammar allows after some output. One that has failed allows nothing."""

    tokens: NDArray[np.bool_]
    may_end: bool


@dataclass(frozen=True)
class Request:
    """These fields decide all that a request does, so it can be resumed from its `output`."""

    prompt: list[int]
    output: list[int]
    params: SamplingParams
    seed: int
    max_new: int
    token_bytes: Sequence[bytes]
    thinking: Thinking | None  # This is the state after `output`.
    grammar: Callable[[list[int]], GrammarMask] | None

    def draw(self, logits: Row, mask: Mask, top_logprobs: int, given: int = -1) -> RowSample:
        """If the grammar is complete and there is no end id, the status is OK and the token -1."""
        params, allowed = self.params, self.grammar(self.output) if self.grammar else None
        if allowed and self._is_stuck(allowed):
            return RowSample(Status.OK if allowed.may_end else Status.GRAMMAR_FAILED)
        if given >= len(logits):
            return RowSample(Status.BAD_PARAMETER)
        if (token := given if given >= 0 else self.forced()) is not None:
            return _forced_sample(logits, token, params.logprobs, top_logprobs)
        scores = self._edited(logits, mask, allowed)
        filters, noise = Filters.of(params), Noise(self.seed, step=len(self.output))
        return sample_row(logits, scores, filters, noise, params.logprobs, top_logprobs)

    def edit(self, logits: Row, mask: Mask) -> Row:
        """What `draw` would filter. A forced token's logit is 0."""
        allowed = self.grammar(self.output) if self.grammar else None
        if allowed and self._is_stuck(allowed):
            return logits if allowed.may_end else np.full_like(logits, -np.inf)
        if (token := self.forced()) is not None:
            return np.where(np.arange(len(logits)) == token, 0, -np.inf).astype(np.float32)
        return self._edited(logits, mask, allowed)

    def _is_stuck(self, grammar: GrammarMask) -> bool:
        return not grammar.tokens.any() and not (grammar.may_end and self.params.end_ids)

    def _edited(self, logits: Row, mask: Mask, grammar: GrammarMask | None) -> Row:
        params, output, history = self.params, self.output, self.prompt + self.output
        seen, counted = (ids[max(len(ids) - params._window, 0) :] for ids in (history, output))
        scores = penalized(
            logits, params, seen, counted, params.frequency_penalty, params.presence_penalty
        )
        if params.dry_multiplier:
            scores = after_dry(scores, params, history)
        passes = grammar.tokens.copy() if grammar else np.ones(len(scores), bool)
        may_end = len(output) >= params.min_new_tokens or not passes.any()
        passes[list(params.end_ids)] = may_end and (not grammar or grammar.may_end)
        scores[~(passes & permitted(len(scores), params, history, mask))] = -np.inf
        return scores

    def forced(self) -> int | None:
        """The next token, if it does not depend on the logits."""
        token = self.params.forced_tokens.get(len(self.output))
        return self.thinking.forced() if token is None and self.thinking else token

    def extended(self, token: int) -> Request:
        thinking = self.thinking and self.thinking.after(token)
        return dataclasses.replace(self, output=[*self.output, token], thinking=thinking)

    def finish(self) -> Finish:
        """Whether the newest token ends the request, and why."""
        params, output = self.params, self.output
        if output[-1] in params.end_ids:
            return Finish.END
        hidden = self.thinking.stops_from - len(self.prompt) if self.thinking else 0
        seen = output[max(hidden, 0) :]
        stopped = any(ends_with(seen, stop) for stop in params.stop_sequences)
        if (stopped or self._completes_string(seen)) and len(output) >= params.min_new_tokens:
            return Finish.STOP
        return Finish.LENGTH if len(output) == self.max_new else Finish.RUNNING

    def verify(
        self, rows: Sequence[tuple[Row, Mask]], drafts: Sequence[int], top_logprobs: int, given: int
    ) -> Iterator[tuple[RowSample, Request, Finish]]:
        """Steps through `rows` while each token is its draft. A plain step has one row.

        If `given` is not negative, it takes the place of that step's draw.
        """
        request = self
        for (logits, mask), draft in zip(rows, [*drafts, -1], strict=False):
            drawn = request.draw(logits, mask, top_logprobs, given)
            finish = Finish.ERROR if drawn.status else Finish.COMPLETE
            if drawn.token >= 0:
                request = request.extended(drawn.token)
                finish = request.finish()
            yield drawn, request, finish
            if finish != Finish.RUNNING or drawn.token != draft:
                return

    def draft(self, logits: Row, mask: Mask, drafts: list[int]) -> int:
        """What a step would draw after `drafts`, or -1."""
        request = self
        for token in drafts:
            request = request.extended(token)
            if not 0 <= token < len(logits) or request.finish() != Finish.RUNNING:
                return -1
        return request.draw(logits, mask, 0).token

    def lookup(self, count: int, min_match: int, max_match: int, vocab_size: int) -> list[int]:
        """Up to `count` ids that followed an earlier occurrence of the last ones.

        The longest match wins, then the one with most ids after it, up to `count`, then the latest.
        A placeholder ends the drafts.
        """
        history = self.prompt + self.output
        matches = [
            (min(match, max_match), min(len(history) - first, count), first)
            for first, match in enumerate(suffix_match_lengths(history))
            if match >= min_match
        ]
        ids = history[max(matches)[2] :][:count] if matches else []
        return ids[: next((i for i, token in enumerate(ids) if not 0 <= token < vocab_size), count)]

    def _completes_string(self, ids: list[int]) -> bool:
        if not (self.params.stop_strings and ids):
            return False
        pieces = [self.token_bytes[each] for each in ids if each not in self.params.end_ids]
        text = b"".join(pieces)
        stops = [string.encode() for string in self.params.stop_strings]
        return any(
            stop in text[-(len(pieces[-1]) + len(stop) - 1) :] for stop in stops if pieces[-1]
        )


def _forced_sample(logits: Row, token: int, logprobs: str | None, top_logprobs: int) -> RowSample:
    if logprobs != "raw":
        top = np.array([token][:top_logprobs], np.intp)
        return RowSample(Status.OK, token, 0.0, 1, top, np.zeros(len(top), np.float32))
    if not (logits > -np.inf).any():
        return RowSample(Status.OK, token)
    logs, top = log_softmax(logits), best_first(logits, top_logprobs)
    return RowSample(Status.OK, token, float(logs[token]), 0, top, logs[top])

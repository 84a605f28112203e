"""The definition of `Decoder`, a request at a time."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from .._constants import Finish, Status
from .._params import SamplingParams
from .filters import Filters
from .logits import Row, best_first, log_softmax
from .noise import Noise
from .penalties import ends_with, penalized, permitted, suffix_match_lengths
from .sampling import RowSample, sample_row

Mask = NDArray[Any] | None


@dataclass(frozen=True)
class Request:
    """These fields decide all that a request does, so it can be resumed from its `output`."""

    prompt: list[int]
    output: list[int]
    params: SamplingParams
    seed: int
    max_new: int
    token_bytes: Sequence[bytes]

    def draw(self, logits: Row, mask: Mask, top_logprobs: int) -> RowSample:
        params, output, history = self.params, self.output, self.prompt + self.output
        if (token := self.forced()) is not None:
            return _forced_sample(logits, token, params.logprobs, top_logprobs)
        scores = penalized(
            logits, params, history, output, params.frequency_penalty, params.presence_penalty
        )
        scores[~permitted(len(scores), params, history, mask)] = -np.inf
        if len(output) < params.min_new_tokens:
            scores[list(params.end_ids)] = -np.inf
        filters, noise = Filters.of(params), Noise(self.seed, step=len(output))
        return sample_row(logits, scores, filters, noise, params.logprobs, top_logprobs)

    def forced(self) -> int | None:
        """The next token, if it does not depend on the logits."""
        params, history = self.params, self.prompt + self.output
        if (token := params.forced_tokens.get(len(self.output))) is not None:
            return token
        if params.thinking_budget is None:
            return None
        closer = params.thinking_end
        opened = _after_last(history, params.thinking_start)
        if opened <= _after_last(history, closer) or len(history) - opened < params.thinking_budget:
            return None
        # The model may have begun to close the block itself.
        return closer[max(n for n in range(len(closer)) if ends_with(history, closer[:n]))]

    def extended(self, token: int) -> Request:
        return dataclasses.replace(self, output=[*self.output, token])

    def finish(self) -> Finish:
        """Whether the newest token ends the request, and why."""
        params, output = self.params, self.output
        if output[-1] in params.end_ids:
            return Finish.END
        stopped = any(ends_with(output, stop) for stop in params.stop_sequences)
        if (stopped or self._completes_string()) and len(output) >= params.min_new_tokens:
            return Finish.STOP
        return Finish.LENGTH if len(output) == self.max_new else Finish.RUNNING

    def verify(
        self, rows: Sequence[tuple[Row, Mask]], drafts: Sequence[int], top_logprobs: int
    ) -> Iterator[tuple[RowSample, Request, Finish]]:
        """Steps through `rows` while each token is its draft. A plain step has one row."""
        request = self
        for (logits, mask), draft in zip(rows, [*drafts, -1], strict=False):
            drawn = request.draw(logits, mask, top_logprobs)
            if not drawn.status:
                request = request.extended(drawn.token)
            finish = Finish.ERROR if drawn.status else request.finish()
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

    def _completes_string(self) -> bool:
        if not self.params.stop_strings:
            return False
        pieces = [self.token_bytes[each] for each in self.output if each not in self.params.end_ids]
        text = b"".join(pieces)
        stops = [string.encode() for string in self.params.stop_strings]
        return any(
            stop in text[-(len(pieces[-1]) + len(stop) - 1) :] for stop in stops if pieces[-1]
        )


def _after_last(ids: list[int], phrase: Sequence[int]) -> int:
    """The index after the last occurrence of `phrase`, or 0."""
    wanted = list(phrase)
    ends = range(len(ids), len(wanted) - 1, -1)
    return next((end for end in ends if ids[end - len(wanted) : end] == wanted), 0)


def _forced_sample(logits: Row, token: int, logprobs: str | None, top_logprobs: int) -> RowSample:
    if logprobs != "raw":
        top = np.array([token][:top_logprobs], np.intp)
        return RowSample(Status.OK, token, 0.0, 1, top, np.zeros(len(top), np.float32))
    if not (logits > -np.inf).any():
        return RowSample(Status.OK, token)
    logs, top = log_softmax(logits), best_first(logits, top_logprobs)
    return RowSample(Status.OK, token, float(logs[token]), 0, top, logs[top])

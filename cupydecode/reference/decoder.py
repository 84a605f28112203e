"""The definition of `Decoder`, a request at a time."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from .._constants import Finish
from .._filters import Filters
from .logits import Row, as_float32
from .noise import Noise
from .penalties import ends_with, penalized, permitted
from .sampling import RowSample, sample_row

if TYPE_CHECKING:
    from .._params import SamplingParams
    from .._runtime import View


@dataclass
class Request:
    prompt: list[int]
    params: SamplingParams
    seed: int
    max_new: int
    output: list[int] = field(default_factory=list)

    def draw(self, logits: Row, mask: NDArray[Any] | None, top_logprobs: int) -> RowSample:
        params, output, history = self.params, self.output, self.prompt + self.output
        scores = penalized(
            logits, params, history, output, params.frequency_penalty, params.presence_penalty
        )
        scores[~permitted(len(scores), params, history, mask)] = -np.inf
        if len(output) < params.min_new_tokens:
            scores[list(params.end_ids)] = -np.inf
        filters = Filters(params.temperature, params.top_k, params.top_p, params.min_p)
        noise = Noise(self.seed, step=len(output))
        return sample_row(logits, scores, filters, noise, params.logprobs, top_logprobs)

    def finish(self) -> Finish:
        """Whether the newest token ends the request, and why."""
        params, output = self.params, self.output
        if output[-1] in params.end_ids:
            return Finish.END
        stopped = any(ends_with(output, stop) for stop in params.stop_sequences)
        if stopped and len(output) >= params.min_new_tokens:
            return Finish.STOP
        return Finish.LENGTH if len(output) == self.max_new else Finish.RUNNING


class NumpyDecoder:
    """Runs the requests and writes what they generate to the decoder's `arrays`."""

    def __init__(
        self, arrays: dict[str, View], vocab_size: int, max_length: int, pad_id: int
    ) -> None:
        self._arrays = {name: array.numpy() for name, array in arrays.items()}
        self._vocab_size = vocab_size
        self._pad_id = pad_id
        self._running: dict[int, Request] = {}

    def start(
        self, slot: int, prompt: NDArray[np.int32], params: SamplingParams, seed: int, max_new: int
    ) -> None:
        self._running[slot] = Request(prompt.tolist(), params, seed, max_new)
        self._write(slot, tokens=self._pad_id, logprobs=0, top_tokens=-1, top_logprobs=-np.inf)
        self._write(slot, lengths=0, last_tokens=prompt[-1] if len(prompt) else self._pad_id)
        self._write(slot, running=True, finish=Finish.RUNNING, status=0)

    def step(self, logits: View, slots: View | None, bitmask: View | None, out: View) -> None:
        rows = as_float32(logits.values()[:, : self._vocab_size])
        masks = [None] * len(rows) if bitmask is None else bitmask.numpy()
        named = range(len(rows)) if slots is None else slots.numpy().tolist()
        out.numpy()[:] = [
            self._advance(slot, row, mask) if slot in self._running else self._pad_id
            for slot, row, mask in zip(named, rows, masks, strict=True)
        ]

    def cancel(self, slot: int) -> None:
        if slot in self._running:
            self._end(slot, Finish.CANCELLED)

    def _advance(self, slot: int, logits: Row, mask: NDArray[Any] | None) -> int:
        request = self._running[slot]
        drawn = request.draw(logits, mask, self._arrays["top_tokens"].shape[-1])
        if drawn.status:
            self._write(slot, status=drawn.status)
            self._end(slot, Finish.ERROR)
            return self._pad_id

        cell = slot, len(request.output)
        request.output.append(drawn.token)
        self._write(cell, tokens=drawn.token)
        self._write(slot, lengths=len(request.output), last_tokens=drawn.token)
        if request.params.logprobs:
            self._write(cell, logprobs=drawn.logprob)
            best = *cell, slice(len(drawn.top_tokens))
            self._write(best, top_tokens=drawn.top_tokens, top_logprobs=drawn.top_logprobs)
        if (finish := request.finish()) != Finish.RUNNING:
            self._end(slot, finish)
        return drawn.token

    def _end(self, slot: int, finish: Finish) -> None:
        del self._running[slot]
        self._write(slot, running=False, finish=finish)

    def _write(self, index: Any, **values: Any) -> None:
        for name, value in values.items():
            self._arrays[name][index] = value

"""`Decoder` on the CPU: runs `reference.decoder`, and keeps the arrays that users read."""

import functools
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from .._constants import Finish, Status
from .._grammar import Matcher, fill_masks, mask_words
from .._params import SamplingParams
from .._requests.interrupts import rerun_if_interrupted
from .._requests.requests import Requests
from .._runtime import View
from ..reference.decoder import GrammarMask, Mask, Request
from ..reference.logits import Row, allowed, as_float32
from ..reference.sampling import RowSample
from .config import Config
from .results import Report


class HostDecoder:
    def __init__(self, arrays: dict[str, View], config: Config) -> None:
        self._arrays = {name: array.numpy() for name, array in arrays.items()}
        self._config = config
        self._requests: dict[int, Request] = {}

    def start(self, requests: Requests[SamplingParams]) -> None:
        a, config = self._arrays, self._config
        for given in requests.each:
            slot, params, output = given.slot, given.params, given.output.tolist()
            prompt = requests.prompt(given).tolist()
            stale = slot, slice(a["lengths"][slot])
            a["tokens"][stale], a["logprobs"][stale] = config.pad_id, 0
            a["top_tokens"][stale], a["top_logprobs"][stale] = -1, -np.inf
            a["history"][slot, : a["prompt_lengths"][slot] + a["lengths"][slot]] = config.pad_id
            a["prompt_lengths"][slot], a["lengths"][slot] = len(prompt), len(output)
            a["history"][slot, : len(prompt) + len(output)] = prompt + output
            a["tokens"][slot, : len(output)] = output
            a["logprobs"][slot, : len(output)] = np.nan if params.logprobs else 0
            a["last_tokens"][slot] = (output or prompt or [config.pad_id])[-1]
            self._requests[slot] = Request(
                prompt,
                output,
                params,
                given.seed,
                given.max_new,
                token_bytes=config.token_bytes.with_special if config.token_bytes else (),
                thinking=given.thinking and given.thinking.after(*output),
                grammar=functools.partial(_grammar_mask, given.matcher, config.vocab_size)
                if given.matcher
                else None,
            )
            self._set_finish(slot, Finish.RUNNING)

    def cancel(self, slot: int) -> None:
        if self._arrays["finish"][slot] == Finish.RUNNING:
            self._set_finish(slot, Finish.CANCELLED)

    def edit(self, logits: View, slots: View | None, bitmask: View | None, out: View) -> None:
        rows = self._rows(logits, bitmask)
        edited = [values for values, _ in rows]
        for row, slot in self._running(slots, len(rows)):
            edited[row] = self._requests[slot].edit(*rows[row])
        out.numpy()[...] = np.reshape(edited, out.shape)

    def step(
        self, logits: View, slots: View | None, bitmask: View | None, tokens: View | None, out: View
    ) -> None:
        rows = self._rows(logits, bitmask)
        work = [(row, slot, [rows[row]], ()) for row, slot in self._running(slots, len(rows))]
        self._advance(work, out.numpy()[:, None], np.empty(len(rows), np.int32), tokens)

    def verify(
        self,
        logits: View,
        drafts: View,
        slots: View | None,
        offsets: View | None,
        bitmask: View | None,
        tokens: View,
        counts: View,
    ) -> None:
        rows, (count, n) = self._rows(logits, bitmask), drafts.shape
        starts = np.arange(count + 1) * (n + 1) if offsets is None else offsets.numpy()
        work = [
            (row, slot, rows[starts[row] : starts[row + 1]], drafts.numpy()[row].tolist())
            for row, slot in self._running(slots, count)
        ]
        self._advance(work, tokens.numpy(), counts.numpy())

    def draft(
        self, logits: View, drafts: View | None, slots: View | None, bitmask: View | None, out: View
    ) -> None:
        rows = self._rows(logits, bitmask)
        tokens = np.full(len(rows), -1)
        for row, slot in self._running(slots, len(rows)):
            earlier = drafts.numpy()[row].tolist() if drafts else []
            tokens[row] = self._requests[slot].draft(*rows[row], earlier)
        out.numpy()[:] = tokens

    def lookup(self, min_match: int, max_match: int, slots: View | None, out: View) -> None:
        drafts, size = np.full(out.shape, -1), self._config.vocab_size
        for row, slot in self._running(slots, len(drafts)):
            ids = self._requests[slot].lookup(out.shape[1], min_match, max_match, size)
            drafts[row, : len(ids)] = ids
        out.numpy()[:] = drafts

    def report(self, cursors: NDArray[np.int32]) -> Report:
        a, wanted = self._arrays, cursors >= 0
        counts = np.where(wanted, a["lengths"] - cursors, 0)
        ends, slots = counts.cumsum(), np.arange(len(counts)).repeat(counts)
        cells = slots, np.arange(ends[-1]) - (ends - a["lengths"])[slots]
        outcomes = np.where(wanted, a["finish"] + 256 * a["status"], Finish.RUNNING)
        return Report(ends, outcomes, *(a[name][cells] for name in Report._fields[2:]))

    def _rows(self, logits: View, bitmask: View | None) -> list[tuple[Row, Mask]]:
        size = self._config.vocab_size
        values = as_float32(logits.values()[..., :size])
        masks = None if bitmask is None else bitmask.numpy()
        indices = np.ndindex(values.shape[:-1])
        return [(values[index], None if masks is None else masks[index]) for index in indices]

    def _running(self, slots: View | None, rows: int) -> list[tuple[int, int]]:
        """Each row that has a running request, and its slot."""
        named = range(rows) if slots is None else slots.numpy().tolist()
        running = self._arrays["running"]
        return [(row, slot) for row, slot in enumerate(named) if slot >= 0 and running[slot]]

    def _advance(
        self,
        work: Sequence[tuple[int, int, list[tuple[Row, Mask]], Sequence[int]]],
        tokens: NDArray[Any],
        counts: NDArray[Any],
        given: View | None = None,
    ) -> None:
        """Draws for every (row, slot, positions, drafts) in `work` before it records any."""
        top, ids = self._config.top_count, given.numpy().tolist() if given else [-1] * len(tokens)
        found = [
            (row, slot, list(self._requests[slot].verify(rows, drafts, top, ids[row])))
            for row, slot, rows, drafts in work
        ]

        def record() -> None:
            tokens[...], counts[...] = self._config.pad_id, 0
            for row, slot, steps in found:
                for drawn, request, finish in steps:
                    if drawn.token >= 0:
                        self._append(slot, drawn, request)
                        tokens[row, counts[row]] = drawn.token
                        counts[row] += 1
                    self._set_finish(slot, finish, drawn.status)

        rerun_if_interrupted(record)

    def _append(self, slot: int, drawn: RowSample, request: Request) -> None:
        a, cell = self._arrays, (slot, len(request.output) - 1)
        a["tokens"][cell] = a["last_tokens"][slot] = drawn.token
        a["history"][slot, len(request.prompt) + cell[1]] = drawn.token
        if request.params.logprobs:
            listed = len(drawn.top_tokens)
            a["logprobs"][cell] = drawn.logprob
            a["top_tokens"][cell][:listed] = drawn.top_tokens
            a["top_logprobs"][cell][:listed] = drawn.top_logprobs
        self._requests[slot], a["lengths"][slot] = request, len(request.output)

    def _set_finish(self, slot: int, finish: Finish, status: Status = Status.OK) -> None:
        a = self._arrays
        a["running"][slot], a["status"][slot] = finish == Finish.RUNNING, status
        a["finish"][slot] = finish  # Set last, so that an interrupted `cancel` can be repeated.


def _grammar_mask(matcher: Matcher, vocab_size: int, output: list[int]) -> GrammarMask:
    matcher.follow(output)
    fill_masks([(matcher, 0)], words := np.empty((1, mask_words(vocab_size)), np.int32))
    return GrammarMask(allowed(words[0], vocab_size), bool(words[0, -4]))

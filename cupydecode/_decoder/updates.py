"""`Decoder.poll`: how far each request has been reported, and what is new as `Update`s."""

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from .._constants import Finish, Status
from .._params import SamplingParams
from .._requests.requests import Request
from .._runtime import Opaque, untraced
from .host import HostDecoder
from .reporter import AsyncReporter
from .results import REASONS, Report, Update, top_logprob_dicts
from .text import Detokenizer, detokenizer
from .token_bytes import TokenTable

NO_MORE = -1  # The cursor of a slot that has nothing left to report.
_REASONS, _STATUSES = np.array(REASONS, object), np.array(list(Status), object)


class Checkpoint(NamedTuple):
    """The state before a report was read, to which an interrupted poll goes back."""

    cursors: NDArray[np.int32]
    texts: list[Detokenizer]  # Those of the requests in the report.
    held: list[Any]  # What each of them held back.


class Updates(Opaque):
    """A slot's cursor counts the tokens of its request that `poll` has returned."""

    def __init__(self, slots: int, token_bytes: TokenTable | None) -> None:
        self._token_bytes = token_bytes
        self._cursors = np.full(slots, NO_MORE, np.int32)
        self._stale = np.zeros(slots, bool)  # Whether the unread report is outdated for a slot.
        self._has_logprobs = np.zeros(slots, bool)
        self._texts: list[Detokenizer | None] = [None] * slots
        self.requests: list[Request[SamplingParams] | None] = [None] * slots

    def start(self, request: Request[SamplingParams]) -> None:
        slot = request.slot
        self.requests[slot], self._texts[slot] = request, None
        self._cursors[slot], self._stale[slot] = len(request.output), True
        self._has_logprobs[slot] = request.params.logprobs is not None

    def start_all(self, request: Request[SamplingParams]) -> None:
        """Lets one request, which has no output yet, stand for that of each slot."""
        slots = len(self.requests)
        self.requests[:], self._texts[:] = [request] * slots, [None] * slots
        self._cursors[:], self._stale[:] = 0, True
        self._has_logprobs[:] = request.params.logprobs is not None

    def cancel(self, slot: int) -> None:
        self._cursors[slot], self._stale[slot] = NO_MORE, True

    def poll(
        self, reporter: AsyncReporter | HostDecoder, wait: bool, checkpoints: list[Checkpoint]
    ) -> list[Update]:
        """Appends to `checkpoints` before it advances any cursor."""
        if wait or not isinstance(reporter, AsyncReporter):
            report = reporter.report(self._cursors)
            self._stale[:] = False
            return self._read(report, checkpoints)
        received = reporter.receive()
        updates = [] if received is None else self._read(received, checkpoints)
        if reporter.request(self._cursors):
            self._stale[:] = False
        return updates

    @untraced
    def rewind(self, checkpoints: list[Checkpoint]) -> None:
        """Undo a poll whose updates did not reach the caller. The device still has their tokens."""
        for checkpoint in checkpoints:
            self._stale[:] = True  # A report that the poll requested starts after those tokens.
            self._cursors[:] = checkpoint.cursors
            for text, held in zip(checkpoint.texts, checkpoint.held, strict=True):
                text.held = held

    def _read(self, report: Report, checkpoints: list[Checkpoint]) -> list[Update]:
        """Works a field at a time, since a Python loop over the slots would outlast a step."""
        counts = report.ends.copy()
        counts[1:] -= report.ends[:-1]
        ended = report.outcomes > Finish.RUNNING.value
        changed = np.flatnonzero(((counts > 0) | ended) & ~self._stale)
        if not changed.size:
            return []
        counts, ends, outcomes = counts[changed], report.ends[changed], report.outcomes[changed]
        slots, spans = changed.tolist(), list(map(slice, (ends - counts).tolist(), ends.tolist()))
        tokens = list(map(report.tokens[: ends[-1]].tolist().__getitem__, spans))
        finishes = outcomes % 256

        logprobs: list[Any] = [None] * len(slots)
        tops, texts = logprobs.copy(), logprobs.copy()
        if with_logprobs := np.flatnonzero(self._has_logprobs[changed]).tolist():
            flat, has_top = report.logprobs[: ends[-1]].tolist(), report.top_tokens.shape[1]
            for i in with_logprobs:
                logprobs[i] = flat[span := spans[i]]
                if has_top:
                    tops[i] = top_logprob_dicts(report.top_tokens[span], report.top_logprobs[span])
        readers = []
        if self._token_bytes is not None:
            readers = [self._texts[slot] or self._new_text(slot) for slot in slots]
        checkpoints.append(
            Checkpoint(self._cursors.copy(), readers, [each.held for each in readers])
        )
        if readers:
            parts = zip(readers, tokens, finishes.tolist(), strict=True)
            texts = [reader.decode(new, finish) for reader, new, finish in parts]
        self._cursors[changed] = np.where(ended[changed], NO_MORE, self._cursors[changed] + counts)
        endings = _REASONS[finishes].tolist(), _STATUSES[outcomes // 256].tolist()
        return list(map(Update, slots, tokens, logprobs, tops, texts, *endings))

    def _new_text(self, slot: int) -> Detokenizer:
        request = self.requests[slot]
        assert request is not None and self._token_bytes is not None
        text = detokenizer(self._token_bytes, request)
        if len(request.output):
            text.decode(request.output.tolist(), Finish.RUNNING)
        self._texts[slot] = text  # Stored last, so that Ctrl-C cannot leave one without the output.
        return text

"""`Decoder.poll`: how far each request has been reported, and what is new as `Update`s."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from .._constants import Finish, Status
from .._params import SamplingParams
from .._slots.requests import Request
from .host import HostDecoder
from .mailbox import Mailbox
from .results import REASONS, Report, Update, alternatives
from .text import Text

NO_MORE = -1  # the cursor of a slot that has nothing to report


class Updates:
    def __init__(self, slots: int, token_bytes: Sequence[bytes] | None) -> None:
        self._token_bytes = token_bytes
        self._cursors = np.full(slots, NO_MORE, np.int32)
        self._stale = np.zeros(slots, bool)  # started or cancelled since a report was asked for
        self._texts: list[Text | None] = [None] * slots
        self.requests: list[Request[SamplingParams] | None] = [None] * slots

    def start(self, request: Request[SamplingParams]) -> None:
        slot = request.slot
        self.requests[slot], self._texts[slot] = request, None
        self._cursors[slot], self._stale[slot] = len(request.output), True

    def cancel(self, slot: int) -> None:
        self._cursors[slot], self._stale[slot] = NO_MORE, True

    def poll(self, reporter: Mailbox | HostDecoder, wait: bool) -> list[Update]:
        if wait or not isinstance(reporter, Mailbox):
            report = reporter.report(self._cursors)
            self._stale[:] = False
            return self._read(report)
        answer = reporter.answer()
        updates = [] if answer is None else self._read(answer)
        if reporter.ask(self._cursors):
            self._stale[:] = False
        return updates

    def _read(self, report: Report) -> list[Update]:
        ends, outcomes = report.ends, report.outcomes
        counts = ends.copy()
        counts[1:] -= ends[:-1]
        over = outcomes > Finish.RUNNING.value
        slots = np.flatnonzero(((counts > 0) | over) & ~self._stale)
        tokens, logprobs = report.tokens[: ends[-1]].tolist(), report.logprobs[: ends[-1]].tolist()
        has_top, has_text = report.top_tokens.shape[1] > 0, self._token_bytes is not None
        requests, texts, updates = self.requests, self._texts, []
        rows = zip(
            *(a.tolist() for a in (slots, counts[slots], ends[slots], outcomes[slots])), strict=True
        )
        for slot, count, end, outcome in rows:
            finish, reason, status = _OUTCOMES[outcome]
            new, logs, top, text = tokens[end - count : end], None, None, None
            if requests[slot].params.logprobs:
                own = slice(end - count, end)
                logs = logprobs[own]
                if has_top:
                    top = alternatives(report.top_tokens[own], report.top_logprobs[own])
            if has_text:
                text = (texts[slot] or self._new_text(slot)).take(new, finish)
            updates.append(Update(slot, new, logs, top, text, reason, status))
        self._cursors[slots] = np.where(over[slots], NO_MORE, self._cursors[slots] + counts[slots])
        return updates

    def _new_text(self, slot: int) -> Text:
        request = self.requests[slot]
        assert request is not None and self._token_bytes is not None
        text = self._texts[slot] = Text(self._token_bytes, request.params)
        if len(request.output):
            text.take(request.output.tolist(), Finish.RUNNING)
        return text


_OUTCOMES = {
    finish + 256 * status: (finish.value, REASONS[finish], status)
    for finish in Finish
    for status in Status
}

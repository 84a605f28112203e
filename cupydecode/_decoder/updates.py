"""`Decoder.poll`: how far each request has been reported, and what is new as `Update`s."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from .._constants import Finish, Status
from .._params import SamplingParams
from .._requests.requests import Request
from .._runtime import untraced
from .host import HostDecoder
from .mailbox import Mailbox
from .results import REASONS, Report, Update, alternatives
from .text import Text

NO_MORE = -1  # the cursor of a slot that has nothing to report
_REASONS, _STATUSES = np.array(REASONS, object), np.array(list(Status), object)


class Bookmark(NamedTuple):
    """Where the requests stood before a report was read."""

    cursors: NDArray[np.int32]
    texts: list[Text]  # of the requests that had news
    held: list[bytes]  # what each of those held back


class Updates:
    def __init__(self, slots: int, token_bytes: Sequence[bytes] | None) -> None:
        self._token_bytes = token_bytes
        self._cursors = np.full(slots, NO_MORE, np.int32)
        self._stale = np.zeros(slots, bool)  # whether the unread report is out of date for it
        self._scored = np.zeros(slots, bool)  # whether it has logprobs
        self._texts: list[Text | None] = [None] * slots
        self.requests: list[Request[SamplingParams] | None] = [None] * slots

    def start(self, request: Request[SamplingParams]) -> None:
        slot = request.slot
        self.requests[slot], self._texts[slot] = request, None
        self._cursors[slot], self._stale[slot] = len(request.output), True
        self._scored[slot] = request.params.logprobs is not None

    def cancel(self, slot: int) -> None:
        self._cursors[slot], self._stale[slot] = NO_MORE, True

    def poll(
        self, reporter: Mailbox | HostDecoder, wait: bool, bookmarks: list[Bookmark]
    ) -> list[Update]:
        """Adds a bookmark before it moves any request on."""
        if wait or not isinstance(reporter, Mailbox):
            report = reporter.report(self._cursors)
            self._stale[:] = False
            return self._read(report, bookmarks)
        answer = reporter.answer()
        updates = [] if answer is None else self._read(answer, bookmarks)
        if reporter.ask(self._cursors):
            self._stale[:] = False
        return updates

    @untraced
    def rewind(self, bookmarks: list[Bookmark]) -> None:
        """Undo a poll whose updates did not reach the caller. The device still has their tokens."""
        for bookmark in bookmarks:
            self._stale[:] = True  # a report that the poll asked for starts after those tokens
            self._cursors[:] = bookmark.cursors
            for text, held in zip(bookmark.texts, bookmark.held, strict=True):
                text.held = held

    def _read(self, report: Report, bookmarks: list[Bookmark]) -> list[Update]:
        """A column at a time, since a Python loop over the slots would take longer than a step."""
        counts = report.ends.copy()
        counts[1:] -= report.ends[:-1]
        over = report.outcomes > Finish.RUNNING.value
        news = np.flatnonzero(((counts > 0) | over) & ~self._stale)
        if not news.size:
            return []
        counts, ends, outcomes = counts[news], report.ends[news], report.outcomes[news]
        slots, spans = news.tolist(), list(map(slice, (ends - counts).tolist(), ends.tolist()))
        tokens = list(map(report.tokens[: ends[-1]].tolist().__getitem__, spans))
        finishes = outcomes % 256

        logprobs: list[Any] = [None] * len(slots)
        tops, texts = logprobs.copy(), logprobs.copy()
        if scored := np.flatnonzero(self._scored[news]).tolist():
            flat, has_top = report.logprobs[: ends[-1]].tolist(), report.top_tokens.shape[1]
            for i in scored:
                logprobs[i] = flat[span := spans[i]]
                if has_top:
                    tops[i] = alternatives(report.top_tokens[span], report.top_logprobs[span])
        readers = []
        if self._token_bytes is not None:
            readers = [self._texts[slot] or self._new_text(slot) for slot in slots]
        bookmarks.append(Bookmark(self._cursors.copy(), readers, [each.held for each in readers]))
        if readers:
            texts = list(map(Text.take, readers, tokens, finishes.tolist()))
        self._cursors[news] = np.where(over[news], NO_MORE, self._cursors[news] + counts)
        endings = _REASONS[finishes].tolist(), _STATUSES[outcomes // 256].tolist()
        return list(map(Update, slots, tokens, logprobs, tops, texts, *endings))

    def _new_text(self, slot: int) -> Text:
        request = self.requests[slot]
        assert request is not None and self._token_bytes is not None
        text = Text(self._token_bytes, request.params)
        if len(request.output):
            text.take(request.output.tolist(), Finish.RUNNING)
        self._texts[slot] = text  # last, so that Ctrl-C cannot leave one that missed the output
        return text

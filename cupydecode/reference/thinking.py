"""Where a request's blocks of thinking open and close, and what its budget forces."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from .._constants import MAX_CHARACTER_WAIT, MAX_LENGTH, MAX_THINKING_IDS
from .._params import SamplingParams


class Thinking(NamedTuple):
    """The state after `length` ids of prompt and output. Each index counts those ids too."""

    params: SamplingParams
    token_bytes: Sequence[bytes]
    length: int
    recent: tuple[int, ...]  # These are the last ids, as many as a marker can have.
    opened_at: int  # The open block's opener ends here. It is 0 if no block is open.
    closing_at: int = 0  # Once the budget is spent, the wrap-up ends here and the closer starts.
    closed_at: int = 0  # The last generated closer ends here.
    opens_until: int = MAX_LENGTH  # An opener that ends later is ordinary text.

    @classmethod
    def after_prompt(
        cls, prompt: Any, params: SamplingParams, token_bytes: Sequence[bytes]
    ) -> Thinking:
        ids, opener = np.asarray(prompt), params.thinking_start
        opened = _after_last(ids, opener)
        if any(_after_last(ids, closer) >= opened for closer in params._closers):
            opened = 0
        state = cls(params, token_bytes, len(ids), tuple(ids[-MAX_THINKING_IDS:].tolist()), opened)
        if params.grammar:  # Only a block that comes before the grammar's text counts.
            missing = 0 if opened else len(opener) - state._begun(opener)
            state = state._replace(opens_until=len(ids) + missing)
        return state._spending_budget()

    def after(self, *tokens: int) -> Thinking:
        state, params = self, self.params
        for token in tokens:
            length, recent = state.length + 1, (*state.recent[1 - MAX_THINKING_IDS :], token)
            state = Thinking(params, state.token_bytes, length, recent, *state[4:])
            if not state.opened_at:
                if length <= state.opens_until and state._ends_with(params.thinking_start):
                    state = state._replace(opened_at=length)
            elif any(map(state._ends_with, params._closers)):
                state = state._replace(opened_at=0, closing_at=0, closed_at=length)
            state = state._spending_budget()
        return state

    def forced(self) -> int | None:
        """The next id of the wrap-up or of the first closer, once the budget is spent."""
        if not self.closing_at:
            return None
        if self.length < self.closing_at:
            return self.params.thinking_wrap_up[self.length - self.closing_at]
        closer = self.params._closers[0]
        return closer[self._begun(closer)]

    @property
    def stops_from(self) -> int:
        """A stop string or sequence may match only the ids from this index on."""
        if self.params.stop_in_thinking:
            return 0
        return self.length if self.opened_at else self.closed_at

    def _spending_budget(self) -> Thinking:
        params = self.params
        if not self.opened_at or self.closing_at or params.thinking_budget is None:
            return self
        over = self.length - self.opened_at - params.thinking_budget
        if over < 0 or (over < MAX_CHARACTER_WAIT and self._is_inside_character()):
            return self
        # A model that has begun to close the block needs no wrap-up.
        wrap_up = () if self._begun(params._closers[0]) else params.thinking_wrap_up
        return self._replace(closing_at=self.length + len(wrap_up))

    def _is_inside_character(self) -> bool:
        data = b""
        for token in self.recent[-3:]:
            piece = self.token_bytes[token] if 0 <= token < len(self.token_bytes) else b""
            data = data + piece if piece else b""
        lead = data.rstrip(bytes(range(0x80, 0xC0)))
        needed = sum(lead[-1] >= least for least in (0xC0, 0xE0, 0xF0)) if lead else 0
        return len(data) - len(lead) < needed

    def _begun(self, marker: Sequence[int]) -> int:
        """How many of the marker's first ids, short of all, the last ids are."""
        return max(n for n in range(len(marker)) if not n or self._ends_with(marker[:n]))

    def _ends_with(self, ids: Sequence[int]) -> bool:
        return self.recent[-len(ids) :] == ids


def _after_last(ids: Any, marker: Sequence[int]) -> int:
    """The index after the last occurrence of `marker`, or 0."""
    ends = np.flatnonzero(ids[len(marker) - 1 :] == marker[-1]) + len(marker)
    for back, token in enumerate(marker[-2::-1], 2):
        ends = ends[ids[ends - back] == token]
    return int(ends[-1]) if len(ends) else 0

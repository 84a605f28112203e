"""The decoding strategies, which choose tokens from logits and know nothing of the model."""

from __future__ import annotations

import abc
from collections.abc import Callable
from typing import Any, Protocol, TypeVar

import numpy as np
import torch

from .._beam_search import BeamSearch
from .._decoder import Completion, Decoder
from ._replay.call import GenerateCall, id_list
from ._replay.padding import pad_rows
from ._replay.runner import BeamOrder
from ._rules import Rules

T = TypeVar("T")
# A decoder first has room for `_FIRST_IDS` ids in all, and `_MIN_FIRST_IDS_PER_ROW` new ones or
# more in each row. So a generous max_new_tokens costs a short answer no memory.
_FIRST_IDS, _MIN_FIRST_IDS_PER_ROW = 2**16, 256


class Allocate(Protocol):
    def __call__(self, make: Callable[[int], T], length: int) -> T: ...


class Strategy(abc.ABC):
    """At each step, the loop calls `sample`, `progress`, `update` and `next_inputs`.

    A loop that runs ahead calls `next_inputs` before `update`. A graph that captures `sample`
    outlives the call, so that method may use only memory from `allocate` (`Runner.allocate`).
    For the same reason, `next_inputs` must return the same tensors from there at every step.

    The sampler has `rows`, which may be more than the call has. The others repeat its last request.
    """

    tokens: Any  # `sample` writes each row's token here.

    def __init__(self, call: GenerateCall, rules: Rules, allocate: Allocate, rows: int) -> None:
        self._call, self._rules, self._allocate, self._rows = call, rules, allocate, rows
        self._own = slice(len(call.ids))  # These rows are the call's.
        # Each of the sampler's requests takes its prompt from this row of the call.
        self._sources = np.arange(0, rows, call.num_beams).clip(max=len(call.ids) - call.num_beams)
        self.ids = call.ids  # These grow only if a processor or a criterion in torch reads them.
        self._tracks_ids = rules.needs_scores or bool(call.criteria.in_torch)
        self.steps = 0  # The longest row is known to have this many new tokens.

    @abc.abstractmethod
    def sample(self, logits: Any, bitmask: Any = None) -> None:
        """Queues the kernels that choose the next tokens."""

    @abc.abstractmethod
    def progress(self, scores: Any) -> list[Any]:
        """Runs any criteria in torch, and returns the device's arrays that `update` needs."""

    @abc.abstractmethod
    def update(self, arrays: list[Any]) -> bool:
        """Takes host copies of the arrays from `progress`, and says whether all rows have ended."""

    @abc.abstractmethod
    def next_inputs(self) -> tuple[Any, BeamOrder | None]:
        """Prepares for another step, and returns the model's tokens and the order of any beams."""

    @abc.abstractmethod
    def results(self) -> dict[str, Any]:
        """Returns the sequences and any other fields of transformers' output."""

    def _append(self, ids: Any, tokens: Any) -> None:
        self.ids = torch.cat([ids, tokens.to(ids.device)[:, None]], dim=1)


class SamplingStrategy(Strategy):
    """Samples or searches greedily, on a `Decoder`."""

    def __init__(
        self,
        call: GenerateCall,
        rules: Rules,
        allocate: Allocate,
        rows: int,
        seeds: list[int],
        drafts: int,
    ) -> None:
        super().__init__(call, rules, allocate, rows)
        self._seeds, self._drafts = seeds + (seeds[-1:] or [0]) * (rows - len(seeds)), drafts
        self._failures: dict[int, Completion] = {}  # These rows failed in an earlier decoder.
        room = max(_FIRST_IDS // rows - rules.prompt_length, _MIN_FIRST_IDS_PER_ROW)
        self._start_decoder(room, outputs=None)
        # A criterion in torch ends a row only here. The decoder is not told, and draws on in vain.
        self._unfinished = torch.ones_like(self._state.running[self._own])
        self._lengths = np.zeros(len(call.ids), np.int64)
        self._running = np.ones(len(call.ids), bool)

    def sample(self, logits: Any, bitmask: Any = None) -> None:
        self._decoder.step(pad_rows(logits, self._rows, 1), bitmask=bitmask, out=self.tokens)

    def progress(self, scores: Any) -> list[Any]:
        criteria = self._call.criteria
        running, tokens = self._state.running[self._own], self.tokens[self._own]
        if criteria.in_torch and criteria.pads_ended_rows:
            ended = pad_rows(~self._unfinished, self._rows, 1)
            self.tokens.masked_fill_(ended, self._rules.input_pad_id)
        if self._tracks_ids:
            self._append(self.ids, tokens)
        if criteria.in_torch:
            stopped = criteria.in_torch(self.ids, scores).to(running.device, torch.bool)
            running = self._unfinished = self._unfinished & running & ~stopped
        return [running] + [tokens] * (self._call.streamer is not None)

    def update(self, arrays: list[Any]) -> bool:
        running, *tokens = arrays
        written = self._running | (not self._call.criteria.pads_ended_rows)
        if tokens:
            self._stream(tokens[0], written)
        self.steps += 1
        self._lengths += written
        self._running = running.copy()
        return not running.any()

    def next_inputs(self) -> tuple[Any, None]:
        # `steps` may be one step behind, so the decoder must have room for two more.
        needed = self.steps + 1 + 2 * (self._drafts + 1)
        if self._room < self._rules.max_new_tokens and self._room <= needed:
            self._grow_decoder(4 * needed)
        return self._state.last_tokens if self._drafts else self.tokens, None

    def results(self) -> dict[str, Any]:
        drawn = self._state.lengths[self._own].cpu().numpy()
        for row in np.flatnonzero(drawn < self._lengths).tolist():
            result = self._failures.get(row) or self._decoder.result(row)
            raise ValueError(
                f"row {row} gave no token after {len(result.tokens)} new ones: {result.status.name}"
            )
        tokens = self._state.tokens[self._own, : self.steps]
        lengths = torch.from_numpy(self._lengths).to(tokens.device)
        return {"sequences": _sequences(self._call.ids, tokens, lengths, self._call.pad_id)}

    def _stream(self, tokens: Any, is_written: Any) -> None:
        self._call.streamer.put(torch.from_numpy(np.where(is_written, tokens, self._call.pad_id)))

    def _start_decoder(self, room: int, outputs: Any) -> None:
        """Starts every row after its `outputs`, in a decoder for `room` new ids or all of them."""
        rules, rows = self._rules, self._rows

        def make(length: int) -> tuple[Decoder, Any, Any, int]:
            sizes = {"vocab_size": rules.vocab_size, "max_length": length}
            sizes |= {"max_drafts": self._drafts, "pad_id": rules.input_pad_id}
            token_bytes = rules.grammar_tokens.bytes if rules.grammar_tokens else None
            decoder = Decoder(rows, **sizes, token_bytes=token_bytes, like=rules.like)
            tokens = rules.like.new_zeros(rows, dtype=torch.int64)
            return decoder, tokens, tokens.new_empty((rows, self._drafts)), length

        wanted = rules.prompt_length + min(room, rules.max_new_tokens)
        self._decoder, self.tokens, self._drafted, length = self._allocate(make, wanted)
        self._room, self._state = length - rules.prompt_length, self._decoder.state
        self._decoder._start_all(rules.prompts[self._sources], rules.params, self._seeds, outputs)

    def _grow_decoder(self, room: int) -> None:
        """Resumes the rows in a larger decoder."""
        state, last = self._state, self.tokens
        tokens, lengths = state.tokens.cpu().numpy(), state.lengths.tolist()
        ended = np.flatnonzero(~state.running.cpu().numpy()).tolist()
        for row in ended:
            if (result := self._decoder.result(row)).status:
                self._failures[row] = result
        self._start_decoder(room, [row[:n] for row, n in zip(tokens, lengths, strict=True)])
        self.tokens.copy_(last)
        for row in ended:
            self._decoder.cancel(row)


class LookupStrategy(SamplingStrategy):
    """Adds prompt lookup: drafts from each row's own text. Rows advance at their own pace."""

    _streamed = 0

    def draft(self) -> Any:
        """Returns each row's last token, followed by its drafts."""
        if not self._rules.grammar_tokens:
            self._look_up()
        return torch.cat([self._state.last_tokens[:, None], self._drafted], dim=1)

    def verify(self, logits: Any) -> Any:
        """Samples from the logits of `draft`'s ids, and returns how many tokens each row gains."""
        return self._decoder.verify(logits, self._drafted)[1]

    def next_inputs(self) -> tuple[Any, None]:
        inputs = super().next_inputs()
        if self._rules.grammar_tokens:  # The host reads the drafts while the graph runs.
            self._look_up()
        return inputs

    def _look_up(self) -> None:
        self._decoder.lookup(self._drafts, min_match=1, out=self._drafted)

    def progress(self, scores: Any) -> list[Any]:
        return [self._state.running, self._state.lengths]

    def update(self, arrays: list[Any]) -> bool:
        running, lengths = arrays
        self._lengths, self.steps = lengths.astype(np.int64), int(lengths.max())
        if self._call.streamer is not None:
            # A streamer takes whole columns, so each row must have reached one or ended before it.
            complete = int(lengths[running].min()) if running.any() else self.steps
            if complete > self._streamed:
                columns = self._state.tokens[:, self._streamed : complete].cpu().numpy().T
                for step, column in enumerate(columns, self._streamed):
                    self._stream(column, step < self._lengths)
                self._streamed = complete
        return not running.any()

    def results(self) -> dict[str, Any]:
        # A row that stopped before an end id or the limit has failed, so it lacks one more token.
        rules, last = self._rules, self._state.last_tokens.cpu().numpy()
        has_end_id = np.isin(last, rules.end_ids) & (self._lengths > 0)
        self._lengths += ~has_end_id & (self._lengths < rules.max_new_tokens)
        return super().results()


class BeamStrategy(Strategy):
    """Searches with beams, on a `BeamSearch`."""

    def __init__(self, call: GenerateCall, rules: Rules, allocate: Allocate, rows: int) -> None:
        super().__init__(call, rules, allocate, rows)
        requests, width = rows // call.num_beams, call.num_beams
        self._own_requests = slice(len(call.ids) // width)

        def make(length: int) -> tuple[BeamSearch, Any]:
            search = BeamSearch(
                requests,
                beam_width=width,
                vocab_size=rules.vocab_size,
                max_length=length,
                pad_id=-1,  # This marks a dead beam.
                like=rules.like,
            )
            return search, rules.like.new_zeros((3, rows), dtype=torch.int64)

        self._search, arrays = allocate(make, rules.prompt_length + rules.max_new_tokens)
        self._out, (self._chosen, self._parents, self.tokens) = arrays[:2], arrays
        self._search.start_many(range(requests), rules.prompts[self._sources], rules.params)
        self._history: list[Any] = []  # This has each step's tokens and parents.
        # `_ancestors` has each beam's ancestor among the beams of `_ancestor_length` tokens. Once
        # all of a request's beams have the same one, those tokens are a prefix common to them.
        self._ancestors = np.arange(len(call.ids))
        self._ancestor_length = self._common_prefix = self._common_prefix_in_cache = 0

    def sample(self, logits: Any, bitmask: Any = None) -> None:
        logits = pad_rows(logits, self._rows, self._call.num_beams)
        self._search.step(logits, bitmask=bitmask, out=(self._chosen, self._parents))
        torch.clamp(self._chosen, min=0, out=self.tokens)

    def progress(self, scores: Any) -> list[Any]:
        if self._tracks_ids:
            # A processor may accept only what it allowed, so a dead beam shows the best one's ids.
            rows = torch.arange(len(self.ids), device=self.tokens.device)
            rows = rows.where(self._chosen[self._own] >= 0, rows - rows % self._call.num_beams)
            self._append(self.ids[self._parents[rows].to(self.ids.device)], self.tokens[rows])
        return [self._search.hypotheses.is_done[self._own_requests], self._out[:, self._own]]

    def update(self, arrays: list[Any]) -> bool:
        done, out = arrays
        if self._call.config.return_dict_in_generate:
            self._history.append(out.copy())
        self.steps += 1
        # The cache may not have been reordered for this step yet, so it lags by one.
        self._common_prefix_in_cache = self._common_prefix
        self._ancestors = self._ancestors[out[1]]
        running = self._ancestors.reshape(len(done), -1)[~done]
        if (running == running[:, :1]).all():
            self._common_prefix, self._ancestor_length = self._ancestor_length, self.steps
            self._ancestors = np.arange(len(self._ancestors))
        return bool(done.all())

    def next_inputs(self) -> tuple[Any, BeamOrder]:
        return self.tokens, BeamOrder(self._parents, self._common_prefix_in_cache)

    def results(self) -> dict[str, Any]:
        call, found = self._call, self._search.results()
        if 0 in (counts := found.counts[self._own_requests].tolist()):
            row = counts.index(0)
            self._search.result(row)  # This raises if the logits held NaN.
            raise ValueError(f"row {row} gave no sequence: the bans left its beams no token")
        returned, ends = call.config.num_return_sequences, id_list(call.config._eos_token_tensor)
        tokens, lengths, scores = (
            array[self._own_requests, :returned].flatten(0, 1).to(call.ids.device)
            for array in (found.tokens[..., : self.steps], found.lengths, found.scores)
        )
        tokens = tokens[:, : int(lengths.max())]
        prompts = call.ids[:: call.num_beams].repeat_interleave(returned, dim=0)
        # When transformers pads beams, it treats a pad id of 0 as missing.
        pad_id = (call.pad_id or ends[0]) if ends else -1
        fields = {"sequences": _sequences(prompts, tokens, lengths, pad_id)}
        if self._history:
            rows = self._beam_indices(tokens.cpu().numpy(), returned).to(tokens.device)
            fields["beam_indices"] = _padded(rows, lengths, -1)
        return fields | {"sequences_scores": scores}

    def _beam_indices(self, tokens: Any, returned: int) -> Any:
        """Finds, for each token of each hypothesis, the row of logits that it came from."""
        width = self._call.num_beams
        first = np.arange(len(tokens)) // returned * width
        beams = first[:, None] + np.arange(width)
        rows, row = np.empty(tokens.shape, np.int32), first
        for step, column in enumerate(tokens.T):
            rows[:, step] = row
            chosen, parents = self._history[step][:, beams]
            row = first + ((parents == row[:, None]) & (chosen == column[:, None])).argmax(1)
        return torch.from_numpy(rows)


def _padded(values: Any, lengths: Any, pad: int) -> Any:
    beyond = torch.arange(values.shape[1], device=values.device) >= lengths[:, None]
    return values.masked_fill(beyond, pad)


def _sequences(prompts: Any, tokens: Any, lengths: Any, pad_id: int) -> Any:
    return torch.cat([prompts, _padded(tokens, lengths, pad_id).to(prompts.device)], dim=1)

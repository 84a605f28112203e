"""The ways to choose tokens.

A step is `pick`, then `watch`, whose arrays reach `ended` on the host, then `advance`. What a
graph captures may use only the state from `runner.keep`, which outlives the call as the graph does.
"""

from __future__ import annotations

from typing import Any

import numpy as np
import torch

from .._beam_search import BeamSearch
from .._decoder import Completion, Decoder
from ._replay.call import Call, id_list
from ._rules import Rules

# A decoder first has room for this many new ids in all, and at least so many a row. So a generous
# max_new_tokens costs a short answer no memory.
_HISTORY_IDS, _LEAST_HISTORY = 2**16, 256


class Search:
    tokens: Any

    def __init__(self, call: Call, rules: Rules, runner: Any) -> None:
        self._call, self._rules, self._runner = call, rules, runner
        self.ids = call.ids  # kept up only if torch has processors or criteria to show them to
        self._tracks = rules.needs_scores or bool(call.stops.others)
        self.steps = 0  # the most new tokens that a row is known to have

    def pick(self, logits: Any, bitmask: Any = None) -> None:
        raise NotImplementedError

    def watch(self, scores: Any) -> list[Any]:
        raise NotImplementedError

    def ended(self, *news: Any) -> bool:
        raise NotImplementedError

    def advance(self, and_pick: bool) -> None:
        raise NotImplementedError

    def results(self) -> dict[str, Any]:
        raise NotImplementedError

    def _append(self, ids: Any, tokens: Any) -> None:
        self.ids = torch.cat([ids, tokens.to(ids.device)[:, None]], dim=1)


class Sampling(Search):
    """Greedy search too."""

    def __init__(self, call: Call, rules: Rules, runner: Any, seeds: list[int]) -> None:
        super().__init__(call, rules, runner)
        rows = len(call.ids)
        self._seeds = seeds
        self._failures: dict[int, Completion] = {}  # of rows that failed in an earlier decoder
        self._start(max(_HISTORY_IDS // rows, _LEAST_HISTORY), outputs=None)
        # The rows that no criterion has ended. The decoder is not told, and draws on in vain.
        self._open = torch.ones_like(self._state.running)
        self._lengths = np.zeros(rows, np.int64)
        self._running = np.ones(rows, bool)

    def pick(self, logits: Any, bitmask: Any = None) -> None:
        self._decoder.step(logits, bitmask=bitmask, out=self.tokens)

    def watch(self, scores: Any) -> list[Any]:
        stops, running = self._call.stops, self._state.running
        if stops.others and stops.pads:
            self.tokens.masked_fill_(~self._open, self._rules.fed_pad_id)
        if self._tracks:
            self._append(self.ids, self.tokens)
        if stops.others:
            stopped = stops.others(self.ids, scores).to(running.device, torch.bool)
            running = self._open = self._open & running & ~stopped
        return [running] + [self.tokens] * (self._call.streamer is not None)

    def ended(self, *news: Any) -> bool:
        running, *tokens = news
        written = self._running | (not self._call.stops.pads)
        if tokens:
            self._put(np.where(written, tokens[0], self._call.pad_id))
        self.steps += 1
        self._lengths += written
        self._running = running.copy()
        return not running.any()

    def advance(self, and_pick: bool) -> None:
        self._make_room()
        self._runner.advance(self.tokens, None, self.pick if and_pick else None)

    def results(self) -> dict[str, Any]:
        for row in np.flatnonzero(self._state.lengths.cpu().numpy() < self._lengths).tolist():
            result = self._failures.get(row) or self._decoder.result(row)
            raise ValueError(
                f"row {row} gave no token after {len(result.tokens)} new ones: {result.status.name}"
            )
        tokens = self._state.tokens[:, : self.steps]
        lengths = torch.from_numpy(self._lengths).to(tokens.device)
        return {"sequences": _sequences(self._call.ids, tokens, lengths, self._call.pad_id)}

    def _put(self, tokens: Any) -> None:
        self._call.streamer.put(torch.from_numpy(tokens))

    def _start(self, room: int, outputs: Any) -> None:
        """Starts every row, after its `outputs`, in a decoder for `room` new ids or all of them."""
        rules, runner = self._rules, self._runner
        rows, like = len(self.ids), runner.logits

        def make(length: int) -> tuple[Decoder, Any, int]:
            sizes = {"vocab_size": rules.vocab_size, "max_length": length}
            decoder = Decoder(
                rows, **sizes, max_drafts=runner.drafts, pad_id=rules.fed_pad_id, like=like
            )
            return decoder, like.new_zeros(rows, dtype=torch.int64), length

        wanted = rules.prompt_length + min(room, rules.max_new_tokens)
        self._decoder, self.tokens, length = runner.keep(make, wanted)
        self._room, self._state = length - rules.prompt_length, self._decoder.state
        self._decoder._start_all(rules.prompts, rules.params, self._seeds, outputs)

    def _make_room(self) -> None:
        """Resumes the rows in a larger decoder, before a step could fill this one."""
        reach = self.steps + 1 + 2 * (self._runner.drafts + 1)  # `steps` may be a step behind
        if self._rules.max_new_tokens <= self._room or reach < self._room:
            return
        state, last = self._state, self.tokens
        tokens, lengths = state.tokens.cpu().numpy(), state.lengths.tolist()
        ended = np.flatnonzero(~state.running.cpu().numpy()).tolist()
        for row in ended:
            if (result := self._decoder.result(row)).status:
                self._failures[row] = result
        outputs = [row[:length] for row, length in zip(tokens, lengths, strict=True)]
        self._start(4 * reach, outputs)
        self.tokens.copy_(last)
        for row in ended:
            self._decoder.cancel(row)


class Lookup(Sampling):
    """Each forward pass also scores drafts from the row's own text. Rows go at their own pace."""

    _streamed = 0

    def watch(self, scores: Any) -> list[Any]:
        return [self._state.running, self._state.lengths]

    def ended(self, *news: Any) -> bool:
        running, lengths = news
        # A row that failed stopped short of a token, which `results` then finds missing.
        self._lengths, self.steps = lengths.astype(np.int64), int(lengths.max())
        self._runner.has_taken(self.steps - 1)
        if self._call.streamer is not None:
            self._stream(int(lengths[running].min()) if running.any() else self.steps)
        return not running.any()

    def advance(self, and_pick: bool) -> None:
        self._make_room()
        if not self._runner.speculate(self._draft, self._verify):
            self._runner.advance(self._state.last_tokens, None, self.pick)

    def results(self) -> dict[str, Any]:
        rules, last = self._rules, self._state.last_tokens.cpu().numpy()
        closed = np.isin(last, rules.end_ids) & (self._lengths > 0)
        self._lengths += ~closed & (self._lengths < rules.max_new_tokens)
        return super().results()

    def _draft(self) -> Any:
        drafts = self._decoder.lookup(self._runner.drafts, min_match=1)
        return torch.cat([self._state.last_tokens[:, None], drafts], dim=1)

    def _verify(self, logits: Any, ids: Any) -> Any:
        return self._decoder.verify(logits, ids[:, 1:])[1]

    def _stream(self, settled: int) -> None:
        """Hands on the columns that every row has either reached or ended before."""
        if settled > self._streamed:
            columns = self._state.tokens[:, self._streamed : settled].cpu().numpy().T
            for step, column in enumerate(columns, self._streamed):
                self._put(np.where(step < self._lengths, column, self._call.pad_id))
            self._streamed = settled


class Beams(Search):
    def __init__(self, call: Call, rules: Rules, runner: Any) -> None:
        super().__init__(call, rules, runner)
        requests, like = len(call.ids) // call.width, runner.logits

        def make(length: int) -> tuple[BeamSearch, Any]:
            search = BeamSearch(
                requests,
                beam_width=call.width,
                vocab_size=rules.vocab_size,
                max_length=length,
                pad_id=-1,  # marks a dead beam
                like=like,
            )
            return search, like.new_zeros((3, len(call.ids)), dtype=torch.int64)

        self._search, arrays = runner.keep(make, rules.prompt_length + rules.max_new_tokens)
        self._out, (self._chosen, self._parents, self.tokens) = arrays[:2], arrays
        self._search.start_many(range(requests), rules.prompts[:: call.width], rules.params)
        self._history: list[Any] = []  # each step's tokens and parents
        # Each beam's ancestor among the beams of `_marked` tokens. Once all of a request's have
        # the same one, they agree on those tokens.
        self._ancestors = np.arange(len(call.ids))
        self._marked = self._agreed = 0

    def pick(self, logits: Any, bitmask: Any = None) -> None:
        self._search.step(logits, bitmask=bitmask, out=(self._chosen, self._parents))
        torch.clamp(self._chosen, min=0, out=self.tokens)

    def watch(self, scores: Any) -> list[Any]:
        if self._tracks:
            # A processor may accept only what it allowed, so a dead beam poses as the best one.
            rows = torch.arange(len(self.ids), device=self.tokens.device)
            rows = rows.where(self._chosen >= 0, rows - rows % self._call.width)
            self._append(self.ids[self._parents[rows].to(self.ids.device)], self.tokens[rows])
        return [self._search.hypotheses.is_done, self._out]

    def ended(self, *news: Any) -> bool:
        done, out = news
        if self._call.config.return_dict_in_generate:
            self._history.append(out.copy())
        self.steps += 1
        # The cache may not have followed this step yet, so it is told of the one before.
        self._runner.agree(self._agreed)
        self._ancestors = self._ancestors[out[1]]
        running = self._ancestors.reshape(len(done), -1)[~done]
        if (running == running[:, :1]).all():
            self._agreed, self._marked = self._marked, self.steps
            self._ancestors = np.arange(len(self._ancestors))
        return bool(done.all())

    def advance(self, and_pick: bool) -> None:
        self._runner.advance(self.tokens, self._parents, self.pick if and_pick else None)

    def results(self) -> dict[str, Any]:
        call, found = self._call, self._search.results()
        if 0 in (counts := found.counts.tolist()):
            row = counts.index(0)
            self._search.result(row)  # raises if the logits held NaN
            raise ValueError(f"row {row} gave no sequence: the bans left its beams no token")
        returned, ends = call.config.num_return_sequences, id_list(call.config._eos_token_tensor)
        tokens, lengths, scores = (
            array[:, :returned].flatten(0, 1).to(call.ids.device)
            for array in (found.tokens[..., : self.steps], found.lengths, found.scores)
        )
        tokens = tokens[:, : int(lengths.max())]
        prompts = call.ids[:: call.width].repeat_interleave(returned, dim=0)
        # transformers takes a pad id of 0 for none when it pads beams.
        pad_id = (call.pad_id or ends[0]) if ends else -1
        fields = {"sequences": _sequences(prompts, tokens, lengths, pad_id)}
        if self._history:
            rows = self._trace(tokens.cpu().numpy(), returned).to(tokens.device)
            fields["beam_indices"] = _padded(rows, lengths, -1)
        return fields | {"sequences_scores": scores}

    def _trace(self, tokens: Any, returned: int) -> Any:
        """For each token of each hypothesis, the row of logits that it came from."""
        width = self._call.width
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

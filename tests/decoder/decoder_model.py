"""A slow `Decoder`, written from docs/decoder.md, serving.md and speculation.md.

It is the oracle for `cupydecode.reference`, so it imports none of that. The manual defines the
random draw as that of `sample`, so the model calls `sample` for the draw alone, and checks that
the token is one that the brute-force `definition` keeps.
"""

import codecs
import collections
import dataclasses
import json
import re
from types import SimpleNamespace

import numpy as np

from cupydecode import Completion, SamplingParams, Status, sample

from ..support.decoding import (
    after_bias_and_repetition_penalty,
    banned_tokens,
    ends_with,
    log_softmax,
)
from ..support.logits import definition


@dataclasses.dataclass
class Request:
    prompt: list
    params: SamplingParams
    output: list
    logprobs: list
    top_logprobs: list
    finish_reason: str | None = None
    status: Status = Status.OK
    has_no_last_token: bool = False
    listed_as_finished: bool = True  # `cancel` clears this.


def is_inside_character(ids, token_bytes):
    data = b""
    for token in ids:
        data = data + token_bytes[token] if token_bytes.get(token) else b""
    unfinished = rb"([\xc0-\xdf]|[\xe0-\xef][\x80-\xbf]?|[\xf0-\xff][\x80-\xbf]{0,2})\Z"
    return bool(re.search(unfinished, data))


def follow_thinking(params, prompt, output, token_bytes):
    """The token that the budget forces or None, and the part of the output that stops can see.

    The third result is the part that the grammar sees, which is None inside a block. The fourth
    is the id with which the model may still open a block before the grammar's text, if any.
    """
    opener, closers = list(params.thinking_start), params.thinking_end
    if not opener:
        return None, output, output, None
    closers = closers if isinstance(closers[0], tuple) else [closers]
    history, first = prompt + output, closers[0]
    ids_in_block = wrap_up = None  # These are None outside a block, and until the budget is spent.
    answer_start = len(prompt)
    rest_of_opener = next(
        opener[n:] for n in reversed(range(len(opener))) if ends_with(prompt, opener[:n])
    )
    for end in range(len(history) + 1):
        so_far, in_prompt = history[:end], end <= len(prompt)
        may_open = in_prompt or ids_in_block is None
        if params.grammar and not in_prompt:
            may_open &= so_far[len(prompt) :] == rest_of_opener
        if ids_in_block is not None and any(ends_with(so_far, each) for each in closers):
            ids_in_block, wrap_up, answer_start = None, None, max(end, len(prompt))
        elif may_open and ends_with(so_far, opener):
            ids_in_block = 0
        elif ids_in_block is not None:
            ids_in_block, wrap_up = ids_in_block + 1, wrap_up and wrap_up[1:]
        if end == len(prompt) and ids_in_block is not None:
            rest_of_opener = []
        begun = max(n for n in range(len(first)) if ends_with(so_far, first[:n]))
        if (
            end >= len(prompt)
            and wrap_up is None
            and None not in (ids_in_block, params.thinking_budget)
        ):
            over = ids_in_block - params.thinking_budget
            if over >= 8 or (over >= 0 and not is_inside_character(so_far, token_bytes)):
                wrap_up = [] if begun else list(params.thinking_wrap_up)
    forced = None if wrap_up is None else [*wrap_up, first[begun]][0]
    answer = history[answer_start:] if ids_in_block is None else None
    opening = rest_of_opener[len(output) :] if rest_of_opener[: len(output)] == output else []
    seen = output if params.stop_in_thinking else answer or []
    return forced, seen, answer, (opening or [None])[0]


def grammar_allows(params, prompt, output, token_bytes, vocab_size):
    """Which ids may follow as text, and whether the text may end. The grammar is a choice."""
    _, _, answer, opening = follow_thinking(params, prompt, output, token_bytes)
    if answer is None:
        return np.ones(vocab_size, bool), False
    # A special token's text is no part of the answer's.
    pieces = collections.defaultdict(bytes, token_bytes | dict.fromkeys(token_bytes.special, b""))
    options = [each.encode() for each in json.loads(params.grammar.source)]
    if not all(pieces[token] and token not in params.end_ids for token in answer):
        options = []
    text = b"".join(pieces[token] for token in answer)
    fits = {p: p and any(o.startswith(text + p) for o in options) for p in {b"", *pieces.values()}}
    allowed = np.array([bool(fits[pieces[token]]) for token in range(vocab_size)])
    if opening is not None:
        allowed[opening] = True
    return allowed, text in options


class Pieces(dict):
    """Each id's bytes, with those of the `special` tokens."""

    def __init__(self, token_bytes):
        self.special = getattr(token_bytes, "special", {})
        super().__init__(dict(enumerate(token_bytes)) | self.special)


def dry_loss(params, history, token):
    for n in range(min(len(history), 64), params.dry_allowed_length - 1, -1):
        repeat = [*history[-n:], token]
        if set(repeat).isdisjoint(params.dry_breakers) and any(
            history[first : first + n + 1] == repeat for first in range(len(history))
        ):
            loss = params.dry_multiplier * params.dry_base ** (n - params.dry_allowed_length)
            return min(loss, 1e30)
    return 0


def after_penalties(logits, params, prompt, output):
    history, window = prompt + output, params.penalty_window
    seen, counted = (
        ids if window in (None, -1) else ids[::-1][:window] for ids in (history, output)
    )
    scores = after_bias_and_repetition_penalty(logits, params, seen)
    frequency, presence = np.float32([params.frequency_penalty, params.presence_penalty])
    for token in set(counted):
        scores[token] -= frequency * np.float32(counted.count(token)) + presence
    for token in set(history):
        if params.dry_multiplier and 0 <= token < len(scores):
            scores[token] -= np.float32(dry_loss(params, history, token))
    return scores


def edit(params, prompt, output, logits, bitmask, token_bytes):
    """The edited row, the forced token or None, and a status if the grammar allows nothing."""
    allowed, may_end = np.ones(len(logits), bool), True
    if params.grammar:
        allowed, may_end = grammar_allows(params, prompt, output, token_bytes, len(logits))
        if not allowed.any() and not (may_end and params.end_ids):
            failed = np.full(len(logits), -np.inf), None, Status.GRAMMAR_FAILED
            return (logits, None, Status.OK) if may_end else failed
    is_too_short = len(output) < params.min_new_tokens and allowed.any()
    allowed[list(params.end_ids)] = may_end and not is_too_short
    by_budget = follow_thinking(params, prompt, output, token_bytes)[0]
    token = params.forced_tokens.get(len(output), by_budget)
    if token is not None:
        return np.where(np.arange(len(logits)) == token, 0, -np.inf), token, None
    scores = after_penalties(logits, params, prompt, output)
    scores[banned_tokens(len(logits), params, prompt + output, bitmask) | ~allowed] = -np.inf
    return scores, None, None


def draw(params, prompt, output, logits, bitmask, token_bytes, given=-1):
    """The status, the next token, and every token's logprob in the mode that `params` asks for.

    With status OK and no token, the grammar is complete.
    """
    logits = logits.astype(np.float32)
    scores, token, stuck = edit(params, prompt, output, logits, bitmask, token_bytes)
    if stuck is not None:
        return stuck, None, None
    if given >= len(logits):
        return Status.BAD_PARAMETER, None, None
    token = token if given < 0 else int(given)
    if token is None:
        if np.isnan(scores).any():
            return Status.NAN_LOGITS, None, None
        if scores.max() == -np.inf:
            return Status.NO_CANDIDATE, None, None
        names = "temperature", "top_k", "top_p", "min_p"
        filters = {name: getattr(params, name) for name in names}
        token = int(sample(scores, seed=params.seed, step=len(output), **filters).tokens)
        distribution = definition(scores, **filters)
        assert distribution[token] > 0
    else:
        distribution = np.eye(1, len(logits), token)[0]

    if params.logprobs == "raw":
        raw = np.where(np.isnan(logits), -np.inf, logits)
        return Status.OK, token, log_softmax(raw) if raw.max() > -np.inf else raw
    with np.errstate(divide="ignore"):
        return Status.OK, token, np.log(distribution)


class DecoderModel:
    """Has the methods of `Decoder` that the state machine calls, for NumPy arrays and lists."""

    def __init__(self, batch_size, *, vocab_size, max_length, top_logprobs, pad_id, token_bytes):
        self.batch_size, self.vocab_size, self.max_length = batch_size, vocab_size, max_length
        self.top_count, self.pad_id = top_logprobs, pad_id
        self.token_bytes = Pieces(token_bytes)
        self.requests = {}

    def start(self, slot, prompt, params, output_ids=()):
        output = list(output_ids)
        logprobs = [np.nan if params.logprobs else 0] * len(output)
        self.requests[slot] = Request(list(prompt), params, output, logprobs, [{}] * len(output))

    def start_many(self, slots, prompts, params):
        for arguments in zip(slots, prompts, params, strict=True):
            self.start(*arguments)

    def cancel(self, slot):
        if request := self.requests.get(slot):
            request.finish_reason = request.finish_reason or "cancelled"
            request.listed_as_finished = False

    def edit(self, logits, slots, bitmask):
        edited = logits.astype(np.float32)
        for row, each in self._running(slots):
            arguments = each.params, each.prompt, each.output, edited[row]
            mask = None if bitmask is None else bitmask[row]
            edited[row] = edit(*arguments, mask, self.token_bytes)[0]
        return edited

    def step(self, logits, slots, bitmask, tokens):
        given, tokens = tokens, np.full(len(slots), self.pad_id, np.int64)
        for row, request in self._running(slots):
            mask = None if bitmask is None else bitmask[row]
            token = self._step(request, logits[row], mask, -1 if given is None else given[row])
            if token is not None:
                tokens[row] = token
        return tokens

    def verify(self, logits, drafts, slots, bitmask, offsets=None):
        rows, n = drafts.shape
        tokens, counts = np.full((rows, n + 1), self.pad_id, np.int64), np.zeros(rows, np.int32)
        for row, request in self._running(slots):
            index = row if offsets is None else slice(offsets[row], offsets[row + 1])
            for j, position in enumerate(logits[index]):
                token = self._step(
                    request, position, None if bitmask is None else bitmask[index][j]
                )
                if token is not None:
                    tokens[row, j], counts[row] = token, j + 1
                if request.finish_reason or j == n or token != drafts[row, j]:
                    break
        return tokens, counts

    def draft(self, logits, drafts, slots, bitmask):
        tokens = np.full(len(slots), -1, np.int64)
        for row, request in self._running(slots):
            output = list(request.output)
            for token in drafts[row].tolist():
                output.append(token)
                if not 0 <= token < self.vocab_size or self._finish_reason(request, output):
                    break
            else:
                mask = None if bitmask is None else bitmask[row]
                arguments = request.params, request.prompt, output, logits[row], mask
                token = draw(*arguments, self.token_bytes)[1]
                tokens[row] = -1 if token is None else token
        return tokens

    def lookup(self, n, slots, min_match, max_match):
        drafts = np.full((len(slots), n), -1, np.int64)
        for row, request in self._running(slots):
            history = request.prompt + request.output
            matches = [
                (length, len(history[end : end + n]), end)
                for length in range(min_match, max_match + 1)
                for end in range(length, len(history))
                if history[end - length : end] == history[-length:]
            ]
            for j, token in enumerate(history[max(matches)[2] :][:n] if matches else []):
                if not 0 <= token < self.vocab_size:
                    break
                drafts[row, j] = token
        return drafts

    def done(self):
        return all(request.finish_reason for request in self.requests.values())

    def finished(self):
        items = sorted(self.requests.items())
        return [slot for slot, each in items if each.finish_reason and each.listed_as_finished]

    def result(self, slot):
        request = self.requests[slot]
        logprobs = request.logprobs if request.params.logprobs else None
        top = request.top_logprobs if request.params.logprobs and self.top_count else None
        ending = request.finish_reason, request.status
        return Completion(request.output, *ending, logprobs, top, self._text(request))

    @property
    def state(self):
        shape = self.batch_size, self.max_length
        state = SimpleNamespace(
            tokens=np.full(shape, self.pad_id),
            logprobs=np.zeros(shape),
            lengths=np.zeros(self.batch_size, int),
            last_tokens=np.full(self.batch_size, self.pad_id),
            history=np.full(shape, self.pad_id),
            prompt_lengths=np.zeros(self.batch_size, int),
            running=np.zeros(self.batch_size, bool),
        )
        for slot, request in self.requests.items():
            length = state.lengths[slot] = len(request.output)
            state.tokens[slot, :length] = request.output
            state.logprobs[slot, :length] = request.logprobs
            state.last_tokens[slot] = [self.pad_id, *request.prompt, *request.output][-1]
            state.prompt_lengths[slot] = len(request.prompt)
            state.history[slot, : len(request.prompt) + length] = request.prompt + request.output
            state.running[slot] = not request.finish_reason
        return state

    def _running(self, slots):
        """The row and the request of each of `slots` that is running."""
        requests = enumerate(map(self.requests.get, slots))
        return [(row, each) for row, each in requests if each and not each.finish_reason]

    def _step(self, request, logits, bitmask, given=-1):
        """Appends a token and returns it, or fails the request and returns None."""
        params = request.params
        request.status, token, logs = draw(
            params, request.prompt, request.output, logits, bitmask, self.token_bytes, given
        )
        if token is None:
            request.finish_reason = "error" if request.status else "stop"
            request.has_no_last_token = True
            return None
        best = np.argsort(-logs, kind="stable")[: self.top_count]
        request.output.append(token)
        request.logprobs.append(logs[token] if params.logprobs else 0)
        request.top_logprobs.append({each: logs[each] for each in best if logs[each] > -np.inf})
        request.finish_reason = self._finish_reason(request, request.output)
        return token

    def _finish_reason(self, request, output):
        params = request.params
        if output[-1] in params.end_ids:
            return "end"
        seen = follow_thinking(params, request.prompt, output, self.token_bytes)[1]
        stops = any(ends_with(seen, sequence) for sequence in params.stop_sequences)
        stops |= self._stop_string_start(params, seen) is not None
        if stops and len(output) >= params.min_new_tokens:
            return "stop"
        full = len(request.prompt) + len(output) == self.max_length
        return "length" if full or len(output) == params.max_new_tokens else None

    def _bytes(self, params, tokens):
        return b"".join(self.token_bytes.get(t, b"") for t in tokens if t not in params.end_ids)

    def _stop_string_start(self, params, output):
        """The offset in the output's bytes of the stop string that its last token completes."""
        data = self._bytes(params, output)
        for end in range(len(self._bytes(params, output[:-1])) + 1, len(data) + 1):
            stops = [each.encode() for each in params.stop_strings]
            if lengths := [len(stop) for stop in stops if data[:end].endswith(stop)]:
                return end - max(lengths)
        return None

    def _text(self, request):
        params, output = request.params, request.output
        seen = follow_thinking(params, request.prompt, output, self.token_bytes)[1]
        matched, cut = self._bytes(params, seen), 0  # `cut` counts the bytes to drop from the end.
        if request.finish_reason == "stop" and not request.has_no_last_token:
            cut = len(matched) - len(matched[: self._stop_string_start(params, seen)])
        elif not request.finish_reason:
            # A running request holds back what may yet become a stop string.
            stops = [each.encode() for each in params.stop_strings]
            held = [n for stop in stops for n in range(len(stop)) if matched.endswith(stop[:n])]
            cut = max(held, default=0)
        hidden = self.token_bytes.special if params.skip_special_tokens else ()
        owned = [(token, byte) for token in output for byte in self._bytes(params, [token])]
        data = bytes(byte for token, byte in owned[: len(owned) - cut] if token not in hidden)
        decoder = codecs.getincrementaldecoder("utf-8")("replace")
        return decoder.decode(data, final=bool(request.finish_reason))

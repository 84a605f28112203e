"""Ctrl-C at any line of a call leaves each request as it was before, or as it would be after."""

import itertools
import sys
from pathlib import Path

import numpy as np
import pytest

import cupydecode
from cupydecode import BeamParams, BeamSearch, Decoder, SamplingParams

from ..support.backends import require
from ..support.graphs import synchronize

LOGITS = np.random.default_rng(0).normal(size=(4, 2, 6))


def interrupted(call, line, folders=("/_decoder/", "/_beam_search/", "/_requests/"), returns=False):
    """Runs `call` with a KeyboardInterrupt at the nth line that it executes in `folders`.

    Returns whether it got that far. With `returns`, each function's return counts as a line too,
    except that of the function that `call` calls directly.
    """
    lines = itertools.count()

    def trace(frame, event, _):
        if not any(part in frame.f_code.co_filename for part in folders):
            return None
        ends = returns and event == "return" and frame.f_back.f_code is not call.__code__
        if (event == "line" or ends) and next(lines) == line:
            raise KeyboardInterrupt
        return trace

    before = sys.gettrace()
    sys.settrace(trace)
    try:
        call()
    except KeyboardInterrupt:
        return True
    finally:
        sys.settrace(before)
    return False


def new_decoder(backend):
    decoder = Decoder(2, vocab_size=6, max_length=8, max_drafts=1, like=backend.like)
    params = SamplingParams(seed=1, presence_penalty=1, max_new_tokens=3, logprobs="raw")
    return decoder, params, SamplingParams(seed=2, no_repeat_ngram_size=1, max_new_tokens=2)


def new_search(backend):
    search = BeamSearch(2, beam_width=2, vocab_size=6, max_length=8, like=backend.like)
    return search, BeamParams(end_ids=[0, 3], max_new_tokens=3), BeamParams(max_new_tokens=2)


@pytest.mark.parametrize("make", [new_decoder, new_search])
@pytest.mark.parametrize(
    ("name", "method"),
    [("numpy", "start"), ("numpy", "step"), ("numpy", "cancel"), ("emulator", "start")],
)
def test_an_interrupted_call_is_atomic(make, name, method):
    backend = require(name)
    logits = backend.put(LOGITS)

    def outcome(attempt):
        owner, first, second = make(backend)
        owner.start_many([0, 1], [[1], [2]], first)
        owner.step(logits[0])
        call = {
            "start": lambda: owner.start(0, [4], second),
            "step": lambda: owner.step(logits[1]),
            "cancel": lambda: owner.cancel(0),
        }[method]
        raised = attempt(call)
        for rows in logits[1:]:
            owner.step(rows)
        return raised, (owner.result(0), owner.result(1), owner.finished())

    allowed = outcome(lambda call: None)[1], outcome(lambda call: call())[1]
    assert allowed[0] != allowed[1]
    for line in itertools.count(0, 1 if name == "numpy" else 7):
        raised, found = outcome(lambda call, line=line: interrupted(call, line))
        assert found in allowed, line
        if not raised:
            break
    assert line > 5


# Slot 0 writes "é" twice, in halves. Slot 1 resumes inside an "é", and ends at a stop string.
TOKEN_BYTES = [b"\xc3", b"\xa9", b"a", b"b"]
TOKENS_BY_STEP = np.array([[0, 1], [1, 2], [0, 2], [1, 3]])


@pytest.mark.parametrize("wait", [False, True])
@pytest.mark.parametrize("steps", [1, 2, 4])
def test_an_interrupted_poll_loses_and_repeats_nothing(backend, wait, steps):
    decoder = Decoder(2, vocab_size=4, max_length=8, token_bytes=TOKEN_BYTES, like=backend.like)
    plain = SamplingParams(temperature=0, max_new_tokens=4, logprobs="raw")
    stopping = SamplingParams(temperature=0, stop_strings="ab")
    logits = backend.put(np.eye(4)[TOKENS_BY_STEP])
    package = [str(Path(cupydecode.__file__).parent)]

    def poll():
        updates.extend(decoder.poll(wait=wait))

    def wait_for_readback():
        """Lets poll's copy to the host finish, so that each attempt runs the same lines."""
        if backend.name in ("cupy", "torch_cuda"):
            synchronize()

    for line in itertools.count(-1):  # The first pass is not interrupted, and loads the kernels.
        updates = []
        decoder.start_many([0, 1], [[2], [2]], [plain, stopping], output_ids=[[], [0]])
        for step, rows in enumerate(logits, 1):
            decoder.step(rows)
            if step == steps:
                if not wait and backend.runs_kernels:
                    poll()  # This starts the copy that the next poll reads.
                    wait_for_readback()
                raised = interrupted(poll, line, package, returns=True)
                wait_for_readback()
            poll()
            wait_for_readback()
        updates += decoder.poll(wait=True)
        for slot, text, reason in [(0, "éé", "length"), (1, "éa", "stop")]:
            own = [each for each in updates if each.slot == slot]
            tokens = [n for each in own for n in each.tokens]
            assert tokens == TOKENS_BY_STEP[:, slot].tolist(), line
            assert "".join(each.text for each in own) == text, line
            assert [each.finish_reason for each in own] == [None] * (len(own) - 1) + [reason], line
        assert sum(len(each.logprobs or ()) for each in updates) == 4, line
        if line >= 0 and not raised:
            break
    assert line > 60  # Only a poll that returns updates runs this many lines.


def test_a_start_drops_what_an_interrupted_poll_had_read(backend):
    decoder = Decoder(1, vocab_size=4, max_length=8, token_bytes=TOKEN_BYTES, like=backend.like)
    logits, params = backend.put(np.eye(4)[:, None]), SamplingParams(temperature=0)
    decoder.poll(wait=True)
    for line in itertools.count():
        decoder.start(0, [2], params)
        decoder.step(logits[0])
        raised = interrupted(lambda: decoder.poll(wait=True), line)
        decoder.start(0, [2], params)
        decoder.step(logits[3])
        assert [(each.tokens, each.text) for each in decoder.poll(wait=True)] == [([3], "b")], line
        if not raised:
            break

"""Ctrl-C at any line of a call leaves each request as it was before, or as it would be after."""

import itertools
import sys

import numpy as np
import pytest

from cupydecode import BeamParams, BeamSearch, Decoder, SamplingParams

from .backends import require

LOGITS = np.random.default_rng(0).normal(size=(4, 2, 6))


def interrupted(call, line):
    """Raises at the nth line that the package runs outside the reference. False if it has fewer."""
    lines = itertools.count()

    def trace(frame, event, _):
        file = frame.f_code.co_filename
        if not any(part in file for part in ("/_decoder/", "/_beam_search/", "/_slots/")):
            return None
        if event == "line" and next(lines) == line:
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


def decoder(backend):
    made = Decoder(2, vocab_size=6, max_length=8, max_drafts=1, like=backend.like)
    params = SamplingParams(seed=1, presence_penalty=1, max_new_tokens=3, logprobs="raw")
    return made, params, SamplingParams(seed=2, no_repeat_ngram_size=1, max_new_tokens=2)


def search(backend):
    made = BeamSearch(2, beam_width=2, vocab_size=6, max_length=8, like=backend.like)
    return made, BeamParams(end_ids=[0, 3], max_new_tokens=3), BeamParams(max_new_tokens=2)


@pytest.mark.parametrize("kind", [decoder, search])
@pytest.mark.parametrize(
    ("name", "method"),
    [("numpy", "start"), ("numpy", "step"), ("numpy", "cancel"), ("emulator", "start")],
)
def test_a_call_happens_wholly_or_not_at_all(kind, name, method):
    backend = require(name)
    logits = backend.put(LOGITS)

    def outcome(attempt):
        slots, first, second = kind(backend)
        slots.start_many([0, 1], [[1], [2]], first)
        slots.step(logits[0])
        call = {
            "start": lambda: slots.start(0, [4], second),
            "step": lambda: slots.step(logits[1]),
            "cancel": lambda: slots.cancel(0),
        }[method]
        raised = attempt(call)
        for rows in logits[1:]:
            slots.step(rows)
        return raised, (slots.result(0), slots.result(1), slots.finished())

    allowed = outcome(lambda call: None)[1], outcome(lambda call: call())[1]
    assert allowed[0] != allowed[1]
    for line in itertools.count(0, 1 if name == "numpy" else 7):
        raised, found = outcome(lambda call, line=line: interrupted(call, line))
        assert found in allowed, line
        if not raised:
            break
    assert line > 5

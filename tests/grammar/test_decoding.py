"""Requests with a grammar. tests/decoder/test_decoder_machine.py mixes them with other rules."""

import functools
import json
import re

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from cupydecode import Decoder, Grammar, SamplingParams, Status
from cupydecode._grammar import Matcher

from ..support.decoding import complete, greedy, one_hot_logits, while_capturing
from ..support.graphs import capture
from .schemas import SCHEMAS

pytest.importorskip("llguidance")
jsonschema = pytest.importorskip("jsonschema")

LONGER = [b'{"', b"1}", b"}x", "北".encode(), b"\x8c\x97", b'":', b"name", b"true", b'",', b"  "]
PIECES = [*(bytes([byte]) for byte in range(256)), *LONGER, b"", b"", b""]
SIZE = len(PIECES)
ENDS = [SIZE - 2, SIZE - 1]
LETTERS = [b"", b"1", b"2", b"3", b"4", b"5", b"6", b"7", b"<", b">"]


def decoder_for(backend, slots=1, pieces=PIECES, **options):
    options = {"vocab_size": len(pieces), "max_length": 400, "max_drafts": 3} | options
    return Decoder(slots, token_bytes=pieces, pad_id=-1, like=backend.like, **options)


def allowed_after(backend, grammar, pieces, **fields):
    """The pieces that may follow, read from the filtered logprobs of flat logits."""
    decoder = decoder_for(backend, top_logprobs=128)
    params = SamplingParams(grammar=grammar, end_ids=ENDS, logprobs="filtered", **fields)
    decoder.start(0, [], params, output_ids=[PIECES.index(each) for each in pieces])
    decoder.step(backend.put(np.arange(SIZE)[None] / SIZE))
    return {
        token if token in ENDS else PIECES[token] for token in decoder.result(0).top_logprobs[-1]
    }


def test_end_ids_come_only_after_the_string(backend):
    string = Grammar.json({"type": "string"})
    assert allowed_after(backend, string, [b'"']).isdisjoint([*ENDS, b""])
    assert allowed_after(backend, string, [b'"', b'"']) == {*ENDS}


def test_a_token_may_span_two_terminals(backend):
    assert b'{"' in allowed_after(backend, Grammar.json(), [])
    allowed = allowed_after(backend, Grammar.json(), [b'{"', b'":', b"1"])
    assert b"1}" in allowed and b"}x" not in allowed


def test_a_character_may_be_one_token_or_several(backend):
    grammar = Grammar.json({"type": "string", "maxLength": 1})
    assert {"北".encode(), b"\xe5"} <= allowed_after(backend, grammar, [b'"'])
    for pieces in (["北".encode()], [b"\xe5", b"\x8c\x97"]):
        assert allowed_after(backend, grammar, [b'"', *pieces]) <= {b'"', b'",'}


def test_min_new_tokens_yields_only_if_nothing_else_can_follow(backend):
    grammar = Grammar.regex("ab?")
    assert allowed_after(backend, grammar, [b"a"], min_new_tokens=9) == {b"b"}
    assert allowed_after(backend, grammar, [b"a", b"b"], min_new_tokens=9) == {*ENDS}


def test_a_model_that_prefers_spaces_still_ends(backend):
    logits = np.zeros((60, SIZE))
    logits[:, [ord(" "), ord("}")]] = 2, 1
    result = complete(backend, logits, greedy(grammar=Grammar.json()), token_bytes=PIECES)
    assert (result.text, result.finish_reason) == ("{" + " " * 20 + "}", "stop")


@given(seed=st.integers(0, 2**32), drafts=st.integers(0, 3), has_ends=st.booleans())
@settings(max_examples=settings().max_examples // 10)
def test_random_logits_give_valid_json(backend, seed, drafts, has_ends):
    rng, rows = np.random.default_rng(seed), len(SCHEMAS) + 1
    decoder = decoder_for(backend, rows, max_length=999)
    common = {"end_ids": ENDS * has_ends, "seed": seed}
    params = [SamplingParams(grammar=Grammar.json(each), **common) for each in SCHEMAS.values()]
    decoder.start_many(range(rows), [[1]] * rows, [*params, SamplingParams(max_new_tokens=9)])
    texts = [""] * rows
    while not decoder.done():
        logits = backend.put(rng.normal(0, 2, (rows, drafts + 1, SIZE)), np.float32)
        if drafts:
            decoder.verify(logits, decoder.lookup(drafts, min_match=1))
        else:
            decoder.step(logits)
        for update in decoder.poll(wait=True):
            texts[update.slot] += update.text
    for slot, schema in enumerate(SCHEMAS.values()):
        result = decoder.result(slot)
        assert (result.text, result.finish_reason) == (texts[slot], ["stop", "end"][has_ends])
        jsonschema.validate(json.loads(result.text), schema)


@pytest.mark.parametrize(
    ("prompt", "wanted", "expected"),
    [
        ([8], [1, 0, 9, 5, 5, 5], [1, 1, 9, 3, 4, 0]),
        ([], [8, 1, 9, 5, 5, 5], [8, 1, 9, 3, 4, 0]),
        ([], [3, 8, 8, 8], [3, 4, 0]),
        ([8, 9], [5, 5, 5], [3, 4, 0]),
    ],
)
def test_the_grammar_starts_after_thinking(backend, prompt, wanted, expected):
    params = greedy(grammar=Grammar.choice(["34"]), end_ids=0, thinking_start=8, thinking_end=9)
    logits = one_hot_logits(wanted) + np.arange(10) * 0.01 * (np.arange(10) == 1)
    assert complete(backend, logits, params, prompt, token_bytes=LETTERS).tokens == expected


def test_an_opener_in_the_grammars_text_opens_nothing(backend):
    fields = {"thinking_start": 8, "thinking_end": 9, "thinking_budget": 0}
    params = greedy(grammar=Grammar.choice(["3<4"]), **fields)
    assert complete(backend, one_hot_logits([3] * 5), params, token_bytes=LETTERS).text == "3<4"


def test_thinking_ends_inside_a_draft(backend):
    decoder = decoder_for(backend, pieces=LETTERS)
    decoder.start(0, [8], greedy(grammar=Grammar.choice(["34"]), thinking_start=8, thinking_end=9))
    tokens, _ = decoder.verify(backend.put(one_hot_logits([1, 9, 5, 5])[None]), [[1, 9, 5]])
    assert backend.get(tokens).tolist() == [[1, 9, 3, -1]]


@pytest.mark.parametrize("drafts", [[], [-1, 1], [1, 10, 1], [2**40], [1, 5, 1], [1, 0, 1]])
def test_drafts_that_the_grammar_cannot_take(backend, drafts):
    decoder = decoder_for(backend, pieces=LETTERS)
    decoder.start(0, [], greedy(grammar=Grammar.regex("1+2|112+"), max_new_tokens=5))
    logits = backend.put(one_hot_logits([5] * (len(drafts) + 1))[None])
    while not decoder.done():
        decoder.verify(logits, np.array([drafts], np.int64))
    assert decoder.result(0).text == "11111"


def test_a_failure_ends_its_own_request_only(backend):
    decoder, grammar = decoder_for(backend, 3, LETTERS), Grammar.regex("12a|333")
    params = [greedy(grammar=grammar, forced_tokens={n: 1}) for n in (0, 1, 9)]
    decoder.start_many(range(3), [[]] * 3, params)
    while not decoder.done():
        decoder.step(backend.put(one_hot_logits([3] * 3)))
    results = [
        (each.text, each.finish_reason, each.status) for each in map(decoder.result, range(3))
    ]
    failed = "error", Status.GRAMMAR_FAILED
    assert results == [("12", *failed), ("31", *failed), ("333", "stop", Status.OK)]


def test_a_text_that_passes_llguidances_limits_is_an_error(backend, monkeypatch):
    monkeypatch.setattr("cupydecode._grammar.parsers._MAX_ITEMS", 200)
    words = " | ".join(f"w{n}" for n in range(250))
    rules = "".join(f'w{n}: "2" "{n}"\n' for n in range(250))
    params = greedy(grammar=Grammar.lark(f'start: "1" "1" ({words})?\n{rules}'), end_ids=0)
    result = complete(backend, one_hot_logits([0] * 4), params, token_bytes=LETTERS)
    assert (result.finish_reason, result.status) == ("error", Status.GRAMMAR_FAILED)


def test_a_request_that_overloads_the_lexer_harms_no_other(backend, monkeypatch):
    """Each new run of 1s and 2s takes a state of the lexer, which copies of a parser share."""
    library = pytest.importorskip("llguidance")
    limits = functools.partial(library.LLParserLimits, max_lexer_states=60)
    monkeypatch.setattr(library, "LLParserLimits", limits)
    grammar = Grammar.regex("1[12]*1[12]{12}3|(67)*")
    decoder = Decoder(2, vocab_size=10, max_length=99, token_bytes=LETTERS, like=backend.like)
    logits = backend.put([[0, 9, 9] + [-99] * 7, [0] * 6 + [9, 9, 0, 0]], np.float32)
    for seed in range(2):
        decoder.start_many([0, 1], [[], []], SamplingParams(grammar=grammar, seed=seed, top_k=2))
        decoder.step(logits, tokens=[1, 6])
        for _ in range(59):
            decoder.step(logits)
        assert decoder.result(0).status == Status.GRAMMAR_FAILED
        assert (decoder.result(1).text, decoder.result(1).finish_reason) == ("67" * 30, None)


def test_a_long_output_can_be_resumed(backend):
    """Each character takes a new state of the lexer, which is too much work for one call."""
    params = greedy(grammar=Grammar.regex("[12]*1[12]{100}3"))
    decoder = decoder_for(backend, pieces=LETTERS, max_length=20_001)
    decoder.start(0, [], params, output_ids=np.random.default_rng(0).integers(1, 3, 20_000))
    assert backend.get(decoder.step(backend.put([[0, 0, 1.0] + [0] * 7]))).tolist() == [2]


def test_a_large_batch_in_which_one_request_is_given_a_wrong_token(backend):
    decoder, logits = decoder_for(backend, 50, LETTERS), backend.put(np.zeros((50, 10)))
    params = [SamplingParams(grammar=Grammar.regex(r"(\d)(12|34)5"), seed=n) for n in range(50)]
    decoder.start_many(range(50), [[]] * 50, params)
    for tokens in ([-1] * 50, [9] + [-1] * 49, *[None] * 3):
        decoder.step(logits, tokens=tokens)
    results = [decoder.result(slot) for slot in range(50)]
    assert results[0].status == Status.GRAMMAR_FAILED
    assert {(each.text[1:], each.finish_reason) for each in results[1:]} == {
        *(("125", "stop"), ("345", "stop"))
    }


def test_a_bad_start_changes_nothing(backend):
    decoder, params = decoder_for(backend, 2, LETTERS), greedy(grammar=Grammar.regex("123"))
    decoder.start(0, [], params)
    with pytest.raises(ValueError, match=r"request 1: output_ids\[1\] is 3, which the grammar"):
        decoder.start_many([0, 1], [[], []], params, output_ids=[[1, 2], [1, 3]])
    assert backend.get(decoder.step(backend.put(np.zeros((2, 10))))).tolist() == [1, -1]
    with pytest.raises(ValueError, match=r"grammar needs a Decoder .* token_bytes"):
        Decoder(1, vocab_size=10, max_length=8, like=backend.like).start(0, [], params)
    with pytest.raises(ValueError, match="after thinking needs both"):
        SamplingParams(grammar=params.grammar, thinking_end=9)


@pytest.mark.parametrize("failing_call", range(6))
def test_an_interrupted_step_can_be_repeated(backend, monkeypatch, failing_call):
    def interrupted(matcher, keep, more):
        replace(matcher, keep, more)
        if next(calls, None) == failing_call:
            matcher._taken, matcher._is_sound = 0, False
            raise KeyboardInterrupt

    decoder, replace, calls = decoder_for(backend, 1, LETTERS), Matcher.replace, iter(range(6))
    decoder.start(0, [], greedy(grammar=Grammar.regex("1234567")))
    monkeypatch.setattr(Matcher, "replace", interrupted)
    with pytest.raises(KeyboardInterrupt):
        while True:
            decoder.verify(backend.put(np.zeros((1, 3, 10))), [[1, 2]])
    while not decoder.done():
        decoder.verify(backend.put(np.zeros((1, 3, 10))), [[1, 2]])
    assert decoder.result(0).text == "1234567"


def recorded(device, call):
    """Returns what replays `call`. The emulator has no graphs, so it acts as if it captured."""
    if device.name == "emulator":
        return lambda: while_capturing(device, call)
    call()
    return capture(device, call)[1]


def test_a_replay_needs_fresh_masks(device):
    decoder, logits = decoder_for(device, 3, LETTERS), device.put(one_hot_logits([5] * 3))
    replay = recorded(device, lambda: decoder.step(logits))
    params = greedy(grammar=Grammar.regex("1234"))
    decoder.start_many(range(3), [[]] * 3, [params, params, greedy(max_new_tokens=4)])
    for slots in ([0, 1], [1, 0], [0], [0, 1], [0, 1]):
        decoder.prepare_masks(slots=slots)
        decoder.prepare_masks(slots=slots)
        replay()
    results = [(each.text, each.status) for each in map(decoder.result, range(3))]
    assert results == [("1234", Status.OK), ("12", Status.STALE_MASK), ("5555", Status.OK)]
    decoder.start(0, [], params)
    decoder.prepare_masks()
    decoder.start(0, [], params)
    replay()
    assert decoder.result(0).status == Status.STALE_MASK
    with pytest.raises(RuntimeError, match="capture"):
        while_capturing(device, decoder.prepare_masks)


def test_a_replay_needs_masks_for_its_own_drafts(device):
    decoder, logits = decoder_for(device, 2, LETTERS), device.put(np.zeros((2, 3, 10)))
    drafts = device.put([[1, 2], [1, 2]])
    replay = recorded(device, lambda: decoder.verify(logits, drafts))
    decoder.start_many([0, 1], [[]] * 2, greedy(grammar=Grammar.regex("1[23]4")))
    decoder.prepare_masks([[1, 2], [1, 3]])
    replay()
    results = [(each.text, each.status) for each in map(decoder.result, range(2))]
    assert results == [("124", Status.OK), ("12", Status.STALE_MASK)]


def test_drafts_that_change_after_lookup_are_accepted_up_to_the_change(device):
    decoder, logits = decoder_for(device, 1, LETTERS), device.put(np.zeros((1, 3, 10)))
    drafts = device.put([[0, 0]])
    replay = recorded(device, lambda: decoder.verify(logits, drafts))
    decoder.start(0, [7, 1, 3, 5, 7], greedy(grammar=Grammar.regex("1[23]4")))
    decoder.prepare_masks(decoder.lookup(2, min_match=1, out=drafts))
    drafts[0, 1] = 2
    replay()
    assert (decoder.result(0).text, decoder.result(0).finish_reason) == ("12", None)
    while not decoder.done():
        decoder.step(logits[:, 0])
    assert decoder.result(0).text == "124"


@pytest.mark.parametrize("call", ["step", "edit", "verify", "replay"])
def test_masks_are_made_while_the_model_runs(gpu, call):
    decoder, logits = decoder_for(gpu, 1, LETTERS), gpu.put(np.zeros((1, 3, 10)))
    replay = recorded(gpu, lambda: decoder.step(logits[:, 0]))
    decoder.start(0, [1], greedy(grammar=Grammar.regex("(12){9}")))
    place = gpu.place  # For torch, this waits for the GPU.
    filler = place.zeros((2**27,), "float32")
    for step in range(5):
        drafts = decoder.lookup(2, min_match=1)
        for _ in range(200):  # This stands for a forward pass.
            filler += 1
        forward = place.event()
        if call == "replay":
            decoder.prepare_masks()
            replay()
        elif call == "verify":
            decoder.verify(logits, drafts)
        elif call == "edit":
            decoder.step(logits[:, 0], tokens=decoder.edit(logits[:, 0]).argmax(1))
        else:
            decoder.step(logits[:, 0])
        assert step < 2 or not forward.is_done()  # The first calls may load their kernels.
    assert decoder.result(0).text.startswith("12121")


def test_a_captured_loop_with_drafts_equals_plain_steps(device):
    def run(step):
        params = [SamplingParams(grammar=Grammar.regex(pattern), seed=n) for n in range(3)]
        decoder.start_many(range(4), [[0]] * 4, [*params, SamplingParams(seed=3, max_new_tokens=9)])
        while not decoder.done():
            step()
        return [decoder.result(slot) for slot in range(4)]

    def speculate():
        decoder.lookup(3, min_match=1, out=drafts)
        decoder.prepare_masks(drafts)
        verify()
        counts.append(int(device.get(out[1]).max()))

    pattern, counts = r"(1(23){1,3}4){6}", []
    decoder, logits = decoder_for(device, 4, LETTERS), device.put(np.zeros((4, 4, 10)))
    drafts = device.put(np.zeros((4, 3), np.int64))
    out = device.put(np.zeros((4, 4), np.int64)), device.put(np.zeros(4, np.int32))
    verify = recorded(device, lambda: decoder.verify(logits, drafts, out=out))
    results = run(speculate)
    assert results == run(lambda: decoder.step(logits[:, 0])) and max(counts) > 2
    assert all(re.fullmatch(pattern, each.text) for each in results[:3])

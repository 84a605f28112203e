"""Bitmasks that the caller makes with llguidance, in plain steps and under speculation."""

import re

import numpy as np
import pytest

from cupydecode import Decoder, SamplingParams

llguidance = pytest.importorskip("llguidance")
masks = pytest.importorskip("llguidance.numpy")

PATTERN = r'\{"[a-c]{1,4}":[0-9]{2,3}\}'
END, SIZE, SLOTS = 260, 261, range(3)


class Tokenizer:
    tokens = (*(bytes([byte]) for byte in range(256)), b'{"', b'":', b"42", b"ab", b"<end>")
    eos_token_id, bos_token_id, special_token_ids = END, None, (END,)

    def __call__(self, text):
        return list(text)


def started(backend):
    tokenizer = llguidance.LLTokenizer(llguidance.TokenizerWrapper(Tokenizer()))
    grammar = llguidance.LLMatcher.grammar_from_regex(PATTERN)
    options = {"vocab_size": SIZE, "max_length": 20, "max_drafts": 3, "pad_id": -1}
    decoder = Decoder(len(SLOTS), token_bytes=Tokenizer.tokens, like=backend.like, **options)
    decoder.start_many(SLOTS, [[]] * 3, [SamplingParams(seed=n, end_ids=END) for n in SLOTS])
    return decoder, [llguidance.LLMatcher(tokenizer, grammar) for _ in SLOTS]


def bitmask_for(matchers):
    bitmask = masks.allocate_token_bitmask(len(matchers), SIZE)
    for row, matcher in enumerate(matchers):
        masks.fill_next_token_bitmask(matcher, bitmask, row)
    return bitmask


def consume(matchers, tokens):
    for matcher, own in zip(matchers, tokens.tolist(), strict=True):
        assert matcher.consume_tokens([token for token in own if token not in (-1, END)])


def results_of_plain_steps(backend):
    decoder, matchers = started(backend)
    logits = backend.put(np.zeros((3, SIZE)))
    while not decoder.done():
        tokens = decoder.step(logits, bitmask=backend.put(bitmask_for(matchers)))
        consume(matchers, backend.get(tokens)[:, None])
    return [decoder.result(slot) for slot in SLOTS]


def test_steps_yield_text_in_the_grammar(backend):
    for result in results_of_plain_steps(backend):
        assert result.finish_reason == "end" and re.fullmatch(PATTERN, result.text)


def test_speculation_yields_the_same_text(backend):
    decoder, matchers = started(backend)
    rng, logits, accepted_counts = np.random.default_rng(0), backend.put(np.zeros((3, 4, SIZE))), []
    while not decoder.done():
        draft_matchers = [matcher.deep_copy() for matcher in matchers]
        drafts, bitmasks = np.zeros((3, 3), np.int64), [bitmask_for(draft_matchers)]
        for j in range(3):
            draft_logits = backend.put(rng.normal(0, 1, (3, SIZE)))
            token = decoder.draft(draft_logits, drafts[:, :j], bitmask=backend.put(bitmasks[j]))
            drafts[:, j] = backend.get(token)
            consume(draft_matchers, drafts[:, j : j + 1])
            bitmasks.append(bitmask_for(draft_matchers))
        tokens, counts = decoder.verify(logits, drafts, bitmask=backend.put(np.stack(bitmasks, 1)))
        consume(matchers, backend.get(tokens))
        accepted_counts += backend.get(counts).tolist()
    assert [decoder.result(slot) for slot in SLOTS] == results_of_plain_steps(backend)
    assert max(accepted_counts) > 1 and 1 in accepted_counts

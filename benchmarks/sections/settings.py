"""The options that requests really carry, against one read of the logits."""

from __future__ import annotations

from collections.abc import Iterator

from .. import cases
from ..cases import Case, probabilities, sample, step
from ..inputs import PROMPT_LENGTH, VOCAB
from ..results import Cell, Table

_TOPS = {"top_k": 50, "top_p": 0.9}
_TOP_P = {"top_p": 0.9}
_RAW = {"logprobs": "raw", "top_logprobs": 5}
_FILTERED = {"logprobs": "filtered"}
_PENALTY = {"repetition_penalty": 1.1}
_LONG = {"prompt_length": 32_768}

_DRAWS = (
    Case("sample, raw logprobs, 10 tokens allowed", sample, _TOPS | _RAW, allowed=10),
    Case("sample, raw logprobs, half allowed", sample, _TOPS | _RAW, allowed=VOCAB // 2),
    Case("sample, filtered logprobs", sample, _TOPS | _FILTERED),
    Case("sample, top-p alone, filtered logprobs", sample, _TOP_P | _FILTERED),
    Case("sample, top-k 512, filtered logprobs", sample, _TOP_P | _FILTERED | {"top_k": 512}),
    Case("sample, top-k 1,000", sample, _TOP_P | {"top_k": 1000}),
    Case("step, no rule", step, _TOPS),
    Case("step, a slot map", step, _TOPS | {"slots": True}),
    Case("step, raw logprobs, a penalty", step, _TOPS | _RAW | _PENALTY),
    Case("step, raw logprobs, a ban", step, _TOPS | _RAW | {"bad_words": [[0]]}),
    Case("step, stop strings", step, _TOPS | {"stop_strings": ["\nUser:", "</answer>"]}),
    Case("step, 1,000 allowed ids", step, _TOPS | {"allowed_ids": range(0, 100_000, 100)}),
    Case("step, 32k prompt, a penalty", step, _TOPS | _PENALTY, **_LONG),
    Case("step, 32k prompt, a penalty, top-p alone", step, _TOP_P | _PENALTY, **_LONG),
    Case(
        "step, 32k prompt, a penalty and a bias",
        step,
        _TOPS | _PENALTY | {"logit_bias": {1000: 2.0}},
        **_LONG,
    ),
    Case("step, 32k prompt, 3-gram blocking", step, _TOPS | {"no_repeat_ngram_size": 3}, **_LONG),
)
_DISTRIBUTIONS = (
    Case("probabilities", probabilities, _TOPS),
    Case("probabilities, top-p alone", probabilities, _TOP_P),
    Case("probabilities, no filter", probabilities, {}),
)


def table() -> Table:
    return Table(
        "Settings",
        f"V = {VOCAB:,}, recorded bfloat16 logits. The yardstick is the floor. Unless the row says "
        f"otherwise, top-k is 50, top-p is 0.9 and a prompt has {PROMPT_LENGTH} tokens. Raw "
        "logprobs come with the best 5 tokens.",
    )


def cells(peers: bool) -> Iterator[Cell]:
    yield from cases.cells(_DRAWS, (7, 4.5, 2.2))
    yield from cases.cells(_DISTRIBUTIONS, (6, 5, 4))

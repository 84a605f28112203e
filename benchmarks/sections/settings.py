"""Common request options, compared with one read of the logits."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

from .. import cases
from ..cases import Caller, Case, probabilities, sample, step
from ..inputs import PROMPT_LENGTH, VOCAB
from ..results import Cell, Table

_TOP_P = {"top_p": 0.9}
_TOP_K_TOP_P = {"top_k": 50, "top_p": 0.9}
_RAW = {"logprobs": "raw", "top_logprobs": 5}
_FILTERED = {"logprobs": "filtered"}
_PENALTY = {"repetition_penalty": 1.1}
_HEADLINE = _TOP_K_TOP_P | _PENALTY | {"frequency_penalty": 0.1, "logprobs": "raw"}
_DRY = {"dry_multiplier": 0.8}
_LONG = {"prompt_length": 32_768}


def _case(caller: Caller, options: dict[str, Any], others: str = "", **inputs: int) -> Case:
    """A case whose name states its filters. `others` describes the rest of its settings."""
    labels = {"top_k": "top-k", "top_p": "top-p"}
    filters = [f"{label} {options[name]:,}" for name, label in labels.items() if name in options]
    settings = ", ".join(filter(None, [*filters, others])) or "no filter"
    return Case(f"{caller.__name__}: {settings}", caller, options, **inputs)


_DRAWS = (
    _case(sample, _TOP_K_TOP_P | _RAW, "5 raw top logprobs, 10 tokens allowed", allowed=10),
    _case(sample, _TOP_K_TOP_P | _RAW, "5 raw top logprobs, half allowed", allowed=VOCAB // 2),
    _case(sample, _TOP_K_TOP_P | _FILTERED, "filtered logprobs"),
    _case(sample, _TOP_P | _FILTERED, "filtered logprobs"),
    _case(sample, _TOP_P | _FILTERED | {"top_k": 512}, "filtered logprobs"),
    _case(sample, _TOP_P | {"top_k": 1000}),
    _case(step, _TOP_K_TOP_P),
    _case(step, _TOP_K_TOP_P | {"slots": True}, "a slots array"),
    _case(step, _TOP_K_TOP_P | _RAW | _PENALTY, "5 raw top logprobs, a penalty"),
    _case(step, _TOP_K_TOP_P | _RAW | {"bad_words": [[0]]}, "5 raw top logprobs, a banned id"),
    _case(step, _TOP_K_TOP_P | {"stop_strings": ["\nUser:", "</answer>"]}, "stop strings"),
    _case(step, _TOP_K_TOP_P | {"allowed_ids": range(0, 100_000, 100)}, "1,000 allowed ids"),
    _case(step, _TOP_K_TOP_P | _PENALTY, "32k prompt, a penalty", **_LONG),
    _case(step, _TOP_P | _PENALTY, "32k prompt, a penalty", **_LONG),
    _case(
        step,
        _TOP_K_TOP_P | _PENALTY | {"logit_bias": {1000: 2.0}},
        "32k prompt, a penalty, a bias",
        **_LONG,
    ),
    _case(step, _TOP_K_TOP_P | {"no_repeat_ngram_size": 3}, "32k prompt, 3-gram blocking", **_LONG),
)
_WINDOWS_AND_DRY = tuple(
    _case(step, options, f"4k prompt, {name}", prompt_length=4096)
    for options, name in [
        (_HEADLINE, "two penalties, raw logprob"),
        (_HEADLINE | {"penalty_window": 64}, "the same with a window of 64"),
        (_HEADLINE | {"penalty_window": 4096}, "the same with a window of 4,096"),
        (_HEADLINE | _DRY, "the same with DRY"),
        (_HEADLINE | _DRY | {"penalty_window": 64}, "the same with DRY and a window of 64"),
        (_TOP_P | _DRY, "DRY"),
    ]
)
_DISTRIBUTIONS = (
    _case(probabilities, _TOP_K_TOP_P),
    _case(probabilities, _TOP_P),
    _case(probabilities, {}),
)


def table() -> Table:
    return Table(
        "Settings",
        f"V = {VOCAB:,}, recorded bfloat16 logits. The yardstick is the floor. Each row names all "
        "of its filters. The penalty is a repetition penalty of 1.1, and a prompt has "
        f"{PROMPT_LENGTH} tokens unless the row says 4k or 32k.",
    )


def cells(peers: bool) -> Iterator[Cell]:
    yield from cases.cells(_DRAWS, (7, 4.5, 2.2))
    yield from cases.cells(_WINDOWS_AND_DRY, (8.4, 6.2, 3.4))
    yield from cases.cells(_DISTRIBUTIONS, (6, 5, 4))

"""Other libraries' ways to score a token in each row. The logprob is their first result."""

from __future__ import annotations

import functools
import sys
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ..measure import summary

Scorer = Callable[[Tensor, Tensor], tuple[Tensor, ...]]


def scorers(entropy: bool, top: int) -> dict[str, Scorer]:
    """Each library's function for a logprob: alone, with the entropy, or with a rank and top n."""
    plain = _ranked(top) if top else _with_entropy if entropy else _logprob
    found: dict[str, Scorer] = {"compiled torch": torch.compile(plain, dynamic=False)}
    if not top and (trl := _load("trl.kernels", "selective_log_softmax_and_entropy")):
        found["TRL"] = trl
    if not (top or entropy) and _load(*_LIGER):
        found["Liger"] = _liger
    return found


def _logprob(logits: Tensor, tokens: Tensor) -> tuple[Tensor, ...]:
    return (logits.gather(1, tokens[:, None])[:, 0] - logits.float().logsumexp(1),)


def _with_entropy(logits: Tensor, tokens: Tensor) -> tuple[Tensor, ...]:
    logs = logits.float().log_softmax(1)
    return logs.gather(1, tokens[:, None])[:, 0], -(logs.exp() * logs).sum(1)


@functools.cache
def _ranked(top: int) -> Scorer:
    def ranked(logits: Tensor, tokens: Tensor) -> tuple[Tensor, ...]:
        total, picked = logits.float().logsumexp(1, keepdim=True), logits.gather(1, tokens[:, None])
        best = logits.topk(top)
        return (picked - total)[:, 0], (logits > picked).sum(1), best.indices, best.values - total

    return ranked


_LIGER = "liger_kernel.ops.grpo_loss", "fused_selective_log_softmax"


def _liger(logits: Tensor, tokens: Tensor) -> tuple[Tensor, ...]:
    # Liger expects a sequence with one more position, whose logits it never reads.
    longer = logits.as_strided((len(logits) + 1, logits.shape[1]), logits.stride())[None]
    return (_load(*_LIGER)(longer, tokens[None], 1.0)[0],)


@functools.cache
def _load(module: str, name: str) -> Any:
    try:
        return getattr(__import__(module, fromlist=[name]), name)
    except Exception as error:  # A broken installation can raise anything.
        print(f"{module} is left out: {summary(error)}", file=sys.stderr)
        return None

"""Helpers for models that cannot be copied, or that round too much for their tokens to be equal."""

from unittest import mock

from ..support.models import torch
from .compare import DICT, _replay, generate, hf, no_fallback


def plain_in_place(model, run=generate, **options):
    """Runs transformers' own loop on the very model, and leaves its graphs as they are."""
    fields = next(vars(each) for each in model.modules() if "_cupydecode" in vars(each))
    with mock.patch.dict(fields, {_replay.snapshot.DISPATCHER: None}):
        return run(model, **options)


def forced_logits(model):
    """Returns the logits of each step, along tokens that do not depend on them."""

    def force(ids, scores):
        return torch.full_like(scores, -1e9).index_fill_(1, ids.new_tensor(ids.shape[1] + 3), 0)

    output = generate(model, **DICT, output_logits=True, logits_processor=[force])
    return torch.stack(output.logits)


def distance(logits, expected):
    """Returns the error of the worst step, as a share of that step's logits."""
    return ((logits - expected).norm(dim=(1, 2)) / expected.norm(dim=(1, 2))).max().item()


def replayed_logits(model, tolerance=1e-4):
    """Checks that a graph gives plain generate's logits, and returns them."""
    with no_fallback():
        logits = forced_logits(model)
    assert hf.info(model).graph
    assert distance(logits, plain_in_place(model, forced_logits)) < tolerance
    return logits

"""Compare a call among the ranks, before they exchange arrays whose sizes follow from it.

No rank can tell alone that it is the odd one, and gloo ends a process that is sent too many bytes.
"""

import hashlib
import json
import weakref
from typing import Any

import torch
import torch.distributed as dist

from .._runtime import view

Facts = dict[str, Any]  # What must be the same on every rank, under the names that errors use.
WIDTH = "shard's width"

_LONGEST_ERROR = 300  # In characters. JSON may turn each into 12 bytes.
_FACTS_BYTES = 8192
_compared_on_gpu: weakref.WeakSet[Any] = weakref.WeakSet()


def compare(group: Any, facts: Facts, error: Exception | None, tensor: Any) -> None:
    """Raise ValueError if the ranks' facts differ, or if only other ranks met an error.

    A group that cannot exchange CPU tensors uses the device of `tensor`. That waits for the GPU, so
    it is done only until a call has passed, and not at all if `tensor` is None.
    """
    if group is None or group.size() == 1 or group in _compared_on_gpu:
        return
    on_cpu = "cpu:" in dist.get_backend_config(group)
    if not on_cpu:
        if tensor is None:
            return
        view(tensor, "shard").place.refuse_capture("a group's first call waits for the GPU")
    device = "cpu" if on_cpu else tensor.device
    message = None if error is None else str(error)[:_LONGEST_ERROR]
    mine = json.dumps([facts, message]).encode()
    if len(set(_gather(group, hashlib.blake2b(mine, digest_size=8).digest(), device))) > 1:
        gathered = _gather(group, mine.ljust(_FACTS_BYTES), device)
        all_facts, errors = zip(*map(json.loads, gathered), strict=True)
        _explain(all_facts, errors, failed=error is not None)
    if not on_cpu and error is None:
        _compared_on_gpu.add(group)


def _gather(group: Any, data: bytes, device: Any) -> list[bytes]:
    mine = torch.frombuffer(bytearray(data), dtype=torch.uint8).to(device)
    gathered = mine.repeat(group.size(), 1)
    dist.all_gather_into_tensor(gathered.view(-1), mine, group)
    return [row.tobytes() for row in gathered.cpu().numpy()]


def _explain(facts: tuple[Facts, ...], errors: tuple[str | None, ...], failed: bool) -> None:
    """Raises what the ranks disagree on. It may return on a rank that has an error of its own."""
    for name in facts[0]:
        if not all(name in each for each in facts):  # A rank failed before it knew this.
            break
        values = [each[name] for each in facts]
        if values.count(values[0]) < len(values):
            advice = "; pad the last ones and cut the padding with vocab_size, or pass a DTensor"
            raise ValueError(
                f"{name} must be the same on every rank, got {values}{advice * (name == WIDTH)}"
            )
    if not failed:
        rank = next(rank for rank, error in enumerate(errors) if error is not None)
        raise ValueError(f"rank {rank} refused its arguments: {errors[rank]}")

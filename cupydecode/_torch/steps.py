"""The traceable forms, and the custom ops, of the methods that advance a Decoder or a BeamSearch.

Each op declares that it changes the state that users can read. That keeps a step whose result is
unused, and orders it among other steps and among reads of that state. `edit` changes nothing, but
needs that order too.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from .._requests.slots import BY_HANDLE, out_pair
from .arguments import copy_to_out, integers, mask


def decoder_step(
    self: Any,
    logits: Tensor,
    *,
    tokens: Any = None,
    slots: Any = None,
    bitmask: Any = None,
    out: Any = None,
) -> Any:
    rows = [integers(each, logits) for each in (slots, tokens)]
    return copy_to_out(_step_op(*_common(self, logits, bitmask), *rows), out, "out")


def decoder_edit(
    self: Any, logits: Tensor, *, slots: Any = None, bitmask: Any = None, out: Any = None
) -> Any:
    edited = _edit_op(*_common(self, logits, bitmask), integers(slots, logits), self._vocab_size)
    return copy_to_out(edited, out, "out")


def decoder_verify(
    self: Any,
    logits: Tensor,
    drafts: Any,
    *,
    slots: Any = None,
    offsets: Any = None,
    bitmask: Any = None,
    out: Any = None,
) -> Any:
    rows = [integers(each, logits) for each in (slots, drafts, offsets)]
    return _pair(_verify_op(*_common(self, logits, bitmask), *rows), out, "tokens, counts")


def beam_step(self: Any, logits: Tensor, *, bitmask: Any = None, out: Any = None) -> Any:
    results = _beam_op(*_common(self, logits, bitmask), self._batch_size * self._width)
    return _pair(results, out, "tokens, parents")


def _common(owner: Any, logits: Tensor, bitmask: Any) -> tuple[Any, ...]:
    return owner._public_arrays, owner._handle, logits.detach(), mask(bitmask, logits)


def _pair(results: Any, out: Any, names: str) -> tuple[Tensor, Tensor]:
    first, second = (None, None) if out is None else out_pair(out, names)
    return copy_to_out(results[0], first, "out[0]"), copy_to_out(results[1], second, "out[1]")


def _op(name: str, signature: str, call: Callable[..., Any], fake: Callable[..., Any]) -> Any:
    """`call` takes (object, logits, bitmask, *rest), and `fake` takes (logits, *rest)."""

    def run(state: list[Tensor], handle: int, *arguments: Any) -> Any:
        owner = BY_HANDLE[handle]
        # A compiled graph may pass a copy of a state array, and expect the original to stay as it
        # was. Inductor seldom does. The kernels know only the original's address, so the call runs
        # on that with the copy's values, and both are put right afterwards.
        pairs = zip(owner._public_arrays, state, strict=True)
        copies = [
            (own, given, own.clone()) for own, given in pairs if own.data_ptr() != given.data_ptr()
        ]
        for own, given, _ in copies:
            own.copy_(given)
        try:
            return call(owner, *arguments)
        finally:
            for own, given, before in copies:
                given.copy_(own)
                own.copy_(before)

    schema = f"(Tensor(a!)[] state, SymInt handle, Tensor logits, Tensor? bitmask, {signature}"
    op = torch.library.custom_op(f"cupydecode::{name}", run, mutates_args=["state"], schema=schema)
    op.register_fake(lambda _, __, logits, ___, *rest: fake(logits, *rest))
    return op


def _fake_verify(logits: Tensor, _: Any, drafts: Tensor, __: Any) -> tuple[Tensor, Tensor]:
    rows, positions = drafts.shape[0], drafts.shape[-1] + 1
    tokens = logits.new_empty((rows, positions), dtype=torch.int64)
    return tokens, logits.new_empty(rows, dtype=torch.int32)


_step_op = _op(
    "decoder_step",
    "Tensor? slots, Tensor? tokens) -> Tensor",
    lambda decoder, logits, bitmask, slots, tokens: decoder.step(
        logits, tokens=tokens, slots=slots, bitmask=bitmask
    ),
    lambda logits, *_: logits.new_empty(logits.shape[0], dtype=torch.int64),
)
_edit_op = _op(
    "decoder_edit",
    "Tensor? slots, SymInt vocab_size) -> Tensor",
    lambda decoder, logits, bitmask, slots, _: decoder.edit(logits, slots=slots, bitmask=bitmask),
    lambda logits, _, size: logits.new_empty((logits.shape[0], size), dtype=torch.float32),
)
_verify_op = _op(
    "decoder_verify",
    "Tensor? slots, Tensor drafts, Tensor? offsets) -> (Tensor, Tensor)",
    lambda decoder, logits, bitmask, slots, drafts, offsets: decoder.verify(
        logits, drafts, slots=slots, offsets=offsets, bitmask=bitmask
    ),
    _fake_verify,
)
_beam_op = _op(
    "beam_step",
    "SymInt beams) -> (Tensor, Tensor)",
    lambda search, logits, bitmask, _: search.step(logits, bitmask=bitmask),
    lambda logits, beams: tuple(logits.new_empty(beams, dtype=torch.int64) for _ in range(2)),
)

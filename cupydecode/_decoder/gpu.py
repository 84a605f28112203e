"""`Decoder` on a GPU: the host side of kernels/decoder/state.cuh."""

from __future__ import annotations

import functools

import numpy as np
from numpy.typing import NDArray

from .._constants import DIRECT_COUNT, LOGPROB_MODES, MAX_PHRASE_IDS
from .._filters import Filters
from .._params import SamplingParams
from .._runtime import Kernel, Launch, Packed, View, pack, planned
from .._scan import LOGIT_TYPES, count_mask_words, pack_filters, scan_grid
from .._slots.gpu import START_THREADS, DeviceMemory, cancel, joined, rule_store, upload_rules

_START = Kernel("decoder/start.cu", "decoder_start")
_STEP = Kernel("decoder/step.cu", "decoder_step", LOGIT_TYPES)


class GpuDecoder:
    """As `reference.decoder.NumpyDecoder`."""

    def __init__(
        self, arrays: dict[str, View], vocab_size: int, max_length: int, pad_id: int
    ) -> None:
        self._arrays, self._vocab_size = arrays, vocab_size
        self._memory = memory = DeviceMemory(arrays["finish"].place)
        slots, _, top_count = arrays["top_tokens"].shape
        own_ids, often_generated = max_length + MAX_PHRASE_IDS, _often_generated(max_length)
        self._state = pack(
            "DecoderState",
            store=rule_store(memory, slots, slots, vocab_size, own_ids, often_generated),
            requests=memory.structs(slots, "Request"),
            batch_size=slots,
            vocab_size=vocab_size,
            max_length=max_length,
            top_count=top_count,
            pad_id=pad_id,
            **arrays,
        )
        # Not a bound method: a reference cycle would hold the GPU memory until a collection.
        self.step = planned(functools.partial(_plan_step, self._state, vocab_size))

    def start(
        self, slot: int, prompt: NDArray[np.int32], params: SamplingParams, seed: int, max_new: int
    ) -> None:
        place = self._memory.place
        rules, upload = upload_rules(
            place,
            params,
            prompt,
            max_new,
            self._vocab_size,
            end_ids=params.end_ids,
            tail=joined(params.stop_sequences),
            frequency=params.frequency_penalty,
            presence=params.presence_penalty,
            own_entries=_often_generated(max_new),
        )
        filters = Filters(params.temperature, params.top_k, params.top_p, params.min_p)
        request = pack(
            "Request",
            rules=rules,
            seed=seed,
            filters=pack_filters(filters, self._vocab_size),
            logprobs=LOGPROB_MODES[params.logprobs],
        )
        _START.launch(
            place, 1, START_THREADS, state=self._state, request=request, upload=upload, slot=slot
        )

    def cancel(self, slot: int) -> None:
        cancel(self._arrays["finish"], self._arrays["running"], slot)


def _often_generated(length: int) -> int:
    """The most tokens whose counts can outgrow their marks."""
    return length // (DIRECT_COUNT + 1)


def _plan_step(
    state: Packed,
    vocab_size: int,
    logits: View,
    slots: View | None,
    bitmask: View | None,
    out: View,
) -> list[Launch]:
    grid = scan_grid(logits.place, logits.shape[0], vocab_size)
    arrays = {"logits": logits, "slots": slots, "bitmask": bitmask, "out": out}
    fields = {"state": state, "mask_words": count_mask_words(bitmask), "blocks": grid.cluster}
    return [Launch(_STEP, logits.place, grid, logits.dtype, fields | arrays, list(arrays))]

"""`Decoder` on a GPU: the host side of kernels/decoder/."""

import functools
from typing import Any

import numpy as np

from .._constants import (
    MAX_PHRASE_IDS,
    MAX_THINKING_IDS,
    MAX_UNRESOLVED_ROWS,
    MAX_WRAP_UP_IDS,
    SLAB,
)
from .._params import SamplingParams
from .._requests.gpu import (
    DeviceMemory,
    StartKernel,
    bitmap_words,
    cancel,
    rule_store,
)
from .._requests.requests import Request, Requests
from .._runtime import (
    Grid,
    Instance,
    Kernel,
    Launch,
    Packed,
    Plan,
    View,
    pack,
    pack_array,
    planned,
)
from .._runtime.scan import LOGIT_TYPES, count_mask_words, scan_grid
from .config import Config
from .dry import DryMemory
from .headers import most_large_counts, pack_copies, pack_requests
from .masks import MaskLoader
from .reporter import AsyncReporter
from .text import AUTOMATON_BYTES
from .token_bytes import TokenTable

_START = Kernel("decoder/start.cu", "decoder_start")
_STEP = Kernel("decoder/step.cu", "decoder_step", LOGIT_TYPES)
_EDIT = Kernel("decoder/edit.cu", "decoder_edit", LOGIT_TYPES)
_RESOLVE = Kernel("decoder/resolve_slots.cu", "resolve_slots")
_DRAW_AHEAD = Kernel("decoder/draw_ahead.cu", "draw_ahead", LOGIT_TYPES)
_ACCEPT = Kernel("decoder/accept.cu", "accept")
_LOOKUP = Kernel("decoder/lookup.cu", "lookup")

_RECORDS = "logprobs", "top_tokens", "top_logprobs"
_PENDING = -1
_EDIT_WARPS = 8
_THINKING_IDS = 2 * MAX_THINKING_IDS + MAX_WRAP_UP_IDS


class GpuDecoder:
    """The engine that launches kernels. `HostDecoder` has the same methods."""

    def __init__(self, arrays: dict[str, View], config: Config, later_arrays: list[View]) -> None:
        self._arrays, self._config = arrays, config
        self._memory = memory = DeviceMemory(arrays["finish"].place)
        slots, vocab_size, max_length = config[:3]
        self._claims = memory.numbers(slots, "int32")
        has_text, positions = config.token_bytes is not None, config.max_drafts + 1
        receipts = memory.zeros(slots, "uint64") if has_text else None
        self._dry = DryMemory(memory, config, later_arrays)
        self._state = state = pack(
            "DecoderState",
            store=rule_store(
                memory, slots, slots, vocab_size, max_length, most_large_counts(max_length)
            ),
            requests=memory.structs(slots, "Request"),
            stop_sequences=memory.numbers(slots * MAX_PHRASE_IDS, "int32"),
            thinking_markers=memory.numbers(slots * _THINKING_IDS, "int32"),
            automata=memory.numbers(slots * AUTOMATON_BYTES, "uint8") if has_text else None,
            grammars=pack(
                "GrammarStore",
                loaded=memory.structs(slots, "LoadedMasks") if has_text else None,
                positions=memory.structs(slots * positions, "MaskPosition") if has_text else None,
                receipts=receipts,
                position_count=positions,
            ),
            dry=self._dry.store,
            text=_token_bytes(memory, config.token_bytes),
            records=pack("LogprobArrays", **{name: arrays[name] for name in _RECORDS}),
            batch_size=slots,
            vocab_size=vocab_size,
            max_length=max_length,
            top_count=config.top_count,
            pad_id=config.pad_id,
            **{name: array for name, array in arrays.items() if name not in _RECORDS},
        )
        self._scratch = _scratch(memory, config)
        self._start = StartKernel(_START, memory.place, state)
        self.masks = MaskLoader(state, self._scratch, receipts, vocab_size)

    @functools.cached_property
    def reporter(self) -> AsyncReporter:
        config, some = self._config, self._arrays["finish"].array
        return AsyncReporter(self._memory.place, self._state, config.slots, config.top_count, some)

    def start(self, requests: Requests[SamplingParams]) -> None:
        self._dry.reserve([each.slot for each in requests.each if each.params.dry_multiplier])
        self._start(pack_requests(requests, self._config, self._dry.addresses), requests.ids)
        for request in requests.each:
            self.masks.start(request)

    def start_all(self, first: Request[SamplingParams], ids: Any, seeds: list[int]) -> None:
        """Starts a request like `first` in each slot. `ids` has their prompts, end to end."""
        self._start(pack_copies(first, self._config, seeds), ids)
        self.masks.requests.clear()

    def cancel(self, slot: int) -> None:
        cancel(self._arrays["finish"], self._arrays["running"], False, slot)
        self.masks.requests.pop(slot, None)

    def edit(self, logits: View, slots: View | None, bitmask: View | None, out: View) -> None:
        _edit(self._state, logits, slots and self._safe_slot_map(slots, out), bitmask, out)

    def step(
        self, logits: View, slots: View | None, bitmask: View | None, tokens: View | None, out: View
    ) -> None:
        slots = slots and self._safe_slot_map(slots, out)
        _step((self._state, self._config.vocab_size), logits, slots, bitmask, tokens, out)

    def verify(
        self,
        logits: View,
        drafts: View,
        slots: View | None,
        offsets: View | None,
        bitmask: View | None,
        tokens: View,
        counts: View,
    ) -> None:
        slots = slots and self._safe_slot_map(slots, tokens, counts)
        constants = self._state, self._scratch, self._config.vocab_size
        _verify(constants, logits, bitmask, drafts, slots, offsets, tokens, counts)

    def draft(
        self, logits: View, drafts: View | None, slots: View | None, bitmask: View | None, out: View
    ) -> None:
        slots = slots and self._safe_slot_map(slots, out)
        constants = self._state, self._scratch, self._config.vocab_size
        _verify(constants, logits, bitmask, drafts, slots, None, out, None)

    def lookup(self, min_match: int, max_match: int, slots: View | None, out: View) -> None:
        constants = self._state, self._config.max_length, min_match, max_match
        _lookup(constants, slots and self._safe_slot_map(slots, out), out)

    def _safe_slot_map(self, slots: View, *written: View) -> View:
        """The slot map, or a copy without repeated slots.

        The copy is needed if the call overwrites the map, or if the map is too long for the step's
        own kernel to look for repeats.
        """
        (rows,) = slots.shape
        if rows <= MAX_UNRESOLVED_ROWS and not any(map(slots.overlaps, written)):
            return slots
        place = written[0].place
        out = place.new_array((rows,), "int32", "slots")
        sizes: dict[str, Any] = {"rows": rows, "batch_size": self._config.slots}
        _RESOLVE.launch(place, 1, 1024, slots=slots, out=out, claims=self._claims, **sizes)
        return out


def _token_bytes(memory: DeviceMemory, given: TokenTable | None) -> Packed:
    if given is None:
        return pack("TokenBytes", starts=None, bytes=None)
    table = given.with_special
    starts = np.cumsum([0, *map(len, table)], dtype=np.int32)
    data = np.frombuffer(b"".join(table), np.uint8)
    upload = memory.place.upload
    return pack("TokenBytes", starts=memory.keep(upload(starts)), bytes=memory.keep(upload(data)))


def _scratch(memory: DeviceMemory, config: Config) -> Packed:
    positions = config.max_drafts + 1
    cells = config.slots * positions
    return pack(
        "VerifyScratch",
        outcomes=memory.keep(memory.place.full((cells,), "int32", _PENDING)),
        records=pack(
            "LogprobArrays",
            logprobs=memory.numbers(cells, "float32"),
            top_tokens=memory.numbers(cells * config.top_count, "int32"),
            top_logprobs=memory.numbers(cells * config.top_count, "float32"),
        ),
        allowed=memory.numbers((cells - config.slots) * bitmap_words(config.vocab_size), "uint32"),
        positions=positions,
    )


@planned
def _edit(state: Packed, logits: View, slots: View | None, bitmask: View | None, out: View) -> Plan:
    rows, vocab_size = out.shape
    grid = Grid(rows * -(-vocab_size // (_EDIT_WARPS * SLAB)), 32 * _EDIT_WARPS)
    arrays = {"logits": logits, "slots": slots, "bitmask": bitmask, "out": out}
    fields = {"state": state, "mask_words": count_mask_words(bitmask), "rows": rows}
    return [Launch(_EDIT, logits.place, grid, logits.dtype, fields | arrays, list(arrays))]


@planned
def _step(
    constants: tuple[Packed, int],
    logits: View,
    slots: View | None,
    bitmask: View | None,
    tokens: View | None,
    out: View,
) -> Plan:
    state, vocab_size = constants
    grid = scan_grid(logits.place, logits.shape[0], vocab_size)
    arrays = {"logits": logits, "slots": slots, "bitmask": bitmask, "tokens": tokens, "out": out}
    fields = {"state": state, "mask_words": count_mask_words(bitmask), "blocks": grid.cluster}
    fields["has_tokens"] = tokens is not None
    return [Launch(_STEP, logits.place, grid, logits.dtype, fields | arrays, list(arrays))]


@planned
def _verify(
    constants: tuple[Packed, Packed, int],
    logits: View,
    bitmask: View | None,
    drafts: View | None,
    slots: View | None,
    offsets: View | None,
    tokens: View,
    counts: View | None,
) -> Plan:
    """Plans `verify`, or `draft` if `counts` is None."""
    state, scratch, vocab_size = constants
    gpu, rows, draft_count = logits.place, tokens.shape[0], drafts.shape[1] if drafts else 0

    def by_position(array: View | None) -> Packed | None:
        if array is None:
            return None
        *leading, step = array.strides
        return pack_array(array, tuple(leading[::-1]) if counts else (0, *leading), step)

    grid = scan_grid(gpu, rows * (draft_count + 1 if counts else 1), vocab_size)
    arrays = {"logits": by_position(logits), "bitmask": by_position(bitmask), "drafts": drafts}
    arrays |= {"slots": slots, "offsets": offsets, "tokens": tokens, "counts": counts}
    fields: dict[str, Any] = {
        "state": state,
        "scratch": scratch,
        **arrays,
        "rows": rows,
        "draft_count": draft_count,
        "ragged_rows": logits.shape[0],
        "mask_words": count_mask_words(bitmask),
        "blocks": grid.cluster,
        "drafting": counts is None,
    }
    draw = Launch(_DRAW_AHEAD, gpu, grid, logits.dtype, fields, list(arrays))
    return (
        [draw, Launch(_ACCEPT, gpu, Grid(rows, 256), "", fields, list(arrays))]
        if counts
        else [draw]
    )


@planned
def _lookup(constants: tuple[Packed, int, int, int], slots: View | None, out: View) -> Plan:
    (state, max_length, min_match, max_match), (rows, count) = constants, out.shape
    arrays = {"slots": slots, "out": out}
    fields = {"state": state, "count": count, "min_match": min_match, "max_match": max_match}
    grid = Grid(rows, 512 if max_length > 2048 else 128)
    return [Launch(_LOOKUP, out.place, grid, "", fields | arrays, list(arrays))]


def sampling_kernels(dtype: str) -> list[Instance]:
    """Lists what a loop of plain steps launches."""
    return [(_STEP, dtype), (_START, "")]

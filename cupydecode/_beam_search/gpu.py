"""`BeamSearch` on a GPU: the host side of kernels/beam/state.cuh."""

from typing import Any

from .._constants import EarlyStopping, Normalize
from .._params import BeamParams
from .._requests.gpu import DeviceMemory, RequestUpload, StartKernel, cancel, float_bits, rule_store
from .._requests.requests import Requests
from .._runtime import Grid, Instance, Kernel, Launch, Packed, Plan, View, pack, planned, view
from .._runtime.scan import LOGIT_TYPES, count_mask_words, count_tiles, scan_grid
from ..reference.beam_search import length_divisors
from .hypotheses import BeamHypotheses
from .trie import TokenTrie

_START = Kernel("beam/start.cu", "beam_start")
_SCAN = Kernel("beam/scan.cu", "beam_scan", LOGIT_TYPES)
_SELECT = Kernel("beam/select.cu", "beam_select", LOGIT_TYPES)
_RESULTS = Kernel("beam/results.cu", "beam_results")


class GpuBeamSearch:
    """The engine that launches kernels. `HostBeamSearch` has the same methods."""

    def __init__(
        self,
        hypotheses: BeamHypotheses,
        arrays: dict[str, View],
        beam_width: int,
        vocab_size: int,
        max_length: int,
        pad_id: int,
        trie: TokenTrie | None,
    ) -> None:
        slots, _, max_new = hypotheses.log_probs.shape
        rows = slots * beam_width
        tiles = rows * count_tiles(vocab_size)
        self._pool = hypotheses.slice(0, slots)  # Keeps the memory if the caller releases it.
        self._finish = arrays["finish"]
        self._memory = memory = DeviceMemory(self._finish.place)
        self._vocab_size, self._has_trie = vocab_size, trie is not None
        self._threads = _threads(beam_width)

        nodes: dict[str, View | None] = {"tokens": None, "first_child": None}
        if trie is not None:
            nodes["tokens"] = memory.keep(memory.place.upload(trie._tokens))
            nodes["first_child"] = memory.keep(memory.place.upload(trie._first_child))
        self._state = pack(
            "BeamState",
            store=rule_store(memory, slots, rows, vocab_size, max_length, 0),
            pool=self._pool._packed(),
            trie=pack("Trie", **nodes),
            searches=memory.structs(slots, "BeamRequest"),
            length_divisors=memory.numbers(slots * max_new, "float32"),
            order=memory.zeros(rows, "int32"),
            beams=memory.structs(rows, "Beam"),
            normalisers=memory.structs(rows, "Normaliser"),
            tokens=memory.numbers(2 * rows * max_new, "int32"),
            logprobs=memory.numbers(2 * rows * max_new, "float32"),
            peaks=_peaks(memory, tiles),
            unfinished_peaks=_peaks(memory, tiles),
            share_list=memory.numbers(32 * tiles, "uint32"),
            width=beam_width,
            vocab_size=vocab_size,
            max_new=max_new,
            pad_id=pad_id,
            **arrays,
        )
        self._start = StartKernel(_START, memory.place, self._state)
        self._constants = self._state, slots, vocab_size

    def start(self, requests: Requests[BeamParams]) -> None:
        upload = RequestUpload(self._vocab_size)
        for request in requests.each:
            params = request.params
            stopping = EarlyStopping.PRESENT_LENGTH
            if params.early_stopping is True:
                stopping = EarlyStopping.AT_ONCE
            elif params.early_stopping == "never" and params.length_penalty > 0:
                stopping = EarlyStopping.FULL_LENGTH
            divisors = length_divisors(params.length_penalty, request.max_new)
            header = pack(
                "BeamHeader",
                vars(params),  # A field that is named after a parameter gets its value from here.
                common=upload.shared_header(request, with_end_ids=not self._has_trie),
                own_lists_offset=upload.lists(float_bits(divisors)),
                early_stopping=stopping,
                normalize=Normalize[params.normalize.upper()],
            )
            upload.headers.append(header.data)
        self._start(upload, requests.ids)

    def step(self, logits: View, bitmask: View | None, tokens: View, parents: View) -> None:
        _step(self._constants, logits, bitmask, tokens, parents)

    def cancel(self, slot: int) -> None:
        cancel(self._finish, view(self._pool.is_done, "is_done"), True, slot)

    def results(self, first_slot: int, count: int, out: dict[str, View]) -> None:
        columns = out["tokens"].shape[-1]
        fields: dict[str, Any] = {"first_slot": first_slot, "columns": columns, **out}
        _RESULTS.launch(self._memory.place, count, self._threads, state=self._state, **fields)


def _peaks(memory: DeviceMemory, tiles: int) -> Packed:
    return pack(
        "Peaks", shares=memory.numbers(32 * tiles, "uint32"), tiles=memory.numbers(tiles, "uint32")
    )


def _threads(beam_width: int) -> int:
    """The block size of the kernels that give a block to each request and a thread to each beam."""
    return 512 if beam_width <= 128 else 1024


@planned
def _step(
    constants: tuple[Packed, int, int],
    logits: View,
    bitmask: View | None,
    tokens: View,
    parents: View,
) -> Plan:
    (state, slots, vocab_size), (rows,) = constants, tokens.shape
    scan, select = scan_grid(logits.place, rows, vocab_size), Grid(slots, _threads(rows // slots))
    arrays = {"logits": logits, "bitmask": bitmask, "tokens": tokens, "parents": parents}
    fields = {
        "state": state,
        "mask_words": count_mask_words(bitmask),
        "blocks": scan.cluster,
        "logits_per_beam": logits.shape[0] == rows,
    }
    return [
        Launch(kernel, logits.place, grid, logits.dtype, fields | arrays, list(arrays))
        for kernel, grid in ((_SCAN, scan), (_SELECT, select))
    ]


def search_kernels(dtype: str) -> list[Instance]:
    """Lists what a whole search launches."""
    return [(_SELECT, dtype), (_SCAN, dtype), (_START, ""), (_RESULTS, "")]

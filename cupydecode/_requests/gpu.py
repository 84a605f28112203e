"""The host side of kernels/rules/, which the GPU engines of `Decoder` and `BeamSearch` share."""

import array
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from .._constants import CHUNK, ID_BITS, MAX_BIASED_IDS, MAX_END_IDS, MAX_PHRASE_IDS, SLAB
from .._params import Params
from .._runtime import Grid, Kernel, Launch, Packed, Place, View, layout_of, pack, view
from .requests import Request

_START_THREADS = 512
_CANCEL = Kernel("rules/cancel.cu", "cancel")
_SAFE_PENALTY = 1e30  # A penalty or bias below this cannot turn a logit into NaN.


class DeviceMemory:
    """Allocates an engine's private arrays, and keeps them alive."""

    def __init__(self, place: Place) -> None:
        self.place = place
        self._arrays: list[View] = []

    def keep(self, array: Any) -> View:
        self._arrays.append(view(array, "state"))
        return self._arrays[-1]

    def numbers(self, count: int, dtype: str) -> View:
        return self.keep(self.place.empty((count,), dtype))

    def zeros(self, count: int, dtype: str) -> View:
        return self.keep(self.place.zeros((count,), dtype))

    def structs(self, count: int, type_name: str) -> View:
        return self.zeros(count * layout_of(type_name).size, "uint8")


def _table_capacity(vocab_size: int, entries: int) -> int:
    return min(vocab_size, entries) * 3 // 2 + 1


def bitmap_words(vocab_size: int) -> int:
    """How many 32-bit words a bitmap of bans has. It covers whole slabs."""
    return -(-vocab_size // SLAB) * SLAB // 32


def rule_store(
    memory: DeviceMemory, slots: int, rows: int, vocab_size: int, max_length: int, large_counts: int
) -> Packed:
    """`large_counts` is the most tokens whose counts may need an entry in a slot's hash table."""
    words = bitmap_words(vocab_size)
    id_capacity = -(-max_length // 4) * 4
    table_capacity = _table_capacity(vocab_size, MAX_BIASED_IDS + large_counts)
    return pack(
        "RuleStore",
        ids=memory.numbers(slots * id_capacity, "int32"),
        end_ids=memory.numbers(slots * MAX_END_IDS, "int32"),
        bad_words=memory.numbers(slots * MAX_PHRASE_IDS, "int32"),
        always_allowed=memory.numbers(slots * words, "uint32"),
        tables=memory.structs(slots * table_capacity, "HashEntry"),
        marks=memory.numbers(rows * words * 32 // CHUNK, "uint32"),
        marked_shares=memory.numbers(rows * words * 32 // SLAB, "uint32"),
        allowed=memory.numbers(rows * words, "uint32"),
        id_capacity=id_capacity,
        table_capacity=table_capacity,
        vocab_size=vocab_size,
        padded_vocab=words * 32,
    )


def flatten_sequences(sequences: Sequence[Sequence[int]]) -> list[int]:
    """Id sequences end to end, as `PhraseId` in kernels/rules/history.cuh reads them."""
    return [
        each for *first, last in sequences for each in (*first, ~(last | len(first) << ID_BITS))
    ]


class RequestUpload:
    """What one launch of a start kernel reads (kernels/rules/request_header.cuh), as one array."""

    def __init__(self, vocab_size: int) -> None:
        self._vocab_size = vocab_size
        self.headers: list[bytes] = []
        self.words = array.array("i")
        self._shared: dict[object, int] = {}  # The offsets of lists that requests may share.

    def lists(self, *lists: Sequence[int]) -> int:
        """Adds lists for a `ListReader`, and returns where they start."""
        start, words = len(self.words), self.words
        if not any(lists):
            words.frombytes(bytes(4 * len(lists)))
            return start
        for each in lists:
            words.append(len(each))
            words.extend(each)
        return start

    def shared_header(
        self,
        request: Request[Any],
        *,
        large_counts: int = 0,
        with_end_ids: bool = True,
    ) -> Packed:
        """The part of a request's header that `Decoder` and `BeamSearch` share."""
        params: Params = request.params
        frequency = getattr(params, "frequency_penalty", 0)  # Beams have none of these.
        presence, dry = getattr(params, "presence_penalty", 0), getattr(params, "dry_multiplier", 0)
        bias, repetition = params.logit_bias, params.repetition_penalty
        words, forced, allowed = params.bad_words, params.forced_tokens, params.allowed_ids
        end_ids = params.end_ids if with_end_ids else ()
        key = id(params) if words or forced or allowed or bias else end_ids
        if (lists_offset := self._shared.get(key)) is None:
            lists_offset = self._shared[key] = self.lists(
                end_ids,
                flatten_sequences([word for word in words if len(word) > 1]) if words else (),
                [word[0] for word in words if len(word) == 1] if words else (),
                allowed or (),
                [*forced, *forced.values()],
                [*bias, *float_bits(list(bias.values()))] if bias else (),
            )
        lowers = (
            1 <= repetition < _SAFE_PENALTY
            and 0 <= frequency < _SAFE_PENALTY
            and 0 <= presence < _SAFE_PENALTY
        )
        return pack(
            "RequestHeader",
            vars(params),  # A field that is named after a parameter gets its value from here.
            slot=request.slot,
            ids_offset=request.first,
            lists_offset=lists_offset,
            prompt_length=request.prompt_length,
            generated=len(request.output),
            max_new=request.max_new,
            table_capacity=_table_capacity(self._vocab_size, len(bias) + large_counts),
            frequency_penalty=frequency,
            presence_penalty=presence,
            may_raise_logits=not lowers
            or (bias and not all(-_SAFE_PENALTY < b <= 0 for b in bias.values())),
            marked=bias or frequency or presence or repetition != 1 or dry,
            has_allowed_ids=allowed is not None,
        )


class StartKernel:
    """Sends a `RequestUpload` and launches a start kernel on it, with a block for each request."""

    def __init__(self, kernel: Kernel, place: Place, state: Packed) -> None:
        upload = pack("Upload", headers=None, lists=None, ids=None)
        varying = "upload.headers", "upload.lists", "upload.ids"
        self._place = place
        self._launch = Launch(
            kernel, place, Grid(0, 0), "", {"state": state, "upload": upload}, varying
        )

    def __call__(self, upload: RequestUpload, ids: NDArray[np.int32]) -> None:
        headers, lists = b"".join(upload.headers), upload.words.tobytes()
        # This makes the total a multiple of a header's alignment.
        lists += bytes((len(lists) + ids.nbytes) % 8)
        sent = self._place.upload(np.frombuffer(b"".join([headers, lists, ids.data]), np.int32))
        start = self._place.address(sent)
        parts = start, start + len(headers), start + len(headers) + len(lists)
        self._launch.queue(Grid(len(upload.headers), _START_THREADS), parts)


def float_bits(values: Any) -> list[int]:
    return list(np.array(values, np.float32).view(np.int32).tolist())


def cancel(finish: View, flags: View, ended: bool, slot: int) -> None:
    """If the slot's request is running, cancels it and sets `flags[slot]` to `ended`."""
    _CANCEL.launch(
        finish.place, 1, 32, finish=finish, flags=flags, flag_if_cancelled=ended, slot=slot
    )

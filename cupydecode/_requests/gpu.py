"""The host side of kernels/rules/, which the GPU engines of `Decoder` and `BeamSearch` share."""

from __future__ import annotations

import array
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from .._constants import CHUNK, ID_BITS, MAX_BIASED_IDS, MAX_END_IDS, MAX_PHRASE_IDS, SLAB
from .._params.classes import Params
from .._runtime import Grid, Kernel, Launch, Packed, Place, View, pack, size_of, view
from .requests import Request

_START_THREADS = 512
_CANCEL = Kernel("rules/cancel.cu", "cancel")
_MILD = 1e30  # a fine below this cannot turn a logit into NaN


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
        return self.zeros(count * size_of(type_name), "uint8")


def _table_capacity(vocab_size: int, entries: int) -> int:
    return min(vocab_size, entries) * 3 // 2 + 1


def bitmap_words(vocab_size: int) -> int:
    """In a bitmap of bans, which covers whole slabs."""
    return -(-vocab_size // SLAB) * SLAB // 32


def rule_store(
    memory: DeviceMemory, slots: int, rows: int, vocab_size: int, max_length: int, counted: int
) -> Packed:
    """`counted` bounds the tokens with large counts."""
    words = bitmap_words(vocab_size)
    id_capacity = -(-max_length // 4) * 4
    table_capacity = _table_capacity(vocab_size, MAX_BIASED_IDS + counted)
    return pack(
        "RuleStore",
        ids=memory.numbers(slots * id_capacity, "int32"),
        end_ids=memory.numbers(slots * MAX_END_IDS, "int32"),
        bad_words=memory.numbers(slots * MAX_PHRASE_IDS, "int32"),
        permitted=memory.numbers(slots * words, "uint32"),
        tables=memory.structs(slots * table_capacity, "Entry"),
        marks=memory.numbers(rows * words * 32 // CHUNK, "uint32"),
        touched=memory.numbers(rows * words * 32 // SLAB, "uint32"),
        allowed=memory.numbers(rows * words, "uint32"),
        id_capacity=id_capacity,
        table_capacity=table_capacity,
        vocab_size=vocab_size,
        padded_vocab=words * 32,
    )


def joined(phrases: Sequence[Sequence[int]]) -> list[int]:
    """Phrases end to end, as `PhraseId` in kernels/rules/history.cuh reads them."""
    return [each for *first, last in phrases for each in (*first, ~(last | len(first) << ID_BITS))]


class Upload:
    """What one launch of a start kernel reads (kernels/rules/admission.cuh), as one array."""

    def __init__(self, vocab_size: int) -> None:
        self._vocab_size = vocab_size
        self.headers: list[bytes] = []
        self.words = array.array("i")
        self._shared: dict[object, int] = {}  # where the lists lie that requests may share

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

    def admission(
        self,
        request: Request[Any],
        *,
        frequency: float = 0,
        presence: float = 0,
        counted: int = 0,
        with_end_ids: bool = True,
    ) -> Packed:
        params: Params = request.params
        bias, repetition = params.logit_bias, params.repetition_penalty
        words, forced, allowed = params.bad_words, params.forced_tokens, params.allowed_ids
        end_ids = params.end_ids if with_end_ids else ()
        key = id(params) if words or forced or allowed or bias else end_ids
        if (lists_at := self._shared.get(key)) is None:
            lists_at = self._shared[key] = self.lists(
                end_ids,
                joined([word for word in words if len(word) > 1]) if words else (),
                [word[0] for word in words if len(word) == 1] if words else (),
                allowed or (),
                [*forced, *forced.values()],
                [*bias, *float_bits(list(bias.values()))] if bias else (),
            )
        lowers = 1 <= repetition < _MILD and 0 <= frequency < _MILD and 0 <= presence < _MILD
        return pack(
            "Admission",
            slot=request.slot,
            ids_at=request.first,
            lists_at=lists_at,
            prompt_length=request.prompt_length,
            generated=len(request.output),
            min_new_tokens=params.min_new_tokens,
            max_new=request.max_new,
            no_repeat_ngram_size=params.no_repeat_ngram_size,
            table_capacity=_table_capacity(self._vocab_size, len(bias) + counted),
            repetition_penalty=repetition,
            frequency_penalty=frequency,
            presence_penalty=presence,
            may_raise=not lowers or (bias and not all(-_MILD < b <= 0 for b in bias.values())),
            marked=bias or frequency or presence or repetition != 1,
            confined=allowed is not None,
        )

    def add(self, header: Packed) -> None:
        self.headers.append(header.data)


class Starter:
    """Sends an `Upload` and launches a start kernel on it, with a block for each request."""

    def __init__(self, kernel: Kernel, place: Place, state: Packed) -> None:
        upload = pack("Upload", headers=None, lists=None, ids=None)
        varying = "upload.headers", "upload.lists", "upload.ids"
        self._place = place
        self._launch = Launch(
            kernel, place, Grid(0, 0), "", {"state": state, "upload": upload}, varying
        )

    def __call__(self, upload: Upload, ids: NDArray[np.int32]) -> None:
        headers, lists = b"".join(upload.headers), upload.words.tobytes()
        lists += bytes((len(lists) + ids.nbytes) % 8)  # the whole is as aligned as a header
        sent = self._place.upload(np.frombuffer(b"".join([headers, lists, ids.data]), np.int32))
        start = self._place.address(sent)
        parts = start, start + len(headers), start + len(headers) + len(lists)
        self._launch.on(Grid(len(upload.headers), _START_THREADS), parts)


def float_bits(values: Any) -> list[int]:
    return list(np.array(values, np.float32).view(np.int32).tolist())


def cancel(finish: View, flags: View, ended: bool, slot: int) -> None:
    """`ended` is what the slot's flag becomes if its request was running."""
    _CANCEL.launch(finish.place, 1, 32, finish=finish, flags=flags, ended=ended, slot=slot)

"""The host side of kernels/rules/, which the GPU engines of `Decoder` and `BeamSearch` share."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from .._constants import (
    CHUNK,
    ID_BITS,
    MAX_BIASED_IDS,
    MAX_END_IDS,
    MAX_PHRASE_IDS,
    SLAB,
)
from .._params import Params
from .._runtime import Kernel, Packed, Place, View, pack, size_of, view

START_THREADS = 512
_CANCEL = Kernel("rules/cancel.cu", "cancel")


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

    def structs(self, count: int, type_name: str) -> View:
        return self.keep(self.place.zeros((count * size_of(type_name),), "uint8"))


def _table_capacity(vocab_size: int, entries: int) -> int:
    return min(vocab_size, entries) * 3 // 2 + 1


def rule_store(
    memory: DeviceMemory, slots: int, rows: int, vocab_size: int, own_ids: int, own_entries: int
) -> Packed:
    """`own_ids` bounds a prompt plus its tail, and `own_entries` the tokens with large counts."""
    padded_vocab = -(-vocab_size // SLAB) * SLAB
    list_capacity = MAX_END_IDS + MAX_PHRASE_IDS + own_ids
    table_capacity = _table_capacity(vocab_size, MAX_BIASED_IDS + own_entries)
    return pack(
        "RuleStore",
        lists=memory.numbers(slots * list_capacity, "int32"),
        tables=memory.structs(slots * table_capacity, "Entry"),
        marks=memory.numbers(rows * padded_vocab // CHUNK, "uint32"),
        touched=memory.numbers(rows * padded_vocab // SLAB, "uint32"),
        allowed=memory.numbers(rows * padded_vocab // 32, "uint32"),
        list_capacity=list_capacity,
        table_capacity=table_capacity,
        padded_vocab=padded_vocab,
    )


def joined(phrases: Sequence[Sequence[int]]) -> NDArray[np.int32]:
    """Phrases end to end, with each one's length in its last id."""
    ids = [each for *first, last in phrases for each in (*first, last | len(first) + 1 << ID_BITS)]
    return np.array(ids, np.uint32).view(np.int32)


def upload_rules(
    place: Place,
    params: Params,
    prompt: NDArray[np.int32],
    max_new: int,
    vocab_size: int,
    *,
    end_ids: Sequence[int],
    tail: NDArray[np.int32],
    frequency: float = 0,
    presence: float = 0,
    own_entries: int = 0,
) -> tuple[Packed, View]:
    """A request's `Rules`, and the array that `RuledRow::load` takes."""
    bad_words, bias = joined(params.bad_words), params.logit_bias
    repetition = params.repetition_penalty
    sizes = repetition - 1, frequency, presence, *(-each for each in bias.values())
    fines = pack(
        "Fines",
        repetition=repetition,
        frequency=frequency,
        presence=presence,
        may_raise=not all(0 <= fine < 1e30 for fine in sizes),
    )
    rules = pack(
        "Rules",
        end_count=len(end_ids),
        bad_count=len(bad_words),
        prompt_length=len(prompt),
        tail_count=len(tail),
        bias_count=len(bias),
        ngram=params.no_repeat_ngram_size,
        min_new=params.min_new_tokens,
        max_new=max_new,
        table_capacity=_table_capacity(vocab_size, len(bias) + own_entries),
        fines=fines,
        marked=bool(bias or frequency or presence or repetition != 1),
    )
    biases = np.array(list(bias.values()), np.float32).view(np.int32)
    parts = end_ids, bad_words, prompt, tail, list(bias), biases
    upload = np.concatenate([np.asarray(part, np.int32) for part in parts])
    return rules, view(place.upload(upload), "request")


def cancel(finish: View, flags: View, slot: int) -> None:
    _CANCEL.launch(finish.place, 1, 32, finish=finish, flags=flags, slot=slot)

"""The GPU memory of requests that use DRY: the host side of kernels/rules/dry.cuh."""

from .._constants import DRY_SETTINGS, SMALL_DRY_TABLE
from .._params import SamplingParams
from .._requests.gpu import DeviceMemory, bitmap_words, float_bits
from .._runtime import View, pack, view
from ..reference.penalties import dry_losses
from .config import Config


class DryMemory:
    """A slot gets its part when it first has such a request, and keeps it."""

    def __init__(self, memory: DeviceMemory, config: Config, later_arrays: list[View]) -> None:
        self._place, self._later_arrays = memory.place, later_arrays
        self.addresses: dict[int, int] = {}
        # The largest table is at most half full.
        entries = max(min(config.max_length + 2, 2 * config.vocab_size), SMALL_DRY_TABLE)
        table_words, breaker_words = 4 + -(-entries // 4) * 4, bitmap_words(config.vocab_size)
        self._words = DRY_SETTINGS + breaker_words + (config.max_drafts + 1) * table_words
        self.store = pack(
            "DryStore",
            addresses=memory.zeros(config.slots, "uint64"),
            bitmap_words=breaker_words,
            table_words=table_words,
        )

    def reserve(self, slots: list[int]) -> None:
        if new := [slot for slot in slots if slot not in self.addresses]:
            words = view(self._place.zeros((len(new), self._words), "uint32"), "state")
            self._later_arrays.append(words)
            self.addresses |= {s: words.pointer + n * words.strides[0] for n, s in enumerate(new)}


def dry_settings(params: SamplingParams) -> list[int]:
    """The first words of a slot's `Dry`."""
    return [*float_bits(dry_losses(params)), params.dry_allowed_length]

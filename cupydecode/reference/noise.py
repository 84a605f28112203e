"""Random numbers as a pure function of a seed, a step and what they are for."""

import os
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike, NDArray

_LOW = 2**32 - 1


def new_seed() -> int:
    return int.from_bytes(os.urandom(8))


def philox(counter: list[Any], key: int) -> list[Any]:
    """Philox4x32-10 (Salmon et al., 2011). Each word is an int or a uint64 array below 2^32."""
    a, b, c, d = counter
    low, high = key & _LOW, key >> 32
    for _ in range(10):
        first, second = a * 0xD2511F53, c * 0xCD9E8D57
        a, b, c, d = second >> 32 ^ b ^ low, second & _LOW, first >> 32 ^ d ^ high, first & _LOW
        low, high = (low + 0x9E3779B9) & _LOW, (high + 0xBB67AE85) & _LOW
    return [a, b, c, d]


def exponential(bits: ArrayLike) -> NDArray[np.float64]:
    """An Exp(1) variate from 32 random bits: never zero, never infinite."""
    uniform = (np.asarray(bits).astype(np.float32) + np.float32(0.5)) * np.float32(2**-32)
    return np.asarray(-np.log1p(-np.minimum(uniform, 1 - 2**-24).astype(np.float64)))


class Noise(NamedTuple):
    """One draw's random numbers. `seed` and `step` are unsigned 64-bit integers."""

    seed: int
    step: int
    stream: int = 0

    def __call__(self, race: ArrayLike, entrants: ArrayLike) -> NDArray[np.float64]:
        """The Exp(1) variates of these entrants in the race, or races, with this number.

        A race is a form of the Gumbel-max trick: the largest weight / variate wins.
        """
        entrant = np.asarray(entrants, np.uint64)
        counter = np.asarray(race, np.uint64) << 20 | entrant >> 2
        words = philox([counter, self.stream, self.step & _LOW, self.step >> 32], self.seed)
        return exponential(np.choose(entrant.astype(np.intp) & 3, words))

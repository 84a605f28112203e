"""Seeded draws down every path. draws.json holds what release 0.1.0 gave for each."""

import numpy as np

from cupydecode import Decoder, SamplingParams, sample

# Past 131,072 ids a tile has several slabs, whose tokens take other random numbers.
SIZES = [1000, 50_257, 151_936, 270_000]
PATHS = {
    "short list": {"top_k": 50, "top_p": 0.9, "temperature": 1.3},
    "longest short list": {"top_k": 128},
    "first proposal": {"temperature": 0.9},
    "later proposals": {"top_p": 0.3},
    "proposals, then the race": {"top_k": 4000, "top_p": 0.5, "min_p": 0.01},
    "fallback race": {"top_k": 129, "temperature": 8.0},
}
ROWS = 8


def logits_of(size):
    """From integer arithmetic alone, since NumPy's generators may change."""
    mixed = np.arange(1, ROWS * size + 1, dtype=np.uint64) * np.uint64(0x9E3779B97F4A7C15)
    for shift in (31, 29):
        mixed = (mixed ^ mixed >> np.uint64(shift)) * np.uint64(0xBF58476D1CE4E5B9)
    bell = sum((mixed >> np.uint64(shift)) % np.uint64(1024) for shift in (24, 34, 44, 54))
    return (bell.astype(np.float32) / 512).reshape(ROWS, size)


def from_sample(backend, size, path):
    """Four rows that share a seed, then four with their own, at a step past 32 bits."""
    logits, options = backend.put(logits_of(size)), PATHS[path]
    shared = sample(logits[:4], seed=2024, step=3, **options)
    own = sample(logits[4:], seed=[0, -1, 2**40, 7], step=2**33 + 1, **options)
    return backend.get(shared.tokens).tolist() + backend.get(own.tokens).tolist()


def from_decoder(backend, size, path):
    logits = backend.put(logits_of(size))
    decoder = Decoder(2, vocab_size=size, max_length=600, like=logits)
    penalties = {"repetition_penalty": 1.3, "frequency_penalty": 0.5, "logit_bias": {5: 2.0}}
    decoder.start(0, [], SamplingParams(seed=11, **PATHS[path]))
    decoder.start(1, range(0, 1000, 2), SamplingParams(seed=-12, **penalties, **PATHS[path]))
    for first in range(0, ROWS, 2):
        decoder.step(logits[first : first + 2])
    return decoder.result(0).tokens + decoder.result(1).tokens


CALLS = {"sample": from_sample, "Decoder": from_decoder}

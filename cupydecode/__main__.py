"""A demo that needs no download: `Decoder` samples from a trigram model of Python's manual."""

import argparse
import itertools
import re
import sys
import textwrap
import time
from collections import Counter
from pydoc_data.topics import topics
from typing import Any

import numpy as np

from . import Decoder, SamplingParams
from ._runtime import Place, place_like

_VOCAB_SIZE = 1024
_MAX_LENGTH = 64
_END = 0  # This is the id of the full stop, which is also the start token and the padding.


def _sentences() -> list[list[str]]:
    """The plain prose sentences of Python's manual, as lists of words with commas attached."""
    paragraphs = (p for text in topics.values() for p in text.split("\n\n") if p[:1].isupper())
    pieces = (s for p in paragraphs for s in re.split(r"(?<=\.) ", " ".join(p.split())))
    prose = {s[:-1] for s in pieces if re.fullmatch(r"[A-Z][a-z]*(,? [A-Za-z-]+){5,24}\.", s)}
    return [sentence.split() for sentence in sorted(prose)]


class _Trigrams:
    """A model that gives the logits of the next word from the two words before it."""

    def __init__(self, place: Place) -> None:
        sentences = _sentences()
        counts = Counter(itertools.chain(*sentences))
        self.words = [".", *(word for word, _ in counts.most_common(_VOCAB_SIZE - 1))]
        ids = {word: token for token, word in enumerate(self.words)}
        known = [[ids[word] for word in s] for s in sentences if ids.keys() >= set(s)]
        text = np.array([_END, _END, *itertools.chain(*([*s, _END, _END] for s in known))])

        pairs, rows = np.unique(text[:-2] * _VOCAB_SIZE + text[1:-1], return_inverse=True)
        follows = np.zeros((len(pairs), len(self.words)), np.float32)
        np.add.at(follows, (rows, text[2:]), 1)
        row_of_pair = np.zeros(_VOCAB_SIZE**2, np.int32)
        row_of_pair[pairs] = np.arange(len(pairs))
        with np.errstate(divide="ignore"):
            self._logits, self._rows = place.upload(np.log(follows)), place.upload(row_of_pair)

    def __call__(self, before_last: Any, last: Any) -> Any:
        return self._logits[self._rows[before_last * _VOCAB_SIZE + last]]


def _start(decoder: Decoder, count: int, seed: int) -> None:
    for slot in range(count):
        params = SamplingParams(
            top_p=0.95, repetition_penalty=1.1, end_ids=[_END], seed=seed + slot
        )
        decoder.start(slot, [], params)


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m cupydecode", description=__doc__)
    parser.add_argument("--sentences", type=int, default=6, help="how many to write at once")
    parser.add_argument("--seed", type=int, help="makes the text repeatable")
    options = parser.parse_args()
    if not 1 <= (count := options.sentences) <= 1024:
        parser.error(f"--sentences must be from 1 to 1024, got {count}")
    seed = (time.time_ns() if options.seed is None else options.seed) % 2**53 * 1024

    try:
        place = place_like(None)
        where = f"the GPU ({place.device}) with CuPy"
    except RuntimeError as error:
        place = place_like(np.empty(0))
        reason = "CUDA does not run on macOS" if sys.platform == "darwin" else error.__cause__
        where = f"the CPU with NumPy. {reason}".removesuffix(".")
    model = _Trigrams(place)
    before_last = last = place.zeros((count,), "int64")
    decoder = Decoder(count, vocab_size=len(model.words), max_length=_MAX_LENGTH, like=last)

    _start(decoder, count, seed)
    steps = []
    while not decoder.done():
        steps.append(model(before_last, last))
        before_last, last = last, decoder.step(steps[-1])
    for slot in range(count):
        words = [model.words[token] for token in decoder.result(slot).tokens if token != _END]
        print(textwrap.fill(" ".join(words) + ".", 88, initial_indent="* ", subsequent_indent="  "))

    # Time the same steps again, now that the kernel is compiled, and without the model.
    _start(decoder, count, seed)
    decoder.done()  # This waits for the GPU.
    began = time.perf_counter()
    for logits in steps:
        decoder.step(logits, out=last)
    decoder.done()
    microseconds = (time.perf_counter() - began) / len(steps) * 1e6
    print(f"\nDecoder took {microseconds:,.0f} us a step for {count} x {len(model.words)} logits.")
    print(textwrap.fill(f"It ran on {where}.", 88))


if __name__ == "__main__":
    main()

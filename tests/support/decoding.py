"""Inputs and oracles that the tests of Decoder and BeamSearch share."""

import functools

import ml_dtypes
import numpy as np
import pytest
from hypothesis import strategies as st

from cupydecode import Decoder, SamplingParams

from .backends import Backend
from .graphs import capture

HOST = Backend("numpy")
DTYPES = [np.float32, np.float16, ml_dtypes.bfloat16, np.float64]
LAYOUTS = ["dense", "wider", "offset", "last_position", "one_position", "every_other"]
# These sizes lie around the 32 ids of a mask word, a 16-byte load, and the 1,024 ids that a warp
# loads at once. A row of 40,001 is split over several blocks.
VOCAB_SIZES = st.sampled_from([33, 2, 3, 7, 31, 64, 257, 1024, 1025, 3001, 40_001])


def assert_close(actual, expected):
    """A kernel's log-sum-exp differs from NumPy's in the last bits."""
    np.testing.assert_allclose(actual, expected, rtol=1e-5, atol=1e-5)


def greedy(**fields):
    return SamplingParams(temperature=0, **fields)


def complete(backend, rows, params, prompt=(), *, bitmask=None, output_ids=(), **options):
    """One request's result after a step for each of `rows`."""
    rows = backend.put(rows, np.float32)
    options = {"vocab_size": rows.shape[1], "max_length": len(prompt) + 999} | options
    decoder = Decoder(1, like=rows, **options)
    decoder.start(0, prompt, params, output_ids=output_ids)
    bitmask = None if bitmask is None else backend.put(bitmask)
    for step in range(len(rows)):
        decoder.step(rows[step : step + 1], bitmask=bitmask)
    return decoder.result(0)


def one_hot_logits(tokens, vocab_size=10):
    """Rows of logits whose best ids are `tokens`."""
    return np.eye(vocab_size)[tokens]


def logits_in_layout(backend, logits, layout):
    """Returns `logits` in a memory layout, and the NaN-filled buffer that they are a view of."""
    rows, size = logits.shape
    shape, index = {
        "dense": ((rows, size), np.s_[:, :]),
        "wider": ((rows, size + 3), np.s_[:, :size]),
        "offset": ((rows, size + 1), np.s_[:, 1:]),
        "last_position": ((rows, 2, size), np.s_[:, -1]),
        "one_position": ((rows, 1, size), np.s_[:, 0]),
        "every_other": ((rows, 2 * size), np.s_[:, ::2]),
    }[layout]
    whole = np.full(shape, np.nan, logits.dtype)
    whole[index] = logits
    whole = backend.put(whole)
    return whole if layout in ("wider", "one_position") else whole[index], whole


def unpack_bitmask(words, vocab_size):
    """Unpacks one row of int32 words into bool [V]."""
    ids = np.arange(vocab_size)
    return (words[ids // 32] >> ids % 32 & 1).astype(bool)


def ends_with(ids, suffix):
    return not suffix or list(ids[-len(suffix) :]) == list(suffix)


def after_bias_and_repetition_penalty(scores, params, history):
    """A float32 copy of `scores` after the first two rows of the table in docs/decoder.md."""
    scores, penalty = np.array(scores, np.float32), np.float32(params.repetition_penalty)
    for token, bias in params.logit_bias.items():
        scores[token] += np.float32(bias)
    for token in set(history):
        if 0 <= token < len(scores):
            scores[token] = (
                scores[token] / penalty if scores[token] > 0 else scores[token] * penalty
            )
    return scores


def banned_tokens(vocab_size, params, history, bitmask):
    """bool [V]: what `allowed_ids`, `bad_words`, `no_repeat_ngram_size` and the bitmask ban."""
    banned = np.full(vocab_size, params.allowed_ids is not None)
    banned[list(params.allowed_ids or ())] = False
    phrases = list(params.bad_words)
    if n := params.no_repeat_ngram_size:
        phrases += [history[start : start + n] for start in range(len(history) - n + 1)]
    for *prefix, token in phrases:
        if ends_with(history, prefix) and 0 <= token < vocab_size:
            banned[token] = True
    return banned if bitmask is None else banned | ~unpack_bitmask(bitmask, vocab_size)


def log_softmax(row):
    """The float64 log-softmax of a row whose maximum is finite."""
    shifted = row.astype(np.float64) - row.max()
    return shifted - np.log(np.exp(shifted).sum())


def frequent_ids(rng, vocab_size):
    """A few ids for prompts, bans and high logits to share, so that the rules come into play."""
    return sorted({0, vocab_size - 1, *rng.integers(vocab_size, size=4).tolist()})


def phrases(ids):
    return st.lists(st.lists(ids, min_size=1, max_size=3), max_size=3)


def prompts(ids, vocab_size, max_size):
    """A strategy for prompts, some of whose ids are placeholders outside the vocabulary."""
    return st.lists(ids | ids | st.sampled_from([-200, vocab_size, 2**31 - 1]), max_size=max_size)


def shared_params(ids):
    """Strategies for the fields that SamplingParams and BeamParams both have."""
    return {
        "max_new_tokens": st.integers(1, 12),
        "min_new_tokens": st.integers(0, 4),
        "end_ids": st.lists(ids, max_size=3),
        "logit_bias": st.dictionaries(ids, st.sampled_from([-np.inf, -2.3, 0.7, 3.1]), max_size=4),
        "repetition_penalty": st.sampled_from([0.7, 1.3, 2.1]),
        "no_repeat_ngram_size": st.integers(0, 4),
        "bad_words": phrases(ids),
        "allowed_ids": st.none() | st.lists(ids, min_size=6, max_size=12),
        "forced_tokens": st.dictionaries(st.integers(0, 12), ids, max_size=3),
    }


def while_capturing(device, fn):
    if device.name != "emulator":
        capture(device, fn)
        return
    device.place.in_capture = True
    try:
        fn()
    finally:
        device.place.in_capture = False


def assert_not_capturable(decoder_or_search, *others):
    """Call this during graph capture. `others` and the methods that wait or upload must raise."""
    for call in [
        decoder_or_search.done,
        decoder_or_search.finished,
        lambda: decoder_or_search.result(0),
        lambda: decoder_or_search.start(0, [0]),
        lambda: decoder_or_search.cancel(0),
        *others,
    ]:
        with pytest.raises(RuntimeError, match="capture"):
            call()


class TableModel:
    """Looks its logits up by a hash of the whole history, so no two histories tie."""

    def __init__(self, seed, vocab_size):
        self.vocab_size = vocab_size
        rng = np.random.default_rng(seed)
        self.table = rng.normal(0, 2, (4093, vocab_size)).astype(np.float32)

    def __call__(self, histories):
        return self.table[[hash(tuple(history)) % len(self.table) for history in histories]]

    def generate(self, prompts, params, **options):
        """transformers' `generate` on this model, with the shared fields of `params`."""
        torch = pytest.importorskip("torch")
        model = _transformers_model(self.vocab_size)
        model.lookup = self
        ids = torch.tensor(prompts)
        return model.generate(
            ids,
            attention_mask=torch.ones_like(ids),
            do_sample=False,
            use_cache=False,
            pad_token_id=0,
            eos_token_id=list(params.end_ids) or None,
            max_new_tokens=params.max_new_tokens,
            min_new_tokens=params.min_new_tokens,
            repetition_penalty=params.repetition_penalty,
            no_repeat_ngram_size=params.no_repeat_ngram_size,
            bad_words_ids=[list(word) for word in params.bad_words] or None,
            sequence_bias=[[[token], bias] for token, bias in params.logit_bias.items()] or None,
            **options,
        )


def params_like_transformers(rng, vocab_size):
    """Random shared fields. transformers takes no bias on id 0, and ignores a banned end id."""
    ids = rng.permutation(np.arange(1, vocab_size)).tolist()
    max_new = rng.integers(1, 9)
    return {
        "max_new_tokens": max_new,
        "min_new_tokens": min(rng.choice([0, 0, 1, 3]), max_new),
        "end_ids": ids[: rng.integers(4)],
        "logit_bias": {token: rng.normal(0.5) for token in ids[: rng.integers(6)]},
        "repetition_penalty": rng.choice([1.0, 0.8, 1.5]),
        "no_repeat_ngram_size": rng.choice([0, 0, 1, 2, 3]),
        "bad_words": [ids[-1:], *rng.integers(vocab_size, size=(20, 2))][: rng.choice([0, 1, 21])],
    }


@functools.cache
def _transformers_model(vocab_size):
    torch = pytest.importorskip("torch")
    transformers = pytest.importorskip("transformers")

    class Lookup(transformers.PreTrainedModel, transformers.GenerationMixin):
        config_class = transformers.PretrainedConfig

        def __init__(self):
            super().__init__(transformers.PretrainedConfig(vocab_size=vocab_size))
            self.unused = torch.nn.Parameter(torch.zeros(1))  # This gives the model a device.

        def forward(self, input_ids, attention_mask=None, **_):
            logits = torch.from_numpy(self.lookup(input_ids.tolist()))
            return transformers.modeling_outputs.CausalLMOutputWithPast(logits=logits[:, None])

    return Lookup()

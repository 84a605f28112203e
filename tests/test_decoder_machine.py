"""Random starts, steps and cancellations on each backend, beside the reference."""

import numpy as np
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import (
    RuleBasedStateMachine,
    initialize,
    invariant,
    rule,
    run_state_machine_as_test,
)

from cupydecode import Decoder, SamplingParams

from .decoding import (
    DTYPES,
    HOST,
    LAYOUTS,
    VOCAB_SIZES,
    assert_close,
    bitmask_of,
    favourites,
    laid_out,
    phrases,
    shared_params,
)


def sampling_params(ids):
    optional = shared_params(ids) | {
        "temperature": st.sampled_from([0, 0.6, 1.4]),
        "top_k": st.sampled_from([-1, 1, 3, 50, 300, 2**31]),
        # No ratio of small counts, which tied logits would put exactly on the edge.
        "top_p": st.sampled_from([0, 0.3719, 0.9137]),
        "min_p": st.sampled_from([0.0213, 0.31]),
        "frequency_penalty": st.sampled_from([-0.3, 0.1, 1.1]),
        "presence_penalty": st.sampled_from([-0.7, 0.9]),
        "stop_sequences": phrases(ids),
    }
    required = {
        "seed": st.integers(-(2**63), 2**64 - 1),
        "logprobs": st.sampled_from([None, "raw", "filtered"]),
    }
    return st.fixed_dictionaries(required, optional=optional).map(lambda f: SamplingParams(**f))


class DecoderMachine(RuleBasedStateMachine):
    def __init__(self, backend):
        super().__init__()
        self.backend = backend

    @initialize(
        data=st.data(),
        size=VOCAB_SIZES,
        slots=st.sampled_from([3, 1, 2, 5]),
        top=st.sampled_from([0, 1, 5]),
        pad_id=st.sampled_from([0, -1]),
        seed=st.integers(0, 2**32),
    )
    def build(self, data, size, slots, top, pad_id, seed):
        self.size, self.slots, self.rng = size, slots, np.random.default_rng(seed)
        self.ids = favourites(self.rng, size)
        options = {"vocab_size": size, "max_length": 24, "top_logprobs": top, "pad_id": pad_id}
        self.actual = Decoder(slots, like=self.backend.like, **options)
        self.expected = Decoder(slots, like=HOST.like, **options)
        for slot in range(min(slots, 3)):
            self.start(data, slot)

    def start(self, data, slot):
        ids = st.sampled_from(self.ids)
        prompt, params = data.draw(st.lists(ids, max_size=20)), data.draw(sampling_params(ids))
        for decoder in (self.actual, self.expected):
            decoder.start(slot, prompt, params)

    @rule(
        data=st.data(),
        dtype=st.sampled_from(DTYPES),
        layout=st.sampled_from(LAYOUTS),
        masked=st.booleans(),
        slots=st.none() | st.lists(st.integers(-1, 5), min_size=1, max_size=6),
    )
    def serve(self, data, dtype, layout, masked, slots):
        """One rule, since with separate ones most steps would find nothing running."""
        for slot, chance in enumerate(self.rng.random(self.slots)):
            if chance < (0.05 if self.expected.state.running[slot] else 0.7):
                self.start(data, slot)
            elif chance > 0.93:
                for decoder in (self.actual, self.expected):
                    decoder.cancel(slot)
        for _ in range(3):
            self.step(dtype, layout, masked, slots)

    def step(self, dtype, layout, masked, slots):
        rng, backend = self.rng, self.backend
        shape = self.slots if slots is None else len(slots), self.size
        logits = rng.normal(-3 - np.log(self.size), 2, shape)
        logits[:, self.ids] = rng.normal(0, 2, (shape[0], len(self.ids)))
        logits[rng.random(shape) < 0.03] = -np.inf
        if rng.random() < 0.05:
            logits[rng.integers(shape[0]), rng.choice(self.ids)] = np.nan
        logits = logits.astype(dtype)

        given, plain = {}, {}
        if masked:
            plain["bitmask"] = bitmask_of(rng.random(shape) < 0.85)
            given["bitmask"] = backend.put(plain["bitmask"])
        if slots is not None:
            plain["slots"] = [
                slot if slot < self.slots and slot not in slots[:row] else -1
                for row, slot in enumerate(slots)
            ]
            named = slots if backend.runs_kernels else plain["slots"]
            given["slots"] = backend.put(named, rng.choice(["int32", "int64"]))

        placed, whole = laid_out(backend, logits, layout)
        before = backend.get(whole).tobytes()
        tokens = backend.get(self.actual.step(placed, **given))
        expected = self.expected.step(logits.astype(np.float32), **plain)
        np.testing.assert_array_equal(tokens, expected, strict=True)
        assert backend.get(whole).tobytes() == before

    @invariant()
    def states_agree(self):
        actual, expected = self.actual, self.expected
        for name, array in vars(expected.state).items():
            assert_close(self.backend.get(getattr(actual.state, name)), array)
        np.testing.assert_array_equal(self.backend.get(actual.state.tokens), expected.state.tokens)
        assert (actual.done(), actual.finished()) == (expected.done(), expected.finished())
        for slot in range(min(self.slots, 3)):
            got, want = actual.result(slot), expected.result(slot)
            assert (got.finish_reason, got.status) == (want.finish_reason, want.status)
            for mine, theirs in zip(got.top_logprobs or [], want.top_logprobs or [], strict=True):
                assert list(mine) == list(theirs)
                assert_close(list(mine.values()), list(theirs.values()))


def test_decoder_follows_the_reference(backend):
    examples = settings().max_examples // (1 if backend.runs_kernels else 8)
    run_state_machine_as_test(
        lambda: DecoderMachine(backend),
        settings=settings(max_examples=examples, stateful_step_count=5),
    )

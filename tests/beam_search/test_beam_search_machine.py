"""Random searches and wide searches on each backend, compared with an oracle.

The oracle for the kernels is the NumPy backend. NumPy arrays and torch's CPU tensors both run
`cupydecode.reference`, so their oracle is the independent `BeamSearchModel`.
"""

import numpy as np
import pytest
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, rule, run_state_machine_as_test

from cupydecode import BeamParams, BeamSearch, TokenTrie

from ..support.decoding import (
    DTYPES,
    HOST,
    LAYOUTS,
    VOCAB_SIZES,
    assert_close,
    frequent_ids,
    logits_in_layout,
    prompts,
    shared_params,
)
from ..support.logits import pack_mask
from .beam_search_model import BeamSearchModel

DOMINANT_ID = 1


def with_exact_log_softmax(logits):
    """Rows whose log-softmax is exact, so that every backend sees the same ties and near ties.

    `DOMINANT_ID` gets probability 1 to float32 precision, so the search must ban it.
    """
    logits = logits - 40
    logits[:, DOMINANT_ID] = 0
    return logits


class SearchPair:
    """A search on a backend and its oracle, which must agree after every call."""

    def __init__(self, backend, slots, catalogue, **options):
        self.backend, self.width = backend, options["beam_width"]
        trie = catalogue and TokenTrie(catalogue)
        self.actual = BeamSearch(slots, like=backend.like, trie=trie, **options)
        if backend.runs_kernels:
            self.expected = BeamSearch(slots, like=HOST.like, trie=trie, **options)
        else:
            self.expected = BeamSearchModel(slots, catalogue=catalogue, **options)

    def call(self, method, *arguments):
        for search in (self.actual, self.expected):
            getattr(search, method)(*arguments)

    def step(self, logits, layout="dense", bitmask=None):
        backend = self.backend
        outputs = self.actual.step(
            logits_in_layout(backend, logits, layout)[0],
            bitmask=None if bitmask is None else backend.put(bitmask),
        )
        expected = self.expected.step(logits.astype(np.float32), bitmask=bitmask)
        for got, want in zip(outputs, expected, strict=True):
            np.testing.assert_array_equal(backend.get(got), want, strict=True)
        assert self.actual.finished() == self.expected.finished()

    def compare_results(self):
        actual, expected = self.actual.results(), self.expected.results()
        for name, want in vars(expected).items():
            compare = assert_close if want.dtype.kind == "f" else np.testing.assert_array_equal
            compare(self.backend.get(getattr(actual, name)), want)
        pools = pool_entries(self.backend, self.actual), pool_entries(HOST, self.expected)
        for got, want in zip(*pools, strict=True):
            assert got.keys() == want.keys()
            for key in want:
                assert_close(got[key], want[key])


def pool_entries(backend, search):
    """Each slot's finished hypotheses, as a dict from their ids to their lengths and scores."""
    pool = search.hypotheses
    fields = pool.sequence_lengths_tgt, pool.cum_log_probs, pool.normed_scores, pool.log_probs
    numbers = np.dstack([backend.get(field) for field in fields])
    ids, counts = backend.get(pool.output_ids_tgt), backend.get(pool.num_beams)
    totals = np.stack([counts, backend.get(pool.min_normed_scores), backend.get(pool.is_done)], 1)
    return [
        {(*ids[slot, i], numbers[slot, i, 0]): numbers[slot, i] for i in range(count)}
        | {"totals": totals[slot]}
        for slot, count in enumerate(counts)
    ]


def random_catalogue(rng, ids, count, depth):
    """Sequences of mixed lengths, without those that are a prefix of another."""
    drawn = {tuple(rng.choice(ids, rng.integers(1, depth + 1))) for _ in range(count)}
    return sorted(drawn - {each[:n] for each in drawn for n in range(len(each))})


class BeamMachine(RuleBasedStateMachine):
    def __init__(self, backend):
        super().__init__()
        self.backend = backend

    @initialize(
        data=st.data(),
        size=VOCAB_SIZES,
        slots=st.sampled_from([2, 1, 3]),
        width=st.sampled_from([4, 1, 2, 3, 7]),
        trie=st.sampled_from([False, False, True]),
        exact=st.booleans(),
        seed=st.integers(0, 2**32),
    )
    def build(self, data, size, slots, width, trie, exact, seed):
        self.size, self.slots, self.exact = size, slots, exact
        self.rng = np.random.default_rng(seed)
        self.ids = frequent_ids(self.rng, size)
        self.pair = SearchPair(
            self.backend,
            slots,
            beam_width=width,
            vocab_size=size,
            max_length=16,
            max_new_tokens=12,
            pad_id=-1,
            catalogue=random_catalogue(self.rng, self.ids, 60, 5) if trie else None,
        )
        for slot in range(min(slots, 2)):
            self.start(data, slot)

    def start(self, data, slot):
        ids = st.sampled_from(self.ids)
        optional = shared_params(ids)
        required = {
            "end_ids": optional.pop("end_ids"),
            "length_penalty": st.sampled_from([1, 0, 0.6, 2, -0.5]),
            "early_stopping": st.sampled_from([False, True, "never"]),
            # A second log-softmax is not exact, which would break the ties of exact rows.
            "normalize": st.sampled_from(["before", "never", "never" if self.exact else "after"]),
        }
        fields = data.draw(st.fixed_dictionaries(required, optional=optional))
        if self.exact:
            fields["bad_words"] = [*fields.get("bad_words", []), [DOMINANT_ID]]
        prompt = data.draw(prompts(ids, self.size, 10))
        self.pair.call("start", slot, prompt, BeamParams(**fields))

    @rule(
        data=st.data(),
        dtype=st.sampled_from(DTYPES),
        layout=st.sampled_from(LAYOUTS),
        masked=st.booleans(),
        shared=st.sampled_from([False, False, True]),
    )
    def serve(self, data, dtype, layout, masked, shared):
        """Starts, cancels and steps in one rule. With a rule each, most slots would be idle."""
        rng, ended = self.rng, self.pair.expected.hypotheses.is_done
        for slot, chance in enumerate(rng.random(self.slots)):
            if chance < (0.9 if ended[slot] else 0.05):
                self.start(data, slot)
            elif chance > 0.95:
                self.pair.call("cancel", slot)
        shape = self.slots * (1 if shared else self.pair.width), self.size
        if not self.exact and (shared or self.size < 8):
            # In 16 bits, similar rows would give near ties that each backend rounds differently.
            dtype = np.float32
        for _ in range(3):
            logits = rng.normal(-np.log(self.size), 1.5, shape)
            logits[:, self.ids] = rng.normal(0, 1.5, (shape[0], len(self.ids)))
            logits[rng.random(shape) < 0.03] = -np.inf
            if self.exact:
                logits = with_exact_log_softmax(logits)
            if rng.random() < 0.05:
                logits[rng.integers(shape[0])] = -np.inf
            if rng.random() < 0.04:
                logits[rng.integers(shape[0]), rng.integers(self.size)] = np.nan
            bitmask = pack_mask(rng.random(shape) < 0.8) if masked else None
            self.pair.step(logits.astype(dtype), layout, bitmask)
        self.pair.compare_results()


def test_beam_search_matches_its_oracle(backend):
    examples = settings().max_examples * (1 if backend.name == "torch_cpu" else 6) // 8
    run_state_machine_as_test(
        lambda: BeamMachine(backend),
        settings=settings(max_examples=examples, stateful_step_count=5),
    )


@pytest.mark.parametrize(
    ("width", "size", "end_ids", "with_trie", "dtype"),
    [
        (64, 1031, 2, False, "float32"),
        (64, 300, 64, False, "float16"),  # This has many ties, and the most end ids.
        (64, 40, 0, True, "float32"),
        (33, 5, 1, False, "float16"),  # At first there are more beams than candidates.
        (1024, 48, 3, False, "float32"),
        (300, 14_500, 1, False, "float32"),  # beam_select needs several batches of tiles.
    ],
)
def test_wide_beams(backend, width, size, end_ids, with_trie, dtype):
    if width > 64 and not backend.runs_kernels:
        pytest.skip("the model is too slow for so many beams")
    rng = np.random.default_rng(width + size)
    catalogue = random_catalogue(rng, size, 3000, 4) if with_trie else None
    pair = SearchPair(backend, 1, catalogue, beam_width=width, vocab_size=size, max_length=6)
    params = BeamParams(
        end_ids=range(2, 2 + end_ids),
        bad_words=[[DOMINANT_ID], [0, 0]],
        repetition_penalty=1.01,
        early_stopping="never",
    )
    pair.call("start", 0, [0, 4], params)
    for step in range(4):
        pair.step(with_exact_log_softmax(rng.normal(0, 2, (width, size))).astype(dtype))
        if step % 2:
            pair.compare_results()
    assert pair.actual.done() and len(pair.actual.result(0)) == width


def test_reading_results_does_not_alter_the_search(backend):
    rng = np.random.default_rng(0)
    options = {"beam_width": 4, "vocab_size": 9, "max_length": 6, "like": backend.like}
    read, unread = BeamSearch(1, **options), BeamSearch(1, **options)
    for search in (read, unread):
        search.start(0, [], BeamParams(end_ids=[0, 1], early_stopping="never"))
    for _ in range(6):
        logits = backend.put(rng.normal(0, 1, (4, 9)))
        read.step(logits)
        unread.step(logits)
        read.results()
    assert read.result(0) == unread.result(0)

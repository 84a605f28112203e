"""Random requests and calls on each backend, compared with an oracle and with plain decoding.

The oracle for the kernels is the NumPy backend. NumPy arrays and torch's CPU tensors both run
`cupydecode.reference`, so their oracle is the independent `DecoderModel`.
"""

import dataclasses
import importlib.util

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

from cupydecode import Decoder, Grammar, SamplingParams, TokenBytes

from ..support.decoding import (
    DTYPES,
    HOST,
    LAYOUTS,
    VOCAB_SIZES,
    assert_close,
    frequent_ids,
    logits_in_layout,
    phrases,
    prompts,
    shared_params,
)
from ..support.logits import pack_mask
from .decoder_model import DecoderModel

# c3 a9 is "é" in UTF-8. In half the runs, the token without bytes is special, with the text "ba".
TOKEN_BYTES = [b"a", b"b\xc3", b"\xa9", b"", b"ab", b"\xa9a"]
CHOICES = [["aab", "abéa", "abab", "bé"], ["", "a", "aaaaaa", "ababbéabéa"], ["abaabbéaabab"]]
HAS_GRAMMARS = importlib.util.find_spec("llguidance") is not None
MAX_DRAFTS = 4


@st.composite
def sampling_params(draw, ids, with_grammars):
    optional = shared_params(ids) | {
        "temperature": st.sampled_from([0, 0.6, 1.4]),
        "top_k": st.sampled_from([-1, 1, 3, 50, 300, 2**31]),
        # These avoid simple fractions, which tied logits would put exactly on the cutoff.
        "top_p": st.sampled_from([0, 0.3719, 0.9137]),
        "min_p": st.sampled_from([0.0213, 0.31]),
        "frequency_penalty": st.sampled_from([-0.3, 0.1, 1.1]),
        "presence_penalty": st.sampled_from([-0.7, 0.9]),
        "penalty_window": st.sampled_from([3, 1, 7, 0, -1]),
        "dry_multiplier": st.sampled_from([0.8, 2.3]),
        "dry_base": st.sampled_from([1, 1.3]),
        "dry_allowed_length": st.sampled_from([1, 1, 3]),
        "dry_breakers": st.lists(ids, max_size=1),
        "stop_sequences": phrases(ids),
        "stop_strings": st.lists(st.text("abé", min_size=2, max_size=4), max_size=3),
        "skip_special_tokens": st.booleans(),
    }
    required = {
        "seed": st.integers(-(2**63), 2**64 - 1),
        "logprobs": st.sampled_from([None, "raw", "filtered"]),
    }
    fields = draw(st.fixed_dictionaries(required, optional=optional))
    if draw(st.booleans()):
        first, second = draw(st.lists(ids, min_size=2, max_size=2, unique=True))
        markers = [([first], [second]), ([first], [second] * 2), ([first] * 2, [second, first])]
        markers += [([first, first], [[second, second], [second, first]])]
        fields["thinking_start"], fields["thinking_end"] = draw(st.sampled_from(markers))
        fields["thinking_budget"] = draw(st.integers(0, 4) | st.none())
        fields["thinking_wrap_up"] = draw(st.lists(ids, max_size=2))
        fields["stop_in_thinking"] = draw(st.booleans())
    if (options := draw(st.sampled_from([None] * 4 + CHOICES))) and with_grammars:
        fields["grammar"] = Grammar.choice(options)
    return SamplingParams(**fields)


@dataclasses.dataclass
class ServedRequest:
    """A request, the result that it was last resumed from, and its updates since."""

    prompt: list
    params: SamplingParams
    tokens: list = dataclasses.field(default_factory=list)
    text: str = ""
    was_given_tokens: bool = False
    updates: list = dataclasses.field(default_factory=list)


class DecoderMachine(RuleBasedStateMachine):
    """`actual` and its oracle, `expected`, get the same calls. `plain` only starts and steps."""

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
        self.ids, self.pad_id, self.served = frequent_ids(self.rng, size), pad_id, {}
        pieces = dict(zip(self.ids, TOKEN_BYTES, strict=False))
        options = {"vocab_size": size, "max_length": 32, "top_logprobs": top, "pad_id": pad_id}
        options["token_bytes"] = TokenBytes(
            [pieces.get(token, b"b") for token in range(size - 1)],
            special=dict.fromkeys(self.ids[3 : 3 + seed % 2], b"ba"),
        )
        self.plain = Decoder(slots, like=self.backend.like, **options)
        self.actual = Decoder(slots, like=self.backend.like, max_drafts=MAX_DRAFTS, **options)
        if self.backend.runs_kernels:
            self.expected = Decoder(slots, like=HOST.like, max_drafts=MAX_DRAFTS, **options)
        else:
            self.expected = DecoderModel(slots, **options)
        self.start(data, range(min(slots, 3)))

    def start(self, data, slots):
        ids = st.sampled_from(self.ids)
        for slot in slots:
            prompt = data.draw(prompts(ids, self.size, 20))
            self.served[slot] = ServedRequest(prompt, data.draw(sampling_params(ids, HAS_GRAMMARS)))
            self.plain.start(slot, prompt, self.served[slot].params)
        new = [self.served[slot] for slot in slots]
        for decoder in (self.actual, self.expected):
            decoder.start_many(slots, [each.prompt for each in new], [each.params for each in new])

    def resume(self, slot):
        old, so_far = self.served[slot], self.actual.result(slot)
        try:
            self.actual.start(slot, old.prompt, old.params, output_ids=so_far.tokens)
        except ValueError as error:  # Only a forced or given token can break a grammar.
            assert "the grammar does not allow" in str(error)
            assert old.params.forced_tokens or old.was_given_tokens
            return
        self.expected.start(slot, old.prompt, old.params, output_ids=so_far.tokens)
        self.served[slot] = ServedRequest(old.prompt, old.params, so_far.tokens, so_far.text)

    @rule(
        data=st.data(),
        dtype=st.sampled_from(DTYPES),
        layout=st.sampled_from(LAYOUTS),
        masked=st.booleans(),
        slots=st.none() | st.lists(st.integers(-1, 5), min_size=1, max_size=6),
    )
    def serve(self, data, dtype, layout, masked, slots):
        """Starts, cancels and steps in one rule. With a rule each, most slots would be idle."""
        rng, starting = self.rng, []
        for slot, chance in enumerate(rng.random(self.slots)):
            running = self.expected.state.running[slot]
            if chance < (0.05 if running else 0.7):
                starting.append(slot)
            elif chance > 0.93:
                for decoder in (self.plain, self.actual, self.expected):
                    decoder.cancel(slot)
                self.served.pop(slot, None)
            elif chance > 0.6 and running:
                self.resume(slot)
        self.start(data, starting)

        self.slot_map, self.rows = slots, list(range(self.slots))
        if slots is not None:
            self.rows = [
                slot if slot < self.slots and slot not in slots[:row] else -1
                for row, slot in enumerate(slots)
            ]
        for speculate in rng.permutation([False, False, True]):
            if speculate:
                self.speculate(dtype, masked)
            else:
                self.step(dtype, layout, masked)
            self.poll(wait=False)

    def inputs(self, positions, dtype, masked):
        """Logits `[rows, positions, V]`, and a bitmask or None."""
        rng, shape = self.rng, (len(self.rows) * positions, self.size)
        logits = rng.normal(-3 - np.log(self.size), 2, shape)
        logits[:, self.ids] = rng.normal(0, 2, (shape[0], len(self.ids)))
        logits[rng.random(shape) < 0.03] = -np.inf
        if rng.random() < 0.05 * positions:
            logits[rng.integers(shape[0]), rng.choice(self.ids)] = np.nan
        leading = len(self.rows), positions, -1
        mask = pack_mask(rng.random(shape) < 0.85).reshape(leading) if masked else None
        return logits.astype(dtype).reshape(leading), mask

    def call_both(self, method, *arrays, **options):
        """A call's results, which must be the same for `actual` and `expected`."""
        backend = self.backend

        def placed(value):
            return backend.put(value) if isinstance(value, np.ndarray) else value

        slots = None
        if self.slot_map is not None:
            slot_map = self.slot_map if backend.runs_kernels else self.rows
            slots = backend.put(slot_map, self.rng.choice(["int32", "int64"]))
        given = {name: placed(value) for name, value in options.items()}
        actual = getattr(self.actual, method)(*map(placed, arrays), slots=slots, **given)
        expected = getattr(self.expected, method)(*arrays, slots=self.rows, **options)
        pairs = zip(actual, expected, strict=True) if method == "verify" else [(actual, expected)]
        for got, want in pairs:
            np.testing.assert_array_equal(backend.get(got), want, strict=True)
        return expected

    def plain_step(self, logits, slots, mask, tokens=None):
        mask = None if mask is None else self.backend.put(mask)
        return self.backend.get(self.plain.step(logits, slots=slots, bitmask=mask, tokens=tokens))

    def step(self, dtype, layout, masked):
        logits, mask = self.inputs(1, dtype, masked)
        logits, mask = logits[:, 0], mask[:, 0] if masked else None
        placed, whole = logits_in_layout(self.backend, logits, layout)
        before = self.backend.get(whole).tobytes()
        given, rows = None, len(logits)
        if self.rng.random() < 0.3:
            edited = self.call_both("edit", logits, bitmask=mask)
            slots, bitmask = self.rows, self.backend.put(mask) if masked else None
            plain = self.plain.edit(placed, slots=slots, bitmask=bitmask)
            np.testing.assert_array_equal(self.backend.get(plain), edited)
            given = np.where(self.rng.random(rows) < 0.6, edited.argmax(1), -1)
            given[self.rng.random(rows) < 0.2] = self.rng.choice([*self.ids, self.size, 2**40])
            for slot in np.array(self.rows)[given >= 0]:
                if slot in self.served:
                    self.served[slot].was_given_tokens = True
        tokens = self.plain_step(placed, self.rows, mask, given)
        assert self.backend.get(whole).tobytes() == before
        stepped = self.call_both("step", logits, bitmask=mask, tokens=given)
        np.testing.assert_array_equal(stepped, tokens)

    def speculate(self, dtype, masked):
        rng, rows, n = self.rng, len(self.rows), int(self.rng.integers(MAX_DRAFTS + 1))
        logits, mask = self.inputs(n + 1, dtype, masked)
        drafts = self.call_both(
            "lookup", n, min_match=rng.integers(1, 3), max_match=rng.integers(2, 5)
        )
        if rng.random() < 0.8:
            for j in range(n):
                bitmask = mask[:, j] if masked else None
                drafts[:, j] = self.call_both("draft", logits[:, j], drafts[:, :j], bitmask=bitmask)
        wrong = rng.random(drafts.shape) < 0.1
        drafts[wrong] = rng.choice([*self.ids, -1, self.size, 2**32], wrong.sum())

        lengths = np.full(rows, n + 1)
        if rng.random() < 0.4:
            lengths = rng.integers(n + 2, size=rows)
            is_present = np.arange(n + 1) < lengths[:, None]
            ragged = {
                "offsets": np.cumsum([0, *lengths]),
                "bitmask": mask[is_present] if masked else None,
            }
            tokens, counts = self.call_both("verify", logits[is_present], drafts, **ragged)
        else:
            tokens, counts = self.call_both("verify", logits, drafts, bitmask=mask)

        slots, before = np.array(self.rows), self.backend.get(self.plain.state.lengths)
        for j in range(n + 1):
            slots[j >= lengths] = -1
            drawn = self.plain_step(
                self.backend.put(logits[:, j]), slots, mask[:, j] if masked else None
            )
            np.testing.assert_array_equal(tokens[:, j], drawn)
            if j < n:
                slots[drawn != drafts[:, j]] = -1
        gained = np.append(self.backend.get(self.plain.state.lengths) - before, 0)
        np.testing.assert_array_equal(counts, gained[self.rows])

    def poll(self, wait):
        for update in self.actual.poll(wait=wait):
            assert update.tokens or update.finish_reason
            self.served[update.slot].updates.append(update)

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
            assert got.text == want.text
            for mine, theirs in zip(got.top_logprobs or [], want.top_logprobs or [], strict=True):
                assert list(mine) == list(theirs)
                assert_close(list(mine.values()), list(theirs.values()))

    @invariant()
    def nothing_differs_from_plain_decoding(self):
        """Results and polled updates equal, bit for bit, those of a decoder that only steps."""
        if self.rng.random() < 0.3:  # Skipping lets requests restart while a poll is in flight.
            return
        self.poll(wait=True)
        for slot, served in self.served.items():
            got, want, updates = self.actual.result(slot), self.plain.result(slot), served.updates
            for name in ("tokens", "finish_reason", "status", "text"):
                assert getattr(got, name) == getattr(want, name)
            for name in ("tokens", "logprobs", "top_logprobs"):
                if getattr(want, name) is None:
                    assert all(getattr(each, name) is None for each in (got, *updates))
                    continue
                new = getattr(want, name)[len(served.tokens) :]
                assert getattr(got, name)[len(served.tokens) :] == new
                assert [each for update in updates for each in getattr(update, name)] == new
            assert served.text + "".join(update.text for update in updates) == want.text
            *earlier, last = updates or [want]
            assert not any(update.finish_reason for update in earlier)
            assert (last.finish_reason, last.status) == (want.finish_reason, want.status)
            assert updates or not want.finish_reason


def test_decoder_matches_its_oracle(backend):
    examples = settings().max_examples // {"numpy": 2, "torch_cpu": 8}.get(backend.name, 1)
    run_state_machine_as_test(
        lambda: DecoderMachine(backend),
        settings=settings(max_examples=examples, stateful_step_count=5),
    )

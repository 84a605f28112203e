"""BeamSearch's rules, one at a time, and against independent oracles."""

import itertools

import numpy as np
import pytest

from cupydecode import BeamParams, BeamSearch, TokenTrie

from ..support.decoding import (
    HOST,
    TableModel,
    assert_close,
    params_like_transformers,
)
from ..support.logits import make_rows, pack_mask


def started(backend, width, vocab_size, params, prompt=(), **options):
    options = {"max_length": len(prompt) + 10, "pad_id": -1} | options
    search = BeamSearch(1, beam_width=width, vocab_size=vocab_size, like=backend.like, **options)
    search.start(0, prompt, params)
    return search


def step(backend, search, logits, **options):
    tokens, parents = search.step(backend.put(logits, np.float32), **options)
    return backend.get(tokens).tolist(), backend.get(parents).tolist()


def run(backend, model, width, prompts, params, **options):
    """Returns every prompt's hypotheses, tracking the histories by `tokens` and `parents`."""
    options |= {"beam_width": width, "vocab_size": model.vocab_size, "max_length": 16}
    search = BeamSearch(len(prompts), like=backend.like, **options)
    for slot, prompt in enumerate(prompts):
        search.start(slot, prompt, params)
    histories = [prompt for prompt in prompts for _ in range(width)]
    while not search.done():
        outputs = zip(*step(backend, search, model(histories)), strict=True)
        histories = [[*histories[parent], token] for token, parent in outputs]
    return [search.result(slot) for slot in range(len(prompts))]


def sequences(hypotheses):
    return [hypothesis.tokens for hypothesis in hypotheses]


def assert_ranks_all(found, model, prompt, candidates, length_penalty):
    """Asserts that `found` is `candidates`, scored in float64 and sorted."""

    def logprobs(tokens):
        rows = model([prompt + tokens[:n] for n in range(len(tokens))]).astype(np.float64)
        return rows[range(len(tokens)), tokens] - np.log(np.exp(rows).sum(axis=1))

    def score(tokens):
        return logprobs(tokens).sum() / len(tokens) ** length_penalty

    assert sequences(found) == sorted(candidates, key=score, reverse=True)
    for hypothesis in found:
        assert_close(hypothesis.logprobs, logprobs(hypothesis.tokens))
        assert_close(hypothesis.cum_logprob, logprobs(hypothesis.tokens).sum())
        assert_close(hypothesis.score, score(hypothesis.tokens))


@pytest.mark.parametrize("early_stopping", [False, True, "never"])
def test_the_reference_equals_transformers(early_stopping):
    for seed in range(40):
        rng, model = np.random.default_rng(seed), TableModel(seed, 24)
        width, prompts = int(rng.integers(2, 5)), rng.integers(24, size=(2, 3)).tolist()
        options = {
            "length_penalty": [1.0, 0.0, 0.6, 2.0, -0.5][seed % 5],
            "early_stopping": early_stopping,
        }
        params = BeamParams(**params_like_transformers(rng, 24), **options)
        model.table[:, params.end_ids] += 2  # This fills pools before the length limit.
        options |= {"return_dict_in_generate": True, "output_scores": True}
        theirs = model.generate(
            prompts, params, num_beams=width, num_return_sequences=width, **options
        )
        ours = list(itertools.chain(*run(HOST, model, width, prompts, params)))
        lengths = (theirs.beam_indices >= 0).sum(dim=1).tolist()
        rows = zip(theirs.sequences.tolist(), lengths, strict=True)
        assert sequences(ours) == [row[3 : 3 + length] for row, length in rows], params
        assert_close([hypothesis.score for hypothesis in ours], theirs.sequences_scores)


@pytest.mark.parametrize("length_penalty", [0, 1, -0.7])
def test_a_beam_wider_than_the_search_space_is_brute_force(backend, length_penalty):
    model = TableModel(0, 3)
    params = BeamParams(end_ids=0, max_new_tokens=4, length_penalty=length_penalty)
    bodies = [list(body) for n in range(5) for body in itertools.product([1, 2], repeat=n)]
    candidates = [[*body, 0][:4] for body in bodies]
    (found,) = run(backend, model, 40, [[2]], params)
    assert_ranks_all(found, model, [2], candidates, length_penalty)


@pytest.mark.parametrize("early_stopping", [False, True, "never"])
@pytest.mark.parametrize("spare", [0, 5])
def test_a_beam_as_wide_as_the_catalogue_returns_all_of_it(backend, early_stopping, spare):
    catalogue = [[0], [5], [1, 0], [1, 1, 1, 1, 2], [1, 1, 3], *([2, n] for n in range(6))]
    model, params = TableModel(1, 6), BeamParams(end_ids=1, early_stopping=early_stopping)
    (found,) = run(backend, model, len(catalogue) + spare, [[3]], params, trie=TokenTrie(catalogue))
    assert_ranks_all(found, model, [3], catalogue, 1)


def test_a_small_catalogue(backend):
    search = started(backend, 4, 5, BeamParams(), trie=TokenTrie([(1, 2), (1, 3)]))
    assert step(backend, search, [range(5)]) == ([1, -1, -1, -1], [0, 1, 2, 3])
    assert search.result(0) == []  # Incomplete sequences are never returned.
    step(backend, search, [range(5)] * 4)
    assert search.done() and sequences(search.result(0)) == [[1, 3], [1, 2]]


@pytest.mark.parametrize(
    ("fields", "expected"),
    [
        ({}, {(0,), (1, 0), (1, 1, 0)}),
        ({"max_new_tokens": 2}, {(0,), (1, 0)}),
        ({"min_new_tokens": 1}, {(1, 0), (1, 1, 0)}),
        ({"bad_words": [[1, 0]]}, {(0,)}),
    ],
)
def test_a_trie_with_limits_and_bans(backend, fields, expected):
    trie = TokenTrie([[0], [1, 0], [1, 1, 0]])
    (found,) = run(backend, TableModel(2, 3), 4, [[2]], BeamParams(**fields), trie=trie)
    assert set(map(tuple, sequences(found))) == expected


def test_finished_trie_sequences_do_not_displace_live_beams(backend):
    trie = TokenTrie([*([n] for n in range(6)), [6, 0]])
    search = started(backend, 2, 7, BeamParams(early_stopping="never", length_penalty=4), trie=trie)
    assert step(backend, search, [[0] * 6 + [-1]]) == ([6, -1], [0, 1])
    step(backend, search, [[0] * 7])
    assert sequences(search.result(0)) == [[6, 0], [0]]


def test_several_end_ids_leave_enough_live_beams(backend):
    params = BeamParams(end_ids=[0, 1], early_stopping="never", length_penalty=2)
    search = started(backend, 2, 5, params)
    assert step(backend, search, [[-9, -9, 1, 0.9, -9]]) == ([2, 3], [0, 0])
    assert step(backend, search, [[3, 2.5, 1, 0, -1]] * 2) == ([2, 2], [0, 1])
    assert not search.done()


@pytest.mark.parametrize("shape", ["gaussian", "ties", "equal"])
@pytest.mark.parametrize(("width", "vocab_size"), [(5, 140_000), (70, 5000)])
def test_many_likely_end_ids_and_many_ties(device, shape, width, vocab_size):
    """Some end ids are neighbours, and all outrank the tokens beside them."""
    rng = np.random.default_rng(0)
    ends = [*range(5), *rng.choice(range(5, vocab_size), 59, replace=False).tolist()]
    params = BeamParams(end_ids=ends, early_stopping="never", length_penalty=3, max_new_tokens=4)
    ours, theirs = (started(each, width, vocab_size, params) for each in (device, HOST))
    for _ in range(4):
        logits = np.tile(make_rows(rng, 1, vocab_size, shape), (width, 1))
        logits[:, ends] = logits.max() + (shape == "gaussian") * rng.random(64)
        assert step(device, ours, logits) == step(HOST, theirs, logits)
    assert sequences(ours.result(0)) == sequences(theirs.result(0))


def test_an_end_id_counts_only_among_the_best_k(backend):
    search = started(backend, 2, 3, BeamParams(end_ids=0))
    step(backend, search, [[0, 1, 2]])
    assert backend.get(search.hypotheses.num_beams).tolist() == [0]


def test_the_length_penalty_leaves_out_the_prompt(backend):
    """A sum of -2 over 2 tokens competes with -3 over 4. The banned id 2 normalises each row."""
    params = BeamParams(end_ids=0, bad_words=[[2]], early_stopping="never")
    search = started(backend, 2, 3, params, prompt=[1] * 100)
    for logs in [[-np.inf, -1], [-1, -1], [-np.inf, -0.5], [-0.5, -np.inf]]:
        step(backend, search, [[*logs, np.log1p(-np.exp(logs).sum())]])
    assert search.done() and sequences(search.result(0)) == [[1, 1, 1, 0], [1, 0]]
    assert_close([hypothesis.score for hypothesis in search.result(0)], [-0.75, -1])


@pytest.mark.parametrize(("early_stopping", "steps"), [(True, 1), (False, 1), ("never", 10)])
def test_early_stopping(backend, early_stopping, steps):
    search = started(backend, 1, 2, BeamParams(end_ids=0, early_stopping=early_stopping))
    for n in range(steps):
        assert not search.done()
        outputs = step(backend, search, [[-30, 0] if n else [1, 0]])
    assert search.done() and outputs == ([-1], [0])
    assert sequences(search.result(0)) == [[1] * 10 if steps > 1 else [0]]


@pytest.mark.parametrize("width", [1, 3])
@pytest.mark.parametrize("margin", [-1, 0, 1])
@pytest.mark.parametrize(
    ("early_stopping", "length_penalty", "tying_sum"),
    [
        (False, 0, -4),
        (False, 1, -4),
        (False, -1, -4),
        ("never", 0, -4),
        ("never", -1, -4),
        ("never", 1, -16),  # -16 over the limit of 4 tokens equals -4 over 1 token
    ],
)
def test_a_live_beam_must_beat_the_worst_of_a_full_pool(
    backend, early_stopping, length_penalty, tying_sum, margin, width
):
    """The best live beam's score ties the pool's worst, or is one float32 below or above it."""
    options = {"early_stopping": early_stopping, "length_penalty": length_penalty}
    params = BeamParams(end_ids=range(width), normalize="never", max_new_tokens=4, **options)
    search = started(backend, width, width + 1, params)
    live_sum = np.nextafter(np.float32(tying_sum), np.float32(tying_sum + margin))
    step(backend, search, [[-1] * (width - 1) + [-4, live_sum]])
    # A live beam that outranks the last end id keeps it out, and the pool is then not full.
    assert backend.get(search.hypotheses.num_beams)[0] == width - (live_sum > -4)
    assert search.done() == (margin <= 0)


@pytest.mark.parametrize("margin", [-1, 0, 1])
def test_a_live_beam_may_tie_a_shorter_hypothesis(backend, margin):
    """The pool's worst has -2 over 1 token, and the live beam about -4 over 2 tokens."""
    search = started(backend, 2, 3, BeamParams(end_ids=0, normalize="never"))
    step(backend, search, [[-2, 0, -np.inf]])
    assert not search.done()
    step(backend, search, [[-1, np.nextafter(np.float32(-4), np.float32(margin - 4)), -np.inf]])
    assert backend.get(search.hypotheses.min_normed_scores).tolist() == [-2]
    assert search.done() == (margin <= 0)


def test_exact_ties_go_to_the_lower_beam_then_the_lower_id(backend):
    search = started(backend, 3, 3000, BeamParams(max_new_tokens=3))
    assert step(backend, search, np.zeros((3, 3000))) == ([0, 1, 2], [0, 0, 0])
    two_best = np.full((3, 3000), -np.inf)
    two_best[:, [7, 2999]] = 0
    assert step(backend, search, two_best) == ([7, 2999, 7], [0, 0, 1])
    step(backend, search, np.zeros((3, 3000)))
    assert sequences(search.result(0)) == [[0, 7, 0], [0, 7, 1], [0, 7, 2]]


def test_equal_scores_rank_by_when_they_finished(backend):
    search = started(backend, 3, 3, BeamParams(end_ids=[0, 2], length_penalty=0))
    step(backend, search, [[-np.inf, 0, 0]])
    assert sequences(search.result(0)) == [[2], [1]]  # A finished beam precedes a live one.
    step(backend, search, [[0, -np.inf, -np.inf]])
    assert sequences(search.result(0)) == [[2], [1, 0]]


def test_dead_beams_stay_dead(backend):
    search = started(backend, 3, 4, BeamParams(max_new_tokens=4))
    assert step(backend, search, [[3, 2, 1, 0]]) == ([0, 1, 2], [0, 0, 0])
    logits = [[-np.inf] * 4, [0] * 4, [0] * 4]
    bitmask = backend.put(pack_mask([[1, 1, 1, 1], [0, 0, 0, 0], [0, 0, 0, 1]]))
    assert step(backend, search, logits, bitmask=bitmask) == ([3, -1, -1], [2, 1, 2])
    logits = [[-np.inf, 0, -np.inf, -np.inf], [np.nan] * 4, [99] * 4]
    assert step(backend, search, logits) == ([1, -1, -1], [0, 1, 2])
    assert sequences(search.result(0)) == [[2, 3, 1]]
    step(backend, search, [[-np.inf] * 4])
    assert search.finished() == [0] and search.result(0) == []


def test_infinite_logits_share_the_mass(backend):
    search = started(backend, 3, 4, BeamParams())
    assert step(backend, search, [[5, np.inf, 0, np.inf]]) == ([1, 3, -1], [0, 0, 2])
    assert_close([hypothesis.score for hypothesis in search.result(0)], np.log([0.5, 0.5]))


def test_penalties_act_on_logprobs_without_renormalising(backend):
    params = BeamParams(logit_bias={0: 2, 1: -1}, repetition_penalty=2)
    search = started(backend, 4, 4, params, prompt=[0, 1])
    bitmask = backend.put(pack_mask([[1, 1, 1, 0]]))
    step(backend, search, [[7, 7, 7, 7, 99]], bitmask=bitmask)
    quarter = np.log(0.25)
    assert sequences(search.result(0)) == [[0], [2], [1]]
    assert_close(
        [hypothesis.cum_logprob for hypothesis in search.result(0)],
        [(quarter + 2) / 2, quarter, (quarter - 1) * 2],
    )


def test_nan_ends_only_its_own_request(backend):
    search = BeamSearch(3, beam_width=2, vocab_size=3, max_length=9, pad_id=-1, like=backend.like)
    search.start(0, [], BeamParams(bad_words=[[0]]))
    search.start(1, [])
    logits = np.tile([0.0, 1, 3], (6, 1))
    logits[[1, 3, 4, 5], 0] = np.nan  # No live beam reads these rows yet.
    assert step(backend, search, logits) == ([2, 1, 2, 1, -1, -1], [0, 0, 2, 2, 4, 5])
    logits[3] = 0, 0, 1
    assert step(backend, search, logits) == ([-1, -1, 2, 1, -1, -1], [0, 1, 2, 2, 4, 5])
    assert search.finished() == [0]
    assert backend.get(search.results().counts).tolist() == [0, 2, 0]
    with pytest.raises(ValueError, match="NaN"):
        search.result(0)
    search.start(0, [])
    assert search.result(0) == [] and search.finished() == []


def test_results_and_the_pool(backend):
    search = started(backend, 3, 3, BeamParams(end_ids=0), max_new_tokens=2, pad_id=9)
    step(backend, search, np.log([[0.25, 0.75, 1e-99]]), bitmask=backend.put(np.int32([3])))
    results, pool, logs = search.results(), search.hypotheses, np.log([0.75, 0.25])
    assert backend.get(results.tokens).tolist() == [[[1, 9], [0, 9], [9, 9]]]
    assert backend.get(results.lengths).tolist() == [[1, 1, 0]]
    assert backend.get(results.counts).tolist() == [2]
    assert_close(backend.get(results.scores), [[*logs, -np.inf]])
    assert_close(backend.get(results.cum_logprobs), [[*logs, -np.inf]])
    assert_close(backend.get(results.logprobs), [[[logs[0], 0], [logs[1], 0], [0, 0]]])

    assert backend.get(pool.output_ids_tgt)[0, [0, 3]].tolist() == [[0, 9], [1, 9]]
    assert backend.get(pool.num_beams).tolist() == [1] and not backend.get(pool.is_done)[0]
    assert_close(backend.get(pool.min_normed_scores), logs[1:])

    before = search.result(0)
    search.cancel(0)
    assert step(backend, search, [[0, 0, 0]]) == ([9, 9, 9], [0, 1, 2])
    assert search.done() and search.finished() == [] and backend.get(pool.is_done)[0]
    assert search.result(0) == before


def test_repr():
    assert repr(started(HOST, 2, 5, None)) == (
        "BeamSearch(1, beam_width=2, vocab_size=5, max_length=10, device='cpu')"
    )


@pytest.mark.parametrize(
    ("normalize", "logprobs"),
    [("before", [0.3, 0.1]), ("after", [0.75, 0.25]), ("never", [3, 1])],
)
def test_normalize(backend, normalize, logprobs):
    search = started(backend, 3, 3, BeamParams(bad_words=[[0]], normalize=normalize))
    step(backend, search, np.log([[6, 3, 1]]))
    assert_close([found.cum_logprob for found in search.result(0)], np.log(logprobs))


def test_renormalising_is_accurate_when_a_dominant_token_is_banned(backend):
    row = np.random.default_rng(0).normal(-300, 1, 5000)
    row[7] = 0
    params = BeamParams(bad_words=[[7]], repetition_penalty=1.01, normalize="after")
    search = started(backend, 2, 5000, params, range(0, 5000, 9))
    step(backend, search, [row])
    row[::9] *= 1.01
    row[7] = -np.inf
    expected = np.sort(row - np.logaddexp.reduce(row))[:-3:-1]
    np.testing.assert_allclose([each.cum_logprob for each in search.result(0)], expected, atol=1e-4)


def test_a_forced_token_has_logprob_0(backend):
    params = BeamParams(forced_tokens={1: 2}, allowed_ids=[0, 1], max_new_tokens=2)
    search = started(backend, 2, 3, params)
    step(backend, search, np.log([[0.3, 0.2, 0.5]]))
    step(backend, search, [[0, 0, -np.inf], [-np.inf] * 3])
    assert sequences(search.result(0)) == [[0, 2], [1, 2]]
    assert_close([found.logprobs for found in search.result(0)], np.log([[0.3, 1], [0.2, 1]]))

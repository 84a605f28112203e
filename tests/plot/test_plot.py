"""What `cupydecode.plot` draws, read back from matplotlib's artists."""

import itertools

import numpy as np
import pytest

import cupydecode as cd

pyplot = pytest.importorskip("matplotlib.pyplot")

SPECIAL_TEXTS = ["$x$", "$\\frac{$", "a\nb", " the", "", "\x00\t", "_é"]
ESCAPED_TEXTS = ["$x$", "$\\frac{$", "a\\nb", "␣the", '""', "\\x00\\t", "_é"]


@pytest.fixture(autouse=True)
def _figures():
    pyplot.switch_backend("agg")
    pyplot.close("all")
    yield
    pyplot.close("all")


def ticks(ax):
    return [label.get_text() for label in ax.get_yticklabels()]


def boxes(ax):
    return [text for text in ax.texts if text.get_bbox_patch()]


def run_search(put=np.asarray, seed=0, steps=None, width=3, **options):
    """Runs two requests over a random table. Returns the search and each step's outputs."""
    table = np.random.default_rng(seed).normal(size=(7, 7)).astype(np.float32)
    search = cd.BeamSearch(
        2, beam_width=width, vocab_size=7, max_length=7, like=put(table), **options
    )
    for slot in range(2):
        search.start(slot, [slot], cd.BeamParams(end_ids=6))
    tokens, step_outputs = [0, 1], []
    while not search.done() and len(step_outputs) != steps:
        step_outputs.append(search.step(put(table[tokens])))
        tokens = step_outputs[-1][0].tolist()
    return search, step_outputs


def test_distribution(backend):
    logits = backend.put(np.log([[0.1, 0.4, 0.05, 0.3, 0.15]]), np.float32)
    ax = cd.plot.distribution(logits, top_k=2, max_tokens=3)
    assert ticks(ax) == ["1", "3", "4", "(2 more)"]
    before, after = ([bar.get_width() for bar in bars] for bars in ax.containers)
    assert before == pytest.approx([0.4, 0.3, 0.15, 0.15], abs=1e-5)
    assert after == pytest.approx([4 / 7, 3 / 7, 0, 0], abs=1e-5)


def test_distribution_filters_an_edited_row(backend):
    logits = backend.put(np.log([0.5, 0.3, 0.2, 9]), np.float32)
    edited = backend.put([[-np.inf, 0, np.log(3)]], np.float32)
    ax = cd.plot.distribution(logits, edited=edited, vocab_size=3, temperature=0.5)
    before, after = ([bar.get_width() for bar in bars] for bars in ax.containers)
    assert before == pytest.approx([0.5, 0.3, 0.2], abs=1e-5)
    assert after == pytest.approx([0, 0.1, 0.9], abs=1e-5)
    with pytest.raises(ValueError, match="logits has 4 tokens but edited has 3"):
        cd.plot.distribution(logits, edited=edited)
    with pytest.raises(ValueError, match="edited has no distribution"):
        cd.plot.distribution(logits, edited=backend.put([-np.inf] * 4, np.float32))


@pytest.mark.parametrize("mask", [[0b1000], [False, False, False, True]])
def test_distribution_shows_an_unlikely_token_that_a_mask_keeps(mask):
    ax = cd.plot.distribution([3.0, 2, 1, -9, 50], bitmask=mask, vocab_size=4, max_tokens=2)
    assert ticks(ax) == ["0", "3", "(2 more)"]


def test_token_text_is_escaped_and_not_parsed_as_mathtext():
    bars = cd.plot.distribution(-np.arange(7.0), to_text=SPECIAL_TEXTS.__getitem__)
    tree = cd.plot.beams(*run_search(width=7), to_text=SPECIAL_TEXTS.__getitem__)
    assert ticks(bars) == ESCAPED_TEXTS
    assert {text.get_text() for text in boxes(tree)} == set(ESCAPED_TEXTS)
    for ax in (bars, tree):
        ax.figure.canvas.draw()  # This would raise if the unfinished formula were parsed.


def test_given_axes_are_used():
    _, (left, right) = pyplot.subplots(ncols=2)
    assert cd.plot.distribution([1.0, 2], ax=left) is left
    assert cd.plot.beams(*run_search(), ax=right) is right
    assert len(pyplot.get_fignums()) == 1


@pytest.mark.parametrize("steps", [0, 2, None])
def test_beams_draws_every_node_once(backend, steps):
    search, step_outputs = run_search(backend.put, steps=steps, pad_id=-1)
    results = search.result(1)
    nodes = {tuple(found.tokens) for found in results}
    paths = [()] * 6
    for tokens, parents in step_outputs:
        paths = [(*paths[p], t) for t, p in zip(tokens.tolist(), parents.tolist(), strict=True)]
        nodes.update(path for path in paths[3:] if path[-1] != -1)

    ax = cd.plot.beams(search, step_outputs, slot=1)
    assert sorted(text.get_text() for text in boxes(ax)) == sorted(str(n[-1]) for n in nodes)
    scores = [text.get_text() for text in ax.texts if text not in boxes(ax)]
    assert sorted(scores) == sorted(f"{found.score:.2f}" for found in results)
    if results:
        top = [int(text.get_text()) for text in boxes(ax) if text.get_position()[1] == 0]
        assert top == results[0].tokens


@pytest.mark.parametrize("seed", range(3))
def test_no_labels_overlap(seed):
    ax = cd.plot.beams(*run_search(seed=seed, width=5), to_text=lambda token: "w" * (1 + 2 * token))
    ax.figure.canvas.draw()
    extents = [text.get_window_extent() for text in ax.texts]
    assert not any(a.overlaps(b) for a, b in itertools.combinations(extents, 2))


def test_dead_rows_are_not_drawn():
    search, steps = run_search(trie=cd.TokenTrie([[1, 2, 3]]))
    assert [text.get_text() for text in boxes(cd.plot.beams(search, steps))] == ["1", "2", "3"]


@pytest.mark.parametrize(
    ("logits", "options", "error", "message"),
    [
        (np.zeros((2, 3)), {}, ValueError, "one row"),
        ([np.nan, 1], {}, ValueError, "NaN"),
        ([1.0, 2], {"bitmask": [0]}, ValueError, "masked"),
        ([1.0, 2], {"top_p": 2}, ValueError, "top_p"),
        ([1.0, 2], {"max_tokens": 0}, ValueError, "max_tokens"),
        ([1.0, 2], {"to_text": ["a", "b"]}, TypeError, "to_text"),
        ([1.0, 2], {"ax": "left"}, TypeError, "ax must"),
    ],
)
def test_bad_distribution(logits, options, error, message):
    with pytest.raises(error, match=message):
        cd.plot.distribution(logits, **options)
    assert not pyplot.get_fignums()


def test_bad_beams():
    search, steps = run_search()
    for arguments, error, message in [
        ((steps, search), TypeError, "search must be a BeamSearch"),
        ((search, [tokens for tokens, _ in steps]), TypeError, r"steps\[0\] must be a pair"),
        ((search, [([1], [0])]), ValueError, "6 rows"),
        ((search, [([1] * 6, [5] * 6)]), ValueError, "outside slot 0"),
        ((search, steps[-1:] * len(steps)), ValueError, "do not lead to the results"),
    ]:
        with pytest.raises(error, match=message):
            cd.plot.beams(*arguments)
    assert not pyplot.get_fignums()


def test_logprobs(backend):
    values = backend.put([-np.inf, -10, 0, -5, -0.1], np.float32)
    ax = cd.plot.logprobs(backend.put([[4, 3, 2, -100, 1, 0]]), values)
    assert [text.get_text() for text in ax.texts] == ["4", "3", "2", "1", "0"]
    unscored, impossible, lowest, middling, likely = (box.get_facecolor() for box in ax.patches)
    assert impossible == lowest and sum(lowest) < sum(middling) < sum(likely)
    assert max(unscored[:3]) - min(unscored[:3]) < 0.1  # A token without a score is grey.


def test_logprobs_escapes_text_and_fits_it_in_its_boxes():
    words = [*SPECIAL_TEXTS, "end\n", "x" * 30]
    ax = cd.plot.logprobs(range(9), np.zeros(9), columns=20, to_text=words.__getitem__)
    ax.figure.canvas.draw()
    assert [text.get_text() for text in ax.texts] == [*ESCAPED_TEXTS, "end\\n", "x" * 20, "x" * 10]
    extents = [text.get_window_extent() for text in ax.texts]
    assert not any(a.overlaps(b) for a, b in itertools.combinations(extents, 2))
    for text, box in zip(extents, ax.patches, strict=True):
        assert text.width == pytest.approx(box.get_window_extent().width, rel=0.15)


@pytest.mark.parametrize(
    ("tokens", "values", "message"),
    [([1, 2, 3], [0], "3 tokens need"), ([[1], [2]], [0], "one row"), ([-100], [0], "ids to show")],
)
def test_bad_logprobs(tokens, values, message):
    with pytest.raises(ValueError, match=message):
        cd.plot.logprobs(tokens, values)
    assert not pyplot.get_fignums()

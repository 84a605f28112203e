"""The gradient of `score` against torch's autograd in float64."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import cupydecode as cd
from cupydecode._arguments.results import result_arrays
from cupydecode._runtime import view
from cupydecode._score.forward import forward
from cupydecode._score.gradient import gradient
from cupydecode._score.results import Score, result_shapes
from cupydecode._score.rows import ScoredRows

from ..support.layouts import StridedArray, generators, layouts
from ..support.scoring import assert_gradient, expected_gradient, put_arrays, score_cases

torch = pytest.importorskip("torch")


def our_gradient(backend, logits, tokens, options, weights, entropy_weights):
    """Uses autograd on torch. On the other backends, it makes the calls that autograd would."""
    tokens, options = backend.put(tokens), put_arrays(backend, options)
    weights = [None if w is None else backend.put(w) for w in (weights, entropy_weights)]
    entropy = entropy_weights is not None
    if backend.name.startswith("torch"):
        result = cd.score(logits.requires_grad_(), tokens, entropy=entropy, **options)
        pairs = zip([result.logprobs, result.entropy], weights, strict=True)
        outputs, weights = zip(*[pair for pair in pairs if pair[1] is not None], strict=True)
        return torch.autograd.grad(outputs, logits, weights)[0]
    others = map(options.get, ["temperature", "bitmask", "vocab_size"])
    rows = ScoredRows(view(logits, "logits"), tokens, *others)
    softmax = backend.place.new_array((*rows.shape, 3), "float32", "softmax")
    arrays = result_arrays(Score, rows, result_shapes(rows.shape, tokens.shape, False, entropy, 0))
    forward(rows, arrays | {"softmax": softmax})
    return gradient(rows, softmax, *[None if w is None else view(w, "weights") for w in weights])


@settings(max_examples=settings().max_examples * 2 // 3)
@given(score_cases(), layouts, generators, st.sampled_from(["logprobs", "entropy", "both"]))
def test_equals_autograd(backend, case, layout, rng, loss_terms):
    logits, tokens, options, _ = case
    logits[logits == np.inf] = 9  # torch gives NaN for +inf.
    weights = None if loss_terms == "entropy" else rng.standard_normal(tokens.shape, np.float32)
    entropy_grads = (
        None if loss_terms == "logprobs" else rng.standard_normal(len(logits), np.float32)
    )
    strided = StridedArray(backend, logits, layout).array
    got = backend.get(our_gradient(backend, strided, tokens, options, weights, entropy_grads))
    assert got.dtype == logits.dtype
    assert_gradient(got, *expected_gradient(*case, weights, entropy_grads))


def test_infinities_bad_rows_and_padding(backend):
    inf, nan = np.inf, np.nan
    logits = np.full((5, 1030), -inf, np.float32)
    logits[:, -2:] = [[0, 0], [inf, inf], [nan, 0], [nan, 0], [nan, 0]]
    tokens, weights = np.array([1029, 1029, 0, -100, 0]), np.float32([1, 1, 1, 1, 0])
    got = our_gradient(backend, backend.put(logits), tokens, {"temperature": 1}, weights, weights)
    expected = np.zeros(logits.shape)
    expected[:2, -2:], expected[2] = [-0.5, 0.5], nan
    np.testing.assert_allclose(backend.get(got), expected, atol=1e-6)


def test_a_loss_over_shifted_labels(torch_device):
    torch.manual_seed(0)
    logits = torch.randn(2, 5, 33, device=torch_device, requires_grad=True)
    labels = torch.randint(33, (2, 5), device=torch_device)
    labels[0, :3] = -100
    ours = -cd.score(logits[:, :-1], labels[:, 1:]).logprobs.sum()
    theirs = torch.nn.functional.cross_entropy(logits[:, :-1].mT, labels[:, 1:], reduction="sum")
    torch.testing.assert_close(ours, theirs)
    torch.testing.assert_close(*[torch.autograd.grad(loss, logits) for loss in (ours, theirs)])


def test_only_logprobs_and_entropy_have_gradients(torch_device):
    logits = torch.zeros(2, 3, device=torch_device, requires_grad=True)
    options = {"temperature": [1, 2], "ranks": True, "entropy": True, "top_logprobs": 1}
    result = cd.score(logits, [0, 1], **options)
    assert [name for name, x in vars(result).items() if x.requires_grad] == ["logprobs", "entropy"]
    with torch.no_grad():
        assert not cd.score(
            logits, [0, 1], out=cd.Score(logits.new_empty(2))
        ).logprobs.requires_grad
    with pytest.raises(ValueError, match="no gradient flows through out="):
        cd.score(logits, [0, 1], out=cd.Score(logits.new_empty(2)))
    for scored in (logits, logits.detach()):  # The second is as in calibrating a frozen model.
        with pytest.raises(ValueError, match="no gradient flows to temperature"):
            cd.score(scored, [0, 1], temperature=logits.sum() + 1)


def test_logits_changed_before_the_backward_pass(torch_device):
    logits = torch.zeros(2, 3, device=torch_device, requires_grad=True) * 1
    loss = cd.score(logits, [0, 1]).logprobs.sum()
    logits += 1
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


@pytest.mark.parametrize("torch_device", ["cuda"], indirect=True)
def test_past_32_bits_and_only_the_gradient_is_a_large_allocation(torch_device):
    logits = torch.zeros(2, 8400, 128256, dtype=torch.bfloat16, device=torch_device)
    logits[-1, -2] = torch.randn(128256)
    tokens, shifted = torch.full((2, 8399), 7, device=torch_device), logits[:, :-1]
    assert shifted.numel() > 2**31
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    result = cd.score(shifted.requires_grad_(), tokens, entropy=True)
    assert torch.cuda.max_memory_allocated() - before < 2**21
    (got,) = torch.autograd.grad(result.logprobs.sum(), shifted)
    assert torch.cuda.max_memory_allocated() - before < shifted.nbytes + 2**23

    last = logits[-1, -2].double().requires_grad_()
    expected = last.log_softmax(0)[7]
    assert result.logprobs[-1, -1].item() == pytest.approx(expected.item(), abs=1e-5)
    torch.testing.assert_close(got[-1, -1], torch.autograd.grad(expected, last)[0].bfloat16())

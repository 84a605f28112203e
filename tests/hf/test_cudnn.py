"""cuDNN's attention is off where it would plan for each length, and is always put back."""

import contextlib

import pytest

from ..support.models import build, torch
from .compare import _replay, generate, hf

is_on = torch.backends.cuda.cudnn_sdp_enabled


@pytest.mark.filterwarnings("ignore:cupydecode.hf runs.*hook")
@pytest.mark.parametrize(("min_pairs", "in_prefill"), [(76, False), (75, True)])
def test_only_a_long_prefill_has_it(torch_device, monkeypatch, min_pairs, in_prefill):
    monkeypatch.setattr(_replay.cudnn, "MIN_PAIRS", min_pairs)  # The batch has 3 x 5 x 5 pairs.
    model, seen = hf.enable(build("llama", torch_device)), []
    model.register_forward_pre_hook(lambda *_: seen.append(is_on()))
    generate(model)
    assert seen == [in_prefill] + [False] * 8 and is_on()


def test_it_is_back_after_an_error(model):
    with pytest.raises(ZeroDivisionError):
        generate(model, logits_processor=[lambda ids, scores: 1 / 0])
    assert is_on()


def test_calls_that_overlap_share_a_pause():
    first, second = contextlib.ExitStack(), contextlib.ExitStack()
    for each in (first, second):
        each.enter_context(_replay.cudnn.paused())
    first.close()
    assert not is_on()
    second.close()
    assert is_on()


@pytest.mark.parametrize("backend", ["CUDNN_ATTENTION", "MATH"])
def test_a_users_own_choice_stays(backend):
    with torch.nn.attention.sdpa_kernel(getattr(torch.nn.attention.SDPBackend, backend)):
        before = is_on()
        with _replay.cudnn.paused():
            assert is_on() == before
        assert is_on() == before

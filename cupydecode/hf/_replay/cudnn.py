"""Keeps torch from choosing cuDNN's attention where its planning would slow a call.

cuDNN makes a plan for each new length, which takes as long as several eager steps. torch's switch
holds for the whole process, so calls in several threads share one pause.
"""

import contextlib
import threading
from collections.abc import Iterator
from typing import Any

import torch

# From about this many pairs of tokens on, cuDNN's faster kernel should repay its planning.
MIN_PAIRS = 2**28

_LOCK = threading.Lock()
_pausing: set[object] = set()


@contextlib.contextmanager
def paused() -> Iterator[None]:
    cuda, token = torch.backends.cuda, object()
    try:
        with _LOCK:
            has_others = cuda.flash_sdp_enabled() and cuda.mem_efficient_sdp_enabled()
            if _pausing or (has_others and cuda.cudnn_sdp_enabled()):
                _pausing.add(token)
                cuda.enable_cudnn_sdp(False)
        yield
    finally:
        with _LOCK:
            if _pausing == {token}:
                cuda.enable_cudnn_sdp(True)
            _pausing.discard(token)


def paused_for_prompt(model: Any, args: Any, kwargs: Any) -> contextlib.AbstractContextManager[Any]:
    """Takes the arguments of ``generate``. cuDNN stays on for a prompt that gains from it."""
    given = (*args[:1], *map(kwargs.get, ("inputs", "input_ids", "inputs_embeds")))
    shape: Any = next((each.shape for each in given if torch.is_tensor(each)), ())
    is_text = model.main_input_name == "input_ids"
    is_long = is_text and len(shape) > 1 and shape[0] * shape[1] ** 2 >= MIN_PAIRS
    has_one_length = model.config.model_type == "whisper"  # Each sound is padded to 30 seconds.
    return contextlib.nullcontext() if is_long or has_one_length else paused()

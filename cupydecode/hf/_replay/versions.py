"""What depends on the release of transformers."""

from __future__ import annotations

import functools
import warnings

import transformers
from transformers.generation.utils import ALL_CACHE_NAMES

RELEASE = tuple(map(int, transformers.__version__.split(".")[:2]))
NEWEST_TESTED = (5, 27)
CACHE: str = ALL_CACHE_NAMES[0]  # the argument: past_key_values at first, and later cache


@functools.cache
def warn_if_untested() -> None:
    if RELEASE > NEWEST_TESTED:
        warnings.warn(
            f"cupydecode.hf is tested up to transformers {NEWEST_TESTED[0]}.{NEWEST_TESTED[1]}, "
            f"and this is {transformers.__version__}. Compare its output with plain generate's.",
            stacklevel=3,
        )

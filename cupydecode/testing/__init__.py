"""Test a sampler of your own: hard inputs, and checks of what it keeps and what it draws.

Only the two strategies, `logits` and `filters`, need hypothesis.
"""

from ._draws import assert_draws
from ._kept import assert_kept
from ._strategies import filters, logits

__all__ = ["assert_draws", "assert_kept", "filters", "logits"]

"""Log-probabilities of given tokens."""

from typing import Any

from .._arguments.checks import logit_array
from .._arguments.results import result_arrays
from .._runtime import compilable
from .forward import forward
from .results import Score, result_shapes
from .rows import ScoredRows


@compilable
def score(
    logits: Any,
    tokens: Any = None,
    *,
    temperature: Any = 1.0,
    bitmask: Any = None,
    vocab_size: int | None = None,
    ranks: bool = False,
    entropy: bool = False,
    top_logprobs: int = 0,
    out: Score | None = None,
) -> Score:
    """Log-probabilities of given tokens. Never waits for the GPU, and can be captured.

    The distribution is the softmax of the masked logits over the temperature. On torch,
    `logprobs` and `entropy` are differentiable in `logits`.

    Parameters
    ----------
    logits : float32, float16 or bfloat16 [..., V]
    tokens : integer [...] or [..., n], optional
        One id a row, or n. A negative id gets logprob 0, rank 0 and no gradient. A row with only
        such ids has entropy 0, whatever its logits.
    temperature : finite, above 0
        A number, or an array that matches the leading axes of `logits` from the left. Pass 1, not
        0, for a row whose token was drawn greedily.
    bitmask, vocab_size
        As in `sample`. A masked id gets -inf.
    ranks : bool
        Also return each token's place in its row. Equal logits rank by lower id.
    entropy : bool
        Also return each row's entropy.
    top_logprobs : int
        Also return each row's best n tokens, for n up to 128.
    out : Score, optional
        Arrays to fill, if no gradient is needed. Its `status` may be None, which skips it.

    Returns
    -------
    Score

    Examples
    --------
    >>> import numpy as np
    >>> logits = np.log([[0.5, 0.3, 0.2], [0.1, 0.1, 0.8]])
    >>> score(logits, [1, -100], ranks=True, entropy=True)
    Score(logprobs=[-1.204, 0.0], status=[0, 0], ranks=[2, 0], entropy=[1.0297, 0.0])
    """
    rows = ScoredRows(logit_array(logits), tokens, temperature, bitmask, vocab_size)
    ids = rows.tokens.shape if rows.tokens else None
    shapes = result_shapes(rows.shape, ids, ranks, entropy, top_logprobs)
    if getattr(logits, "requires_grad", False) or getattr(temperature, "requires_grad", False):
        from .._torch import autograd  # It imports torch.

        if autograd.needs_gradient(logits, temperature, out):
            return autograd.score(autograd.op_arguments(rows), shapes)
    arrays = result_arrays(Score, rows, shapes, out)
    forward(rows, arrays)
    return out or Score(**arrays)

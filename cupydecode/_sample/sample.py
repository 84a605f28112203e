"""One token for each row of logits, in one launch."""

from typing import Any

from .._arguments.checks import logit_array
from .._arguments.results import result_arrays
from .._arguments.rows import Rows
from .._runtime import compilable
from ..reference.noise import new_seed
from .draw import draw, refuse_repeated_draws
from .results import Sample, read_outputs


@compilable
def sample(
    logits: Any,
    *,
    temperature: Any = 1.0,
    top_k: Any = 0,
    top_p: Any = 1.0,
    min_p: Any = 0.0,
    seed: Any = None,
    step: Any = 0,
    bitmask: Any = None,
    vocab_size: int | None = None,
    logprobs: str | bool | None = None,
    top_logprobs: int = 0,
    invalid_token: int = -1,
    out: Sample | None = None,
) -> Sample:
    """Draw a token from each row of logits. Never waits for the GPU, and can be captured.

    The mask applies first, then temperature, top-k, top-p and min-p. Equal logits rank by lower
    id. The filters, `seed` and `step` are numbers, or arrays that match the leading axes of
    `logits` from the left. As in `SamplingParams`, None means the default, and a float such as 5.0
    counts as an integer.

    Parameters
    ----------
    logits : float32, float16 or bfloat16 [..., V]
    temperature : finite, 0 or more
        0 is greedy.
    top_k : integer
        Keeps exactly k tokens. Off unless from 1 to V - 1.
    top_p : from 0 to 1
        Keeps a token while the mass before it is below this. The best always stays.
    min_p : from 0 to 1
        Keeps a token that is at least this many times as probable as the best.
    seed, step : integer
        A draw is a function of these, its row and its filters. Rows that share a seed through
        broadcasting draw independently. By default each call takes a fresh seed. To capture a
        random draw, give at least one of the two as a GPU array.
    bitmask : int32 [..., ceil(V / 32)] or bool [..., V], optional
        Bit ``t % 32`` of word ``t // 32``, or True in column t, allows token t. On the device of
        `logits`.
    vocab_size : int, optional
        Columns from this one on are ignored.
    logprobs : {None, "raw", "filtered"}
        Also return log-probabilities and ranks: the model's own, or in the distribution drawn from.
        False is None, and True is "raw".
    top_logprobs : int
        With `logprobs`, also return the best n tokens, for n up to 128.
    invalid_token : int
        The token of a row with a bad status.
    out : Sample, optional
        Arrays to fill. Its `status` and `ranks` may be None, which skips them.

    Returns
    -------
    Sample

    Examples
    --------
    >>> import numpy as np
    >>> logits = np.log([[0.5, 0.3, 0.2], [0.1, 0.1, 0.8]])
    >>> sample(logits, top_k=[1, 2], top_p=0.7, seed=0, logprobs="raw")
    Sample(tokens=[0, 2], status=[0, 0], logprobs=[-0.6931, -0.2231], ranks=[1, 1])
    """
    parameters = {
        "temperature": temperature,
        "top_k": top_k,
        "top_p": top_p,
        "min_p": min_p,
        "seed": new_seed() if seed is None else seed,
        "step": step,
    }
    rows = Rows(logit_array(logits), parameters, bitmask, vocab_size)
    outputs = read_outputs(logprobs, top_logprobs, invalid_token)
    arrays = result_arrays(Sample, rows, outputs.shapes(rows.shape), out)
    refuse_repeated_draws(rows)
    draw(rows, outputs, arrays)
    return out or Sample(*arrays.values())

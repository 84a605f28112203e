"""One token for each row of logits, in one launch."""

from __future__ import annotations

import functools
import secrets
from dataclasses import dataclass
from typing import Any

import numpy as np

from .._checks import apart, apart_or_same, integer, logit_array, writable
from .._constants import LOGPROB_MODES, MAX_TOP_LOGPROBS, Status
from .._runtime import Kernel, Shape, View, common_place, untraced, view
from .._scan import LOGIT_TYPES
from ..reference.noise import Noise
from ..reference.sampling import sample_row
from .batch import Batch, aligned, parameter, read_batch
from .launch import launch

_KERNEL = Kernel("sampling/sample.cu", "sample", LOGIT_TYPES)
_DTYPES = {
    "tokens": "int64",
    "status": "int32",
    "logprobs": "float32",
    "ranks": "int32",
    "top_tokens": "int64",
    "top_logprobs": "float32",
}


@dataclass(eq=False, repr=False)
class Sample:
    """The result of `sample`, for logits of shape `[..., V]`. Fields not asked for are None.

    Attributes
    ----------
    tokens : int64 [...]
    status : int32 [...]
        A `Status` for each row.
    logprobs : float32 [...]
        Of each token; -inf for a row with a bad status.
    ranks : int32 [...]
        1 for the row's best token; 0 for a row with a bad status.
    top_tokens, top_logprobs : int64 and float32 [..., n]
        The best n, best first, padded with -1 and -inf.

    Examples
    --------
    >>> import numpy as np
    >>> sample(np.array([[0.0, 1], [np.nan, 0]]), temperature=0)
    Sample(tokens=[1, -1], status=[0, 1])
    """

    tokens: Any
    status: Any = None
    logprobs: Any = None
    ranks: Any = None
    top_tokens: Any = None
    top_logprobs: Any = None

    @untraced
    def raise_for_status(self) -> None:
        """Raise `ValueError`, naming the rows, if any has a bad status. Waits for the GPU."""
        if self.status is None:
            raise ValueError("this Sample has no status array, so its rows cannot be checked")
        status = np.atleast_1d(view(self.status, "status").values())
        faults = []
        for code in list(Status)[1:]:
            if len(rows := np.argwhere(status == code)):
                shown = (rows[:10, 0] if status.ndim == 1 else rows[:10]).tolist()
                more = f" and {len(rows) - 10} more" if len(rows) > 10 else ""
                faults.append(f"{code.name} in rows {shown}{more}")
        if faults:
            raise ValueError(f"sample found no token: {'; '.join(faults)}")

    def __repr__(self) -> str:
        arrays = [view(array, name) for name, array in vars(self).items() if array is not None]
        return f"Sample({', '.join(f'{array.name}={_describe(array)}' for array in arrays)})"


def _describe(array: View) -> str:
    if array.size > 16 or array.place.capturing():
        return f"<{array.dtype} {list(array.shape)} on {array.place.device}>"
    values = array.values()
    return str((values.astype(float).round(4) if array.kind == "f" else values).tolist())


@untraced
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
    logprobs: str | None = None,
    top_logprobs: int = 0,
    invalid_token: int = -1,
    out: Sample | None = None,
) -> Sample:
    """Draw a token from each row of logits. Never waits for the GPU, and can be captured.

    The mask applies first, then temperature, top-k, top-p and min-p. Equal logits rank by lower
    id. The filters, `seed` and `step` are numbers, or arrays that match the leading axes of
    `logits` from the left.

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
    bitmask : int32 [..., ceil(V / 32)], optional
        Bit ``t % 32`` of word ``t // 32`` allows token t. On the device of `logits`.
    vocab_size : int, optional
        Columns from this one on are ignored.
    logprobs : {None, "raw", "filtered"}
        Also return log-probabilities and ranks: the model's own, or in the distribution drawn from.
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
    source = logit_array(logits)
    arguments = read_batch(source, bitmask, (temperature, top_k, top_p, min_p))
    arguments["seed"] = secrets.randbits(64) if seed is None else parameter(source, seed, "seed")
    arguments["step"] = parameter(source, step, "step")
    if logprobs is not None and not (isinstance(logprobs, str) and logprobs in LOGPROB_MODES):
        raise ValueError(f"logprobs must be one of {tuple(LOGPROB_MODES)}, got {logprobs!r}")
    top = integer(top_logprobs, "top_logprobs", 0, MAX_TOP_LOGPROBS)
    if top and not logprobs:
        raise ValueError('top_logprobs needs logprobs="raw" or "filtered"')
    invalid_token = integer(invalid_token, "invalid_token", -(2**63), 2**63 - 1)

    results = _results(source, logprobs, top, out)
    if out is not None:
        _check_apart(results, arguments)
    arguments |= results
    if not source.place.on_gpu:
        _compute(arguments, vocab_size, logprobs, top, invalid_token)
    elif _repeats_itself(arguments) and source.place.capturing():
        raise RuntimeError(
            "seed and step are both host values, so every replay of this CUDA graph capture would "
            "repeat one draw; pass seed or step as a GPU array, and change it between replays"
        )
    else:
        mode = LOGPROB_MODES[logprobs]
        launch(
            _KERNEL, arguments, vocab_size, mode=mode, top_count=top, invalid_token=invalid_token
        )
    return out or Sample(*[array and array.array for array in results.values()])


def _results(logits: View, logprobs: str | None, top: int, out: Sample | None) -> dict[str, Any]:
    """The arrays to fill, or None, in the order of `Sample`."""
    if out is not None and not isinstance(out, Sample):
        raise TypeError(f"out must be a Sample, such as Sample(tokens), got {type(out).__name__}")
    results: dict[str, Any] = dict.fromkeys(_DTYPES)
    for name, shape in _result_shapes(logits.shape, logprobs, top):
        if out is None:
            results[name] = logits.place.result(shape, _DTYPES[name], name)
        elif (given := getattr(out, name)) is not None:
            results[name] = _target(logits, given, name, shape)
        elif name not in ("status", "ranks"):
            raise ValueError(f"out.{name} is None, but this call returns {name}")
    return results


@functools.lru_cache(maxsize=256)
def _result_shapes(logits: Shape, logprobs: str | None, top: int) -> list[tuple[str, Shape]]:
    names, rows = list(_DTYPES)[: 6 if top else 4 if logprobs else 2], logits[:-1]
    return [(name, (*rows, top) if name.startswith("top") else rows) for name in names]


def _target(logits: View, given: Any, name: str, shape: Shape) -> View:
    target = writable(given, f"out.{name}")
    common_place(logits, target)
    if target.dtype != _DTYPES[name]:
        raise TypeError(f"out.{name} must be {_DTYPES[name]}, got {target.dtype}")
    if target.shape == (*shape, 1):
        target = target.restrided(shape, target.strides[:-1])
    if target.shape != shape:
        raise ValueError(f"out.{name} must have shape {list(shape)}, got {list(target.shape)}")
    return target


def _check_apart(results: dict[str, View | None], arguments: dict[str, Any]) -> None:
    """A row's result may replace its own parameter, which it has read by then, and nothing else."""
    written = [array for array in results.values() if array]
    parameters = [array for array in list(arguments.values())[2:] if type(array) is View]
    for index, target in enumerate(written):
        apart(target, arguments["logits"], arguments["bitmask"], *written[:index])
        for array in parameters:
            if target.overlaps(array):
                apart_or_same(target, aligned(array, arguments["logits"].shape[:-1]))


def _compute(
    arguments: dict[str, Any], vocab_size: int | None, logprobs: str | None, top: int, invalid: int
) -> None:
    batch = Batch(arguments, vocab_size)
    strides = batch.streams().strides
    seeds, steps = batch.values("seed"), batch.values("step")
    arrays = {name: arguments[name].numpy() for name in _DTYPES if arguments[name]}
    for index, raw, scores, filters in batch.rows():
        stream = sum(map(int.__mul__, index, strides))
        noise = Noise(seeds[index] % 2**64, steps[index], stream)
        row = sample_row(raw, scores, filters, noise, logprobs, top)
        blanks = top - len(row.top_tokens)
        values = (
            invalid if row.status else row.token,
            row.status,
            row.logprob,
            row.rank,
            [*row.top_tokens, *[-1] * blanks],
            [*row.top_logprobs, *[-np.inf] * blanks],
        )
        for name, value in zip(_DTYPES, values, strict=True):
            if name in arrays:
                arrays[name][index] = value


def _repeats_itself(arguments: dict[str, Any]) -> bool:
    """Whether the call draws at random, and by numbers that a graph would hold as constants."""
    if type(arguments["seed"]) is View or type(arguments["step"]) is View:
        return False
    greedy = arguments["temperature"] == 0 or arguments["top_p"] == 0 or arguments["top_k"] == 1
    return not greedy

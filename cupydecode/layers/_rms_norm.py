"""Normalise each row by its root mean square."""

from typing import Any

import numpy as np

from .._arguments.checks import require_no_overlap, require_no_partial_overlap
from .._runtime import Grid, Kernel, Plan, View, planned, row_batches, untraced
from ..reference import layers as reference
from . import _operands as operands
from ._variants import instance

KERNEL = Kernel(
    "layers/rms_norm.cu",
    "rms_norm",
    [instance(dtype, aligned) for aligned in (True, False) for dtype in operands.DTYPES],
)


@untraced
def rms_norm(
    x: Any,
    weight: Any,
    *,
    eps: float = 1e-6,
    offset: float = 0.0,
    residual: Any = None,
    out: Any = None,
) -> Any:
    """``x / sqrt(mean(x ** 2) + eps) * weight``, along the last axis.

    Parameters
    ----------
    x : float32, float16 or bfloat16 [..., K]
        The other arrays have its dtype.
    weight : [K]
    eps : float
    offset : float
        Is added to each weight. Gemma's norms need 1.
    residual : [..., K], optional
        Is added last.
    out : [..., K], optional
        Receives the result. It may be `x` or `residual` itself.

    Returns
    -------
    [..., K], of the dtype, library and device of `x`

    Examples
    --------
    >>> rms_norm([[3.0, -3.0]], [1.0, 2.0], eps=0)
    array([[ 1., -2.]], dtype=float32)
    """
    source = operands.floats(x, "x")
    operands.require_shape(source, source.shape or ("...", "K"))
    factors = operands.require_shape(operands.floats(weight, "weight", source), source.shape[-1:])
    addend = operands.optional(residual, "residual", source, source.shape)
    eps, offset = operands.read_number(eps, "eps", 0), operands.read_number(offset, "offset")
    result = operands.result(out, source, source.shape)
    if out is not None:
        require_no_overlap(result, factors)
        require_no_partial_overlap(result, source, addend)
    normalise(source, factors, eps, offset, addend, result)
    return result.array


def normalise(
    x: View, weight: View, eps: float, offset: float, residual: View | None, out: View
) -> None:
    if x.place.on_gpu:
        aligned = operands.is_aligned(x, weight, residual, out)
        return _launch((eps, offset, aligned), x, weight, residual, out)
    with np.errstate(all="ignore"):
        y = reference.rms_norm(operands.on_host(x), operands.on_host(weight), eps, offset)
        operands.write_on_host(out, y + operands.on_host(residual) if residual else y)


@planned
def _launch(
    constants: tuple[float, float, bool], x: View, weight: View, residual: View | None, out: View
) -> Plan:
    (eps, offset, aligned), width = constants, x.shape[-1]
    threads = operands.whole_warps(-(-width * x.itemsize // operands.PACK_BYTES))
    name, plan = instance(x.dtype, aligned), []
    for rows, shape, packed in row_batches(x.shape[:-1], [x, residual or x, out]):
        arrays: dict[str, Any] = {
            "x": packed[0],
            "weight": weight,
            "residual": residual and packed[1],
        }
        numbers = {"shape": shape, "width": width, "eps": eps, "offset": offset}
        grid = Grid(rows if width else 0, threads)
        plan.append(
            operands.plan_launch(KERNEL, x.place, name, grid, arrays | {"out": packed[2]}, numbers)
        )
    return plan

"""The product of a few tokens and a weight matrix, with what comes just before and after it."""

import math
import struct
from typing import Any, NamedTuple

import numpy as np

from .._arguments.checks import (
    integers,
    require_no_overlap,
    require_no_partial_overlap,
    to_device,
)
from .._constants import Activation
from .._params.readers import choice
from .._runtime import Grid, Kernel, Plan, View, pack, planned, row_batches, untraced
from ..reference import layers as reference
from . import _operands as operands
from . import _variants as variants
from ._rms_norm import normalise

_MATRICES = ("first", "second", "third")
_read_flag = choice(False, True)
_read_activation = choice(*(each.name.lower() for each in Activation))


KERNEL = Kernel(
    "layers/linear.cu",
    "linear",
    [variants.instance(dtype, *each) for dtype in operands.DTYPES for each in variants.LINEAR],
)


@untraced
def linear(
    x: Any,
    weight: Any,
    bias: Any = None,
    *,
    norm: Any = None,
    eps: float = 1e-6,
    norm_offset: float = 0.0,
    gate: Any = None,
    activation: str = "silu",
    residual: Any = None,
    experts: Any = None,
    constant_weights: bool = False,
    out: Any = None,
) -> Any:
    """``h @ weight.T + bias``, where h is `x`, or ``rms_norm(x, norm)``.

    It is tuned for up to 32 tokens, and right for any number.

    Parameters
    ----------
    x : float32, float16 or bfloat16 [..., K]
        The other arrays of floats have its dtype.
    weight : [N, K], or a tuple of up to three such arrays
        A tuple stands for its matrices one below the other, as for a query, a key and a value.
    bias : [N], optional
        For a tuple of weights, it is a tuple that has an array or None for each.
    norm : [K], optional
    eps, norm_offset : float
        The `eps` and `offset` of that norm.
    gate : [N, K], optional
        The product is multiplied by ``activation(h @ gate.T)``.
    activation : {"silu", "gelu", "gelu_tanh", "relu"}
    residual : [..., N], optional
        Is added last.
    experts : integer [..., k], optional
        Each token's k experts. `weight` and `gate` are then [E, N, K], and `bias` is [E, N]. `x` is
        [..., 1, K] if a token's experts share their input, or [..., k, K]. The result is
        [..., k, N]. An index out of range gives zeros, before `residual`.
    constant_weights : bool
        Promises that no kernel which may still be running writes `weight` or `gate`. From sm_90,
        the call then starts to read them while it waits for its input.
    out : [..., N], optional
        Receives the result. It may be `residual` itself.

    Returns
    -------
    [..., N], of the dtype, library and device of `x`

    Examples
    --------
    >>> linear([[1.0, 2.0]], [[1.0, 1.0], [0.0, 3.0]], residual=[[10.0, 10.0]])
    array([[13., 16.]], dtype=float32)
    """
    source = operands.floats(x, "x")
    operands.require_shape(source, source.shape or ("...", "K"))
    chosen = None if experts is None else _read_experts(experts, source)
    weights, biases = _read_matrices(weight, bias, source, has_experts=bool(chosen))
    gates = operands.optional(gate, "gate", source, weights[0].shape)
    if gates and len(weights) > 1:
        raise ValueError("gate needs one weight, and not a tuple of several")
    factors = operands.optional(norm, "norm", source, source.shape[-1:])
    settings = _Settings(
        eps=operands.read_number(eps, "eps", 0),
        norm_offset=operands.read_number(norm_offset, "norm_offset"),
        activation=Activation[_read_activation(activation, "activation").upper()],
        constant_weights=_read_flag(constant_weights, "constant_weights"),
    )
    shape = *(chosen or source).shape[:-1], sum(each.shape[-2] for each in weights)
    addend = operands.optional(residual, "residual", source, shape)
    result = operands.result(out, source, shape)
    if out is not None:
        require_no_overlap(result, source, *weights, *biases, gates, factors, chosen)
        require_no_partial_overlap(result, addend)

    if result.size:
        run = _queue if source.place.on_gpu else _on_host
        run(settings, source, factors, weights, biases, gates, chosen, addend, result)
    return result.array


class _Settings(NamedTuple):
    eps: float
    norm_offset: float
    activation: Activation
    constant_weights: bool


def _read_experts(experts: Any, x: View) -> View:
    """Returns them as `[..., k, 1]`."""
    chosen = integers(experts, "experts")
    if len(x.shape) < 2 or len(chosen.shape) != len(x.shape) - 1:
        raise ValueError(
            f"with experts of shape [..., k], x must have shape [..., 1, K] or [..., k, K]; got "
            f"{list(chosen.shape)} and {list(x.shape)}"
        )
    operands.require_shape(chosen, (*x.shape[:-2], "k" if x.shape[-2] == 1 else x.shape[-2]))
    return operands.as_column(to_device(x.place, chosen))


def _read_matrices(
    weight: Any, bias: Any, x: View, has_experts: bool
) -> tuple[list[View], list[View | None]]:
    axes: tuple[int | str, ...] = ("E", "N", x.shape[-1]) if has_experts else ("N", x.shape[-1])
    is_tuple = isinstance(weight, tuple) and weight and len(getattr(weight[0], "shape", ())) > 1
    if not is_tuple:
        weight, bias = (weight,), (bias,)
    elif len(weight) > len(_MATRICES):
        raise ValueError(f"weight may be a tuple of at most 3 matrices, got {len(weight)}")
    elif bias is None:
        bias = (None,) * len(weight)
    elif not isinstance(bias, tuple) or len(bias) != len(weight):
        raise ValueError(f"bias must be a tuple of {len(weight)} arrays, as weight is")
    weights, biases = [], []
    for matrix, addend in zip(weight, bias, strict=True):
        weights.append(operands.require_shape(operands.floats(matrix, "weight", x), axes))
        biases.append(operands.optional(addend, "bias", x, weights[-1].shape[:-1]))
        axes = *weights[0].shape[:-2], *axes[-2:]
    return weights, biases


def _normalised(settings: _Settings, x: View, norm: View) -> View:
    h = x.place.new_array(x.shape, x.dtype, "x")
    normalise(x, norm, settings.eps, settings.norm_offset, None, h)
    return h


def _on_host(settings: _Settings, *arguments: Any) -> None:
    x, norm, weights, biases, gate, experts, residual, out = arguments
    h = operands.on_host(_normalised(settings, x, norm) if norm else x)
    h = np.broadcast_to(h, (*out.shape[:-1], h.shape[-1]))

    def product(tokens: Any, expert: Any) -> Any:
        parts = []
        for weight, bias in zip(weights, biases, strict=True):
            w, b, g = (operands.on_host(each, expert) for each in (weight, bias, gate))
            parts.append(reference.linear(tokens, w, b, g, settings.activation))
        return np.concatenate(parts, axis=-1)

    with np.errstate(all="ignore"):
        y = np.zeros(out.shape, np.float32) if experts else product(h, ...)
        indices = experts.numpy()[..., 0] if experts else []
        for expert in np.unique(indices).tolist():
            if 0 <= expert < weights[0].shape[0]:
                y[indices == expert] = product(h[indices == expert], expert)
        operands.write_on_host(out, y + operands.on_host(residual) if residual else y)


def _queue(settings: _Settings, *arguments: Any) -> None:
    x, norm, weights, biases, gate, experts, residual, out = arguments
    tokens = 1 if experts else math.prod(x.shape[:-1])
    # The kernel scales only the product, and the range of float16 is too small for that.
    folds = (
        tokens <= variants.FEW_TOKENS and x.dtype != "float16" and settings.norm_offset in (0, 1)
    )
    if norm and not folds:
        x, norm = _normalised(settings, x, norm), None
    variant = variants.UNALIGNED_LINEAR
    if operands.is_aligned(x, norm, gate, *weights):
        variant = variants.for_linear(
            x.place.multiprocessors, tokens, out.size // tokens, bool(gate)
        )
    x = operands.broadcast(x, (*out.shape[:-1], x.shape[-1]))
    absent = [None] * (len(_MATRICES) - len(weights))
    matrices = *weights, *absent, *biases, *absent
    _launch((settings, variant), x, experts, residual, out, gate, norm, *matrices)


@planned
def _launch(constants: tuple[_Settings, variants.LinearVariant], *views: Any) -> Plan:
    (settings, variant), (x, experts, _, out, gate, norm, *matrices) = constants, views
    rows = 8 * variant.row_groups
    weights, biases = matrices[: len(_MATRICES)], matrices[len(_MATRICES) :]
    shared = {"gate": gate, "norm": norm}
    shared |= {f"{name}.weight": each for name, each in zip(_MATRICES, weights, strict=True)}
    shared |= {f"{name}.bias": each for name, each in zip(_MATRICES, biases, strict=True)}
    numbers: dict[str, Any] = {
        "width": x.shape[-1],
        "expert_count": weights[0].shape[0] if experts else 1,
        "activation": settings.activation,
        "reads_early": settings.constant_weights,
        "eps": settings.eps,
        "inverse_width": 1 / max(x.shape[-1], 1),
        "adds_one": settings.norm_offset == 1,
    }
    tiles = columns = 0
    for name, weight in zip(_MATRICES, weights, strict=True):
        outputs = weight.shape[-2] if weight else 0
        fields = {"outputs": outputs, "first_tile": tiles, "out_column": columns}
        numbers |= {f"{name}.{field}": value for field, value in fields.items()}
        tiles += math.ceil(outputs / (rows // 2 if gate else rows))
        columns += outputs

    by_token = dict(zip(("x", "experts", "residual", "out"), views, strict=False))
    instance, plan = variants.instance(x.dtype, *variant), []
    for tokens, shape, packed in row_batches(out.shape[:-1], [v or x for v in by_token.values()]):
        # A block's tokens are neighbours on the innermost axis.
        inner, middle = struct.unpack("2q", shape.data)
        inner = min(inner, tokens)
        inner_blocks = inner if experts else -(-inner // (8 * variant.token_groups))
        blocks = tokens // inner * inner_blocks
        shape = pack("RowShape", inner=inner_blocks, middle=middle)
        numbers |= {"shape": shape, "token_blocks": blocks, "inner_tokens": inner}
        arrays = {k: v and each for (k, v), each in zip(by_token.items(), packed, strict=True)}
        grid = Grid(tiles * blocks, 32 * variant.warps)
        plan.append(operands.plan_launch(KERNEL, x.place, instance, grid, arrays | shared, numbers))
    return plan

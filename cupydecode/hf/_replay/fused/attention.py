"""Attention on our kernel for any module, and a whole module of rotary self-attention."""

from collections.abc import Callable, Iterable
from types import SimpleNamespace
from typing import Any, NamedTuple

import torch

from .... import layers
from .. import attention, kernel_limits
from ..cache import FixedCache
from ..cache_layers import LENGTHS
from .piece import Arguments, Piece, input_name, piece_of
from .probe import Opaque, Probe, Unequal
from .products import Linear, claim_norm, linear_stand_ins, project, project_and_add

_HEAD_NORMS = {"q_norm": "query_norm", "k_norm": "key_norm"}  # The second is the kernel's name.


def attend(
    note_use: Callable[[], None], query: Any, key: Any, value: Any, bias: Any, **options: Any
) -> Any:
    """Is the `attention.REPLACEMENT` of each module in a fused model."""
    (rows, heads, count, _), (_, key_heads, room, _) = query.shape, key.shape
    if not (
        kernel_limits.can_multiply(query, key, value)
        and kernel_limits.are_heads(key, value)
        and len(key) == rows
        and key.shape[:3] == value.shape[:3]
        and count * heads <= kernel_limits.MAX_QUERIES * key_heads
        and (bias is None or (bias.shape[3:] == (room,) and bias.itemsize <= 4))
    ):
        return None
    note_use()
    # The mask already hides what lies past a row's length, but the kernel need not read that.
    lengths = getattr(key, LENGTHS, None)
    return layers.attend(query.transpose(1, 2), key, value, lengths, bias=bias, **options)


class AttentionVariant(NamedTuple):
    rotates: bool
    scale: float | None = None
    softcap: float | None = None


def _first_names(module: Any) -> list[str]:
    """Names the projections to queries, keys and values, which Phi-3 has in one matrix."""
    return ["qkv_proj"] if "qkv_proj" in module._modules else ["q_proj", "k_proj", "v_proj"]


class SelfAttention(Piece):
    """Projects, normalises any heads, rotates, stores, attends and projects again."""

    @staticmethod
    def may_replace(module: Any) -> bool:
        has_children = {*_first_names(module), "o_proj"} <= module._modules.keys()
        return has_children and isinstance(vars(module).get("layer_idx"), int)

    def guesses(self) -> Iterable[AttentionVariant]:
        return AttentionVariant(rotates=True), AttentionVariant(rotates=False)

    def check(
        self, probe: Probe, arguments: Arguments, guess: AttentionVariant
    ) -> AttentionVariant:
        name, keys = input_name(arguments), self._cache_layer(arguments).keys
        x = probe.input(*arguments[name].shape)
        angles = tuple(
            probe.random(len(x), *each.shape[1:]) for each in arguments["position_embeddings"]
        )
        stand_ins = linear_stand_ins(probe, self.module, [*_first_names(self.module), "o_proj"])
        for norm_name, norm in self._head_norms().items():
            stand_ins[norm_name] = probe.stand_in(norm_name, *norm.weight.shape * 2)
        clone = self.probe_copy(probe, **stand_ins)
        spy = _Spy(probe, clone)
        mask = SimpleNamespace(is_floating_point=lambda: True)  # It can only be handed on.
        replaced = {"position_embeddings": angles, "attention_mask": mask}
        own, weights = probe.run(
            clone, arguments | replaced | {name: x, _cache_name(arguments): spy.cache}
        )

        heads = self._split_heads(clone, x, None, keys)
        for i, norm_name in enumerate(_HEAD_NORMS):
            if self._is_per_head(norm_name, keys):
                heads[i] = stand_ins[norm_name](heads[i])
        stored = x.new_empty(2, len(x), keys.shape[1], x.shape[1], keys.shape[3])
        given = [*heads, *(angles if guess.rotates else (None, None)), *stored, [0] * len(x)]
        layers.rotate_and_store(*given)
        probe.require_equal(heads[0].transpose(1, 2), spy.query)
        for ours, its in zip(stored, spy.stored, strict=True):
            probe.require_equal(ours, its)
        probe.require_equal(clone.o_proj(spy.output.flatten(2)), own)
        if spy.bias is not mask or spy.options["sinks"] is not None or weights is not None:
            raise Unequal("its attention takes more than the mask, or it returns more")
        return guess._replace(scale=spy.options["scale"], softcap=spy.options["softcap"])

    def takes(self, arguments: Arguments) -> bool:
        x, layer = arguments[input_name(arguments)], self._cache_layer(arguments)
        angles = arguments.get("position_embeddings")
        if not (x.dim() == 3 and isinstance(angles, tuple) and hasattr(layer, "store")):
            return False
        return (
            kernel_limits.are_alike(x, layer.keys, layer.values)
            and kernel_limits.are_heads(layer.keys)
            and layer.keys.shape == layer.values.shape
            and torch.is_tensor(arguments.get("attention_mask"))
            and all(each.dim() == 3 and each.itemsize <= 4 for each in angles)
            and self._fold_head_norms(layer.keys) is not None
        )

    def run(
        self,
        variant: AttentionVariant,
        arguments: Arguments,
        norm: Any = None,
        residual: Any = None,
    ) -> Any:
        module, layer = self.module, self._cache_layer(arguments)
        heads = self._split_heads(module, arguments[input_name(arguments)], norm, layer.keys)
        norms = self._fold_head_norms(layer.keys) or {}
        angles = arguments["position_embeddings"] if variant.rotates else (None, None)
        query = layer.store(*heads, *angles, **norms).transpose(1, 2)
        output, _ = attention.attend(
            *(module, query, layer.keys, layer.values, arguments["attention_mask"]),
            scaling=variant.scale,
            softcap=variant.softcap,
        )
        return project_and_add(output.flatten(2), module.o_proj, residual), None

    def _cache_layer(self, arguments: Arguments) -> Any:
        name, index = _cache_name(arguments), self.module.layer_idx
        cached = () if name is None else arguments[name].layers
        return cached[index] if index < len(cached) else None

    def _head_norms(self) -> dict[str, Any]:
        children = {name: self.module._modules.get(name) for name in _HEAD_NORMS}
        return {k: v for k, v in children.items() if getattr(v, "weight", None) is not None}

    def _is_per_head(self, name: str, keys: Any) -> bool:
        """Qwen3 normalises each head, and OLMo 2 all heads together."""
        norm = self._head_norms().get(name)
        return norm is not None and norm.weight.shape == keys.shape[3:]

    def _split_heads(self, module: Any, x: Any, norm: Any, keys: Any) -> list[Any]:
        """Returns the queries, keys and values of `module`, which may be a probe's copy."""
        _, key_heads, _, features = keys.shape
        parts = list(project(x, [getattr(module, each) for each in _first_names(module)], norm))
        if len(parts) == 1:
            width = key_heads * features
            parts = list(parts[0].split([parts[0].shape[-1] - 2 * width, width, width], -1))
        is_new = bool(piece_of(getattr(module, _first_names(module)[0]), Linear))
        for i, name in enumerate(_HEAD_NORMS):
            if name in self._head_norms() and not self._is_per_head(name, keys):
                is_new &= bool(claim_norm(getattr(module, name), parts[i]))
                parts[i] = getattr(module, name)(parts[i])
        if not is_new:  # The queries rotate in place, and a hook may have returned its own tensor.
            parts[0] = parts[0].clone(memory_format=torch.contiguous_format)
        return [each.to(x.dtype).unflatten(2, (-1, features)) for each in parts]

    def _fold_head_norms(self, keys: Any) -> dict[str, Any] | None:
        """Returns the norms of each head as arguments of the kernel, or None if it has no such."""
        norms = {k: v for k, v in self._head_norms().items() if self._is_per_head(k, keys)}
        if not norms:
            return {}
        heads = keys[:, :1, :1].expand(-1, 2, 2, -1)  # Only the shape and dtype of these count.
        variant, *others = {claim_norm(each, heads) for each in norms.values()}
        if others or not variant:
            return None
        weights = {_HEAD_NORMS[name]: norm.weight for name, norm in norms.items()}
        return weights | {"eps": variant.eps, "norm_offset": variant.offset}


def _cache_name(arguments: Arguments) -> Any:
    return next((name for name, each in arguments.items() if type(each) is FixedCache), None)


class _Spy:
    """Stands in for the cache and the attention of a probe's copy, and notes their arguments."""

    def __init__(self, probe: Probe, clone: Any) -> None:
        self._probe, self._layer_idx, self._cached = probe, clone.layer_idx, (Opaque(), Opaque())
        self.cache = SimpleNamespace(update=self._update)
        vars(clone)[attention.REPLACEMENT] = self._attend

    def _update(self, key: Any, value: Any, layer_idx: Any, *_: Any, **__: Any) -> Any:
        if layer_idx is not self._layer_idx or hasattr(self, "stored"):
            raise Unequal("it writes to another part of the cache")
        self.stored = key, value
        return self._cached

    def _attend(self, query: Any, key: Any, value: Any, bias: Any, **options: Any) -> Any:
        if key is not self._cached[0] or value is not self._cached[1] or hasattr(self, "query"):
            raise Unequal("it attends over more than its cache")
        self.query, self.bias, self.options = query, bias, options
        with torch._C.DisableTorchFunction():
            self.output = self._probe.random(*query.transpose(1, 2).shape)
        return self.output

"""A decoder layer, whose norms and residual sums go into the products of its two halves."""

import functools
from collections.abc import Iterable
from typing import Any, NamedTuple

from .... import layers
from .. import kernel_limits
from .attention import SelfAttention
from .feed_forward import GatedMlp
from .piece import VALUES, Arguments, Piece, as_arguments, input_name, piece_of
from .probe import ELEMENTWISE, Probe, Unequal, call
from .products import claim_norm

_MIXERS = "self_attn", "linear_attn"
_INPUT, _POST_ATTENTION = "input_layernorm", "post_attention_layernorm"
_POST_MLP = "post_feedforward_layernorm"
# Each has the norms before and after attention, and then those before and after the MLP.
_NORMS = [
    (_INPUT, _POST_ATTENTION, "pre_feedforward_layernorm", _POST_MLP),  # Gemma 2
    (_INPUT, "post_self_attn_layernorm", _POST_ATTENTION, "post_mlp_layernorm"),  # GLM-4
    ("", _POST_ATTENTION, "", _POST_MLP),  # OLMo 2
    (_INPUT, "", _POST_ATTENTION, ""),  # Llama
]


class Half(NamedTuple):
    """Describes `x + after(child(before(x)))`. A norm that the layer lacks has an empty name."""

    child: str
    before: str
    after: str
    returns_pair: bool
    # For each of the child's arguments, these have its name and the layer's for it, or its value.
    input: int | str = 0
    passed_on: tuple[tuple[int | str, int | str], ...] = ()
    constants: tuple[tuple[int | str, Any], ...] = ()

    @property
    def modules(self) -> tuple[str, str, str]:
        return self.before, self.child, self.after


class DecoderLayer(Piece):
    # With no casts or reshapes, the result is the same whatever the children return.
    operations = ELEMENTWISE

    @staticmethod
    def may_replace(module: Any) -> bool:
        children = module._modules.keys()
        return {"mlp", _POST_ATTENTION} <= children and len(children & _MIXERS) == 1

    def guesses(self) -> Iterable[tuple[Half, Half]]:
        children = self.module._modules.keys()
        (mixer,) = children & _MIXERS
        for norms in _NORMS:
            if {*norms} - {""} <= children:
                yield Half(mixer, *norms[:2], mixer == "self_attn"), Half("mlp", *norms[2:], False)

    def check(self, probe: Probe, arguments: Arguments, guess: tuple[Half, Half]) -> Any:
        name, found = input_name(arguments), dict[str, Half]()
        x = probe.input(*arguments[name].shape)
        names = [each for half in guess for each in half.modules if each]
        maps = {each: probe.stand_in(each, x.shape[-1], x.shape[-1]) for each in names}

        def child(half: Half, *args: Any, **kwargs: Any) -> Any:
            given = as_arguments(args, kwargs)
            if half.child in found:
                raise Unequal(f"it calls {half.child} twice")
            found[half.child] = _with_arguments(half, given, arguments)
            output = maps[half.child](given[input_name(given)])
            return (output, None) if half.returns_pair else output

        children = {half.child: functools.partial(child, half) for half in guess}
        own = probe.run(self.probe_copy(probe, **maps | children), arguments | {name: x})
        for half in guess:
            steps = [maps[each] for each in half.modules if each]
            x = probe.admit(x + functools.reduce(lambda h, step: step(h), steps, x))
        probe.require_equal(x, own)
        return tuple(found[half.child] for half in guess)

    def run(self, variant: tuple[Half, Half], arguments: Arguments) -> Any:
        x = arguments[input_name(arguments)]
        for half in variant:
            x = self._run_half(half, x, arguments)
        return x

    def _run_half(self, half: Half, x: Any, arguments: Arguments) -> Any:
        before, child, after = map(self.module._modules.get, half.modules)
        h = x  # Any other norm may change the dtype, so the child must see its output.
        if before and not claim_norm(before, x):
            h, before = before(x), None
        given = {half.input: h} | {name: arguments[own] for name, own in half.passed_on}
        given |= dict(half.constants)
        piece = piece_of(child, SelfAttention) or piece_of(child, GatedMlp)
        if piece and (variant := piece.variant(given)):
            piece.note_use()
            output = _first(piece.run(variant, given, before, None if after else x))
            if not after:
                return output
        else:
            output = _first(call(child, given | {half.input: before(h) if before else h}))
        is_alike = kernel_limits.are_alike(output, x) and output.shape == x.shape
        if is_alike and (norm := claim_norm(after, output)):
            return layers.rms_norm(output, after.weight, **norm._asdict(), residual=x)
        return x + (after(output) if after else output)


def _with_arguments(half: Half, given: Arguments, own: Arguments) -> Half:
    """Notes where each argument of the child comes from. `own` has those of the layer."""
    others = {name: value for name, value in given.items() if name != input_name(given)}
    if 1 in others:
        raise Unequal("it passes more than the input by position")
    constants = {name: value for name, value in others.items() if isinstance(value, VALUES)}
    sources = {name: [k for k in own if own[k] is others[name]] for name in others}
    passed_on = []
    for name in others.keys() - constants:
        (source,) = [name] if name in sources[name] else sources[name]
        passed_on.append((name, source))
    return half._replace(
        input=input_name(given), passed_on=tuple(passed_on), constants=tuple(constants.items())
    )


def _first(output: Any) -> Any:
    return output[0] if isinstance(output, tuple) else output

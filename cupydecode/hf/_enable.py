"""Give a model a subclass of its own class, whose decoding loops are this library's.

``generate`` looks its loops up on the class. So all that comes before them, in transformers or in
the model's own ``generate``, stays as it is.
"""

from __future__ import annotations

import copy
import dataclasses
import functools
import sys
from typing import Any, TypeVar

import torch
import transformers

from .._params.readers import whole
from ._dispatch import State
from ._replay.pool import Replays
from ._replay.snapshot import STATE
from ._replay.versions import warn_if_untested

M = TypeVar("M")
_LOOPS = ("_sample", "_beam_search", "_assisted_decoding")


def enable(
    model: M, *, graph: bool = True, compile: bool = False, max_memory: int | None = None
) -> M:
    """Make ``model.generate`` run on cupydecode, with no further argument.

    Parameters
    ----------
    model
        A transformers model that can generate, or a module that wraps one, such as a PEFT model.
    graph : bool
        On a GPU, replay the forward pass and the step from a CUDA graph.
    compile : bool
        Also pass the graph's forward pass through ``torch.compile``.
    max_memory : int, optional
        The bytes of GPU memory that caches and graphs may hold between calls. 0 keeps nothing. The
        default is a sixteenth of what is free when a call ends.

    Returns
    -------
    The same model.

    Examples
    --------
    >>> import torch
    >>> from transformers import GPT2Config, GPT2LMHeadModel
    >>> model = GPT2LMHeadModel(GPT2Config(n_layer=1, n_head=1, n_embd=8)).eval()
    >>> prompt = torch.tensor([[1, 2]])
    >>> plain = model.generate(prompt, max_new_tokens=4)
    >>> torch.equal(enable(model).generate(prompt, max_new_tokens=4), plain)
    True
    """
    if compile and not graph:
        raise ValueError("compile=True compiles the graph's forward pass, so it needs graph=True")
    if max_memory is not None:
        max_memory = whole(0, sys.maxsize)(max_memory, "max_memory, in bytes,")
    warn_if_untested()
    for each in _generators(model):
        if not hasattr(each, "_cupydecode_base"):
            each.__class__ = _enabled_class(each.__class__)
        # In the model, so that one which refers to itself is still collected.
        vars(each)[STATE] = State(Replays(graph, compile, max_memory))
    return model


def disable(model: Any) -> None:
    """Undo `enable`, and free the model's graphs and caches. Any other model stays as it is."""
    for each in _generators(model):
        vars(each).pop(STATE, None)
        # A subclass that came later, as FSDP's does, stays. Without a state, its loops are plain.
        if plain := vars(type(each)).get("_cupydecode_base"):
            each.__class__ = plain


@dataclasses.dataclass(frozen=True)
class Info:
    """How a model's last call of ``generate`` ran, and what the model holds.

    Attributes
    ----------
    graph : bool
        Whether the call replayed a CUDA graph.
    reason : str or None
        If it did not: why, and what to do about it.
    fused : tuple of str
        The modules that run on cupydecode's own kernels. This release replaces none.
    captures : int
        The graphs that were captured since `enable`.
    bytes_held : int
        The GPU memory of the caches and graphs that are kept for later calls.
    """

    graph: bool
    reason: str | None
    fused: tuple[str, ...]
    captures: int
    bytes_held: int

    def __str__(self) -> str:
        how = "The last call replayed a CUDA graph."
        if not self.graph:
            how = f"No CUDA graph was replayed, because {self.reason}"
        return f"{how}\nCaptures so far: {self.captures}. Held: {self.bytes_held / 2**20:,.1f} MiB."


def info(model: Any) -> Info:
    """Whether the model's last call replayed a graph, and if not, why.

    Parameters
    ----------
    model
        As in `enable`. If it holds several models that generate, the counts cover them all.

    Examples
    --------
    >>> from transformers import GPT2Config, GPT2LMHeadModel
    >>> print(info(enable(GPT2LMHeadModel(GPT2Config(n_layer=1, n_head=1, n_embd=8)))))
    No CUDA graph was replayed, because generate has not been called yet.
    Captures so far: 0. Held: 0.0 MiB.
    """
    found = [vars(each)[STATE].replays for each in _generators(model) if STATE in vars(each)]
    if not found:
        return Info(False, "the model is not enabled. Pass it to cupydecode.hf.enable.", (), 0, 0)
    reason = max(found, key=lambda each: each.last_call).reason
    captures = sum(each.capture_count for each in found)
    return Info(reason is None, reason, (), captures, sum(each.bytes_held for each in found))


def _generators(model: Any) -> list[Any]:
    modules = model.modules() if isinstance(model, torch.nn.Module) else ()
    if found := [each for each in modules if isinstance(each, transformers.GenerationMixin)]:
        return found
    raise TypeError(
        f"model must be a transformers model that can generate, got {type(model).__name__}; "
        "of a pipeline, pass pipeline.model"
    )


@functools.cache
def _enabled_class(base: Any) -> Any:
    def ours(name: str, run: Any) -> Any:
        @functools.wraps(getattr(base, name))  # generate reads the signature
        def method(model: Any, *args: Any, **kwargs: Any) -> Any:
            if state := vars(model).get(STATE):
                return run(state, model, getattr(base, name), args, kwargs)
            return getattr(base, name)(model, *args, **kwargs)

        return method

    def without_state(model: Any) -> dict[str, Any]:
        """Neither a copy nor a file holds a graph."""
        return {name: value for name, value in base.__getstate__(model).items() if name != STATE}

    def as_plain(model: Any, protocol: int) -> Any:
        return object.__new__, (base,), model.__getstate__()

    def as_enabled(model: Any, memo: dict[int, Any]) -> Any:
        twin = memo[id(model)] = object.__new__(type(model))
        twin.__setstate__(copy.deepcopy(model.__getstate__(), memo))
        if state := vars(model).get(STATE):
            own = state.replays
            vars(twin)[STATE] = State(Replays(own.graph, own.compile, own.max_memory))
        return twin

    # transformers knows a model by these names, and writes them into its files.
    names = {name: getattr(base, name) for name in ("__module__", "__qualname__", "__doc__")}
    methods = {name: ours(name, State.loop) for name in _LOOPS if hasattr(base, name)}
    methods["generate"] = ours("generate", State.generate)
    copying = {"__getstate__": without_state, "__reduce_ex__": as_plain, "__deepcopy__": as_enabled}
    return type(base)(
        base.__name__, (base,), names | methods | copying | {"_cupydecode_base": base}
    )

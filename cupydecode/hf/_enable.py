"""Gives a model a subclass of its own class, whose decoding loops are this library's.

``generate`` looks its loops up on the class. So all that comes before them, in transformers or in
the model's own ``generate``, stays as it is.
"""

import collections
import copy
import dataclasses
import functools
import re
import sys
from collections.abc import Callable
from typing import Any, TypeVar

import torch
import transformers

from .._params.readers import Number
from ._dispatch import Dispatcher
from ._replay.call import warn_if_untested
from ._replay.pool import Settings
from ._replay.snapshot import DISPATCHER

M = TypeVar("M")
_LOOPS = ("_sample", "_beam_search", "_assisted_decoding")


def enable(
    model: M,
    *,
    graph: bool = True,
    compile: bool = False,
    fuse: bool = True,
    trust: bool = False,
    max_memory: int | None = None,
) -> M:
    """Make ``model.generate`` run on cupydecode, with no further argument.

    Parameters
    ----------
    model
        A transformers model that can generate, or a module that wraps one, such as a PEFT model.
    graph : bool
        On a GPU, replay the forward pass and the step from a CUDA graph.
    compile : bool
        Pass the graph's forward pass through ``torch.compile``, which takes the place of `fuse`.
    fuse : bool
        Run the graph's forward pass on `cupydecode.layers`, wherever those are found to compute
        what the model's own modules do.
    trust : bool
        Capture although the model's type, a module's class, a ``forward`` or a hook is unknown. A
        replay repeats the kernels that such code has launched, and runs none of its Python. So you
        vouch that it keeps no state there, such as a counter or a list of activations.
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
    for name, flag in (("fuse", fuse), ("trust", trust)):
        if not isinstance(flag, bool):  # A string such as "no" must not count as true.
            raise TypeError(f"{name} must be True or False, got {flag!r}")
    if max_memory is not None:
        max_memory = Number(int, 0, sys.maxsize)(max_memory, "max_memory, in bytes,")
    warn_if_untested()
    for each in _generators(model):
        dispatcher = Dispatcher(Settings(graph, compile, fuse, trust, max_memory))
        dispatcher.precompile(each)
        if not hasattr(each, "_cupydecode_base"):
            each.__class__ = _enabled_class(each.__class__)
        # It is stored on the model. A global table would keep alive a model that refers to itself.
        vars(each)[DISPATCHER] = dispatcher
    return model


def disable(model: Any) -> None:
    """Undo `enable`, and free the model's graphs and caches. Any other model stays as it is."""
    for each in _generators(model):
        vars(each).pop(DISPATCHER, None)
        # A later subclass, such as FSDP's, stays. Without a dispatcher, its loops are plain.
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
        The modules whose work, or whose attention, runs on cupydecode's kernels in the graph.
    captures : int
        The graphs that were captured since `enable`.
    bytes_held : int
        The GPU memory of the caches and graphs that are kept for later calls.
    """

    __module__ = "cupydecode.hf"

    graph: bool
    reason: str | None
    fused: tuple[str, ...]
    captures: int
    bytes_held: int

    def __str__(self) -> str:
        how = "The last call replayed a CUDA graph."
        if not self.graph:
            how = f"No CUDA graph was replayed, because {self.reason}"
        if self.fused:
            how += f"\nFused: {_summarise(self.fused)}."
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
    found: list[Dispatcher] = [d for m in _generators(model) if (d := vars(m).get(DISPATCHER))]
    if not found:
        return Info(False, "the model is not enabled. Pass it to cupydecode.hf.enable.", (), 0, 0)
    last = max(found, key=lambda each: each.last_call_time)
    fused = last.pool.fusion.names() if last.pool.fusion and not last.reason else ()
    captures = sum(each.pool.capture_count for each in found)
    held = sum(each.pool.bytes_held for each in found)
    return Info(last.reason is None, last.reason, fused, captures, held)


def _summarise(names: tuple[str, ...]) -> str:
    """Leaves out the parts of a module that is listed, and counts names that differ in a number."""
    listed = set(names)
    outermost = [name for name in names if name.rpartition(".")[0] not in listed]
    counts = collections.Counter(re.sub(r"\.\d+\b", ".*", name) for name in outermost)
    return ", ".join(name + f" ({count})" * (count > 1) for name, count in counts.items())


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
    def override(name: str, dispatch: Callable[..., Any]) -> Any:
        @functools.wraps(getattr(base, name))  # generate reads the method's signature.
        def method(model: Any, *args: Any, **kwargs: Any) -> Any:
            if dispatcher := vars(model).get(DISPATCHER):
                return dispatch(dispatcher, getattr(base, name), model, args, kwargs)
            return getattr(base, name)(model, *args, **kwargs)

        return method

    def getstate(model: Any) -> dict[str, Any]:
        """Leaves out the dispatcher, so that neither a copy nor a file holds a graph."""
        return {k: v for k, v in base.__getstate__(model).items() if k != DISPATCHER}

    def as_plain(model: Any, protocol: int) -> Any:
        return object.__new__, (base,), model.__getstate__()

    def deepcopy(model: Any, memo: dict[int, Any]) -> Any:
        clone = memo[id(model)] = object.__new__(type(model))
        clone.__setstate__(copy.deepcopy(model.__getstate__(), memo))
        if dispatcher := vars(model).get(DISPATCHER):
            vars(clone)[DISPATCHER] = Dispatcher(dispatcher.pool.settings)
        return clone

    # transformers knows a model by these names, and writes them into its files.
    members = {name: getattr(base, name) for name in ("__module__", "__qualname__", "__doc__")}
    members |= {name: override(name, Dispatcher.loop) for name in _LOOPS if hasattr(base, name)}
    members |= {"generate": override("generate", Dispatcher.generate), "_cupydecode_base": base}
    members |= {"__getstate__": getstate, "__reduce_ex__": as_plain, "__deepcopy__": deepcopy}
    return type(base)(base.__name__, (base,), members)

"""Give a model a subclass of its own class, whose decoding loops are this library's.

``generate`` looks its loops up on the class. So all that comes before them, in transformers or in
the model's own ``generate``, stays as it is.
"""

from __future__ import annotations

import copy
import dataclasses
import functools
import warnings
import weakref
from typing import Any, TypeVar

import torch
import transformers

from ._call import Call
from ._loop import generate
from ._runner import Runner
from ._static import Replays
from ._trust import Untrusted, check
from ._versions import warn_if_untested

M = TypeVar("M")
_LOOPS = ("_sample", "_beam_search", "_assisted_decoding")


def enable(model: M, *, graph: bool = True, compile: bool = False) -> M:
    """Make ``model.generate`` run on cupydecode, with no further argument.

    Parameters
    ----------
    model
        A transformers model that can generate, or a module that wraps one, such as a PEFT model.
    graph : bool
        On a GPU, replay the forward pass and the step from a CUDA graph.
    compile : bool
        Also pass the graph's forward pass through ``torch.compile``.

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
    warn_if_untested()
    for each in _generators(model):
        if not hasattr(each, "_cupydecode_base"):
            each.__class__ = _enabled_class(each.__class__)
        _STATES[each] = _State(Replays(graph, compile))
    return model


def disable(model: Any) -> None:
    """Undo `enable`, and free the model's graphs and caches. Any other model stays as it is."""
    for each in _generators(model):
        _STATES.pop(each, None)
        # A subclass that came later, as FSDP's does, stays. Without a state, its loops are plain.
        if plain := vars(type(each)).get("_cupydecode_base"):
            each.__class__ = plain


def _generators(model: Any) -> list[Any]:
    modules = model.modules() if isinstance(model, torch.nn.Module) else ()
    if found := [each for each in modules if isinstance(each, transformers.GenerationMixin)]:
        return found
    raise TypeError(
        f"model must be a transformers model that can generate, got {type(model).__name__}; "
        "of a pipeline, pass pipeline.model"
    )


@dataclasses.dataclass
class _State:
    """What an enabled model keeps between calls."""

    replays: Replays
    warned: set[str] = dataclasses.field(default_factory=set)

    def warn(self, message: str) -> None:
        if message not in self.warned:
            self.warned.add(message)
            warnings.warn(f"cupydecode.hf {message}", stacklevel=2)


# Outside the models, so that neither a copy nor a file holds a graph.
_STATES: weakref.WeakKeyDictionary[Any, _State] = weakref.WeakKeyDictionary()


@functools.cache
def _enabled_class(base: Any) -> Any:
    def ours(name: str) -> Any:
        theirs = getattr(base, name)

        @functools.wraps(theirs)  # generate reads the signature
        def loop(model: Any, *args: Any, **kwargs: Any) -> Any:
            state = _STATES.get(model)
            if state is not None and (call := _accept(model, state, theirs, args, kwargs)):
                return generate(call, functools.partial(_faster, call, state))
            return theirs(model, *args, **kwargs)

        return loop

    def as_plain(model: Any, protocol: int) -> Any:
        return object.__new__, (base,), model.__getstate__()

    def as_enabled(model: Any, memo: dict[int, Any]) -> Any:
        twin = memo[id(model)] = object.__new__(type(model))
        twin.__setstate__(copy.deepcopy(model.__getstate__(), memo))
        if state := _STATES.get(model):
            _STATES[twin] = _State(Replays(state.replays.graph, state.replays.compile))
        return twin

    # transformers knows a model by these names, and writes them into its files.
    names = {name: getattr(base, name) for name in ("__module__", "__qualname__", "__doc__")}
    loops = {name: ours(name) for name in _LOOPS if hasattr(base, name)}
    copying = {"__reduce_ex__": as_plain, "__deepcopy__": as_enabled}
    return type(base)(base.__name__, (base,), names | loops | copying | {"_cupydecode_base": base})


def _accept(model: Any, state: _State, theirs: Any, args: Any, kwargs: Any) -> Call | None:
    """The call, unless it must go to transformers' loop."""
    if theirs is not getattr(transformers.GenerationMixin, theirs.__name__, None):
        cause = f"{type(model).__name__}, which has a loop of its own"
    else:
        call = Call.of(model, *args, **kwargs)
        if not (cause := call.foreign_mode() or _lookup_obstacle(call)):
            return call
        if call.config.is_assistant:  # the model that it assists has the say
            return None
    state.warn(f"runs transformers' own loop for {cause}")
    return None


def _lookup_obstacle(call: Call) -> str:
    """The eager runner takes no drafts, so transformers' loop is the faster where it can run."""
    if call.config.prompt_lookup_num_tokens and len(call.ids) == 1:
        try:
            check(call.model, call.model.device)
        except Untrusted as cause:
            return f"prompt_lookup_num_tokens, because {cause}"
    return ""


def _faster(call: Call, state: _State, runner: Runner, rules: Any) -> Any:
    """A runner that takes over from the eager one after the prompt, or that one."""
    try:
        return state.replays.runner(call, runner, rules, state.warn)
    except Untrusted as cause:
        if state.replays.captures(runner.logits.device):
            state.warn(f"runs the model without a CUDA graph, because {cause}")
        return runner

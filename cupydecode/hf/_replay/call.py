"""The arguments that ``generate`` passes to a decoding loop, in each supported release."""

from __future__ import annotations

import functools
import inspect
import math
import traceback
import warnings
from typing import Any

import torch
import transformers
from transformers.generation.utils import ALL_CACHE_NAMES

from ..._constants import MAX_BEAM_WIDTH, MAX_END_IDS, MAX_LENGTH
from .reachable_code import is_from_generation_mixin, origin

RELEASE = tuple(map(int, transformers.__version__.split(".")[:2]))
NEWEST_TESTED = (5, 27)
CACHE: str = ALL_CACHE_NAMES[0]  # This is "past_key_values", or in newer releases "cache".

_GENERATE = inspect.unwrap(transformers.GenerationMixin.generate).__code__

# These options ask for another loop, unless they are None or have the value that is given here.
_MODES: dict[str, Any] = {
    "assistant_early_exit": None,
    "constraints": None,
    "dola_layers": None,
    "force_words_ids": None,
    "is_assistant": False,
    "use_mtp": False,
}
_BEAM_MODES: dict[str, Any] = {"do_sample": False, "low_memory": False, "num_beam_groups": 1}
# Our loop calls these methods just as transformers' loop does, so a model may override them.
_OVERRIDABLE = {
    *("_prefill", "prepare_inputs_for_generation", "_update_model_kwargs_for_generation"),
    *("_valid_auto_compile_criteria", "_optimize_model_for_decode"),
}


class GenerateCall:
    """Holds a decoding loop's arguments. `ids` has each prompt once for each beam or sample."""

    def __init__(
        self,
        model: Any,
        input_ids: Any,
        logits_processor: Any,
        stopping_criteria: Any,
        generation_config: Any,
        synced_gpus: bool = False,
        streamer: Any = None,
        assistant_model: Any = None,
        **model_kwargs: Any,
    ) -> None:
        for name in ("tokenizer", "assistant_tokenizer", "inputs_tensor"):
            model_kwargs.pop(name, None)  # The model does not take these.
        self.model, self.config, self.model_kwargs = model, generation_config, model_kwargs
        self.ids, self.processors, self._criteria = input_ids, logits_processor, stopping_criteria
        self.synced_gpus, self.streamer, self._assistant = synced_gpus, streamer, assistant_model
        self.num_beams = int(generation_config.num_beams or 1)

    def wants(self, output: str) -> bool:
        """Says whether the result has a field such as "scores" or "attentions"."""
        config = self.config
        return bool(config.return_dict_in_generate and getattr(config, f"output_{output}"))

    @functools.cached_property
    def criteria(self) -> StopCriteria:
        return StopCriteria(self._criteria, self.ids.shape[1])

    @functools.cached_property
    def pad_id(self) -> int:
        return (id_list(self.config._pad_token_tensor) or [0])[0]

    def draw_seeds(self) -> list[int]:
        """Draws a seed for each row that samples, from the generator of the model's device."""
        if not self.config.do_sample:
            return []
        device = self.model.device
        device = self.ids.device if device.type == "meta" else device
        return list(torch.randint(2**63 - 1, (len(self.ids),), device=device).tolist())

    def user_code(self, processors: Any) -> list[Any]:
        """Returns those of `processors` and of the stopping criteria that run the user's code."""
        wrappers = list, transformers.PrefixConstrainedLogitsProcessor
        return [
            each
            for each in (*processors, *self.criteria.in_torch)
            if isinstance(each, wrappers) or not origin(each).startswith("transformers.")
        ]

    def given_processors(self) -> list[Any]:
        """Returns the processors that the caller has passed, and so may still hold."""
        arguments: Any = next(iter(running_calls()), {})  # If unknown, any may be the caller's.
        return list(arguments.get("logits_processor", self.processors) or ())

    def unsupported_options(self) -> str:
        """Lists what our loop cannot do of this call. The text is empty if it can do all."""
        config, has_beams = self.config, self.num_beams > 1
        found = ["assistant_model"] * (self._assistant is not None) + self._turned_on(_MODES)
        if has_beams:
            # transformers shows a criterion every candidate, and ours never leave the kernel.
            names = [type(each).__name__ for each in self.criteria.in_torch]
            found += [f"{name} with num_beams > 1" for name in self._turned_on(_BEAM_MODES) + names]
            found += [f"num_beams > {MAX_BEAM_WIDTH}"] * (self.num_beams > MAX_BEAM_WIDTH)
        elif config.penalty_alpha and not config.do_sample:
            found += ["penalty_alpha"] * ((config.top_k or 0) > 1)
        if self.model.device.type not in ("cpu", "cuda", "meta"):  # Offloaded weights are on meta.
            found.append(f"a model on {self.model.device.type}")
        for name in _skipped_methods(has_beams):
            if not is_from_generation_mixin(getattr(self.model, name)):
                found.append(f"a model that has its own {name}")
        if self.ids.dim() != 2:
            found.append(f"input_ids of shape {list(self.ids.shape)}")
        return ", ".join(found)

    def _turned_on(self, options: dict[str, Any]) -> list[str]:
        return [k for k, off in options.items() if getattr(self.config, k, None) not in (None, off)]


@functools.cache
def _skipped_methods(has_beams: bool) -> list[str]:
    """Names the model's methods that transformers' loop calls and ours does not."""
    methods = vars(transformers.GenerationMixin)
    loop = inspect.unwrap(methods["_beam_search" if has_beams else "_sample"])
    return sorted({*loop.__code__.co_names} & methods.keys() - _OVERRIDABLE)


class StopCriteria:
    """Splits stopping criteria into a length and end ids for the kernels, and those `in_torch`."""

    def __init__(self, criteria: Any, prompt_length: int) -> None:
        self.end_ids: list[int] = []
        self.in_torch = transformers.StoppingCriteriaList()
        # transformers pads a row after its end only if some criterion has end ids.
        self.pads_ended_rows = any(hasattr(each, "eos_token_id") for each in criteria)
        length = MAX_LENGTH
        for each in criteria:
            if is_stock(each, transformers.MaxLengthCriteria, "max_length max_position_embeddings"):
                length = math.ceil(min(length, each.max_length))
            elif is_stock(each, transformers.EosTokenCriteria, "eos_token_id") and (
                len(ids := self.end_ids + id_list(each.eos_token_id)) <= MAX_END_IDS
            ):
                self.end_ids = ids
            else:
                self.in_torch.append(each)
        self.max_new_tokens = max(length - prompt_length, 1)


def is_stock(thing: Any, kind: type, attributes: str) -> bool:
    """Says whether `thing` has exactly this type, unpatched, and only the listed attributes."""
    if type(thing) is not kind or not vars(thing).keys() <= {*attributes.split()}:
        return False
    return origin(kind.__call__) == kind.__module__


def running_calls() -> list[Any]:
    """Returns the variables of each running ``generate``, the innermost first."""
    stack = traceback.walk_stack(inspect.currentframe())
    return [frame.f_locals for frame, _ in stack if frame.f_code is _GENERATE]


def id_list(value: Any) -> list[int]:
    return [] if value is None else list(torch.as_tensor(value).reshape(-1).tolist())


@functools.cache
def warn_if_untested() -> None:
    if RELEASE > NEWEST_TESTED:
        warnings.warn(
            f"cupydecode.hf is tested up to transformers {NEWEST_TESTED[0]}.{NEWEST_TESTED[1]}, "
            f"and this is {transformers.__version__}. Compare its output with plain generate's.",
            stacklevel=3,
        )

"""What ``generate`` hands to a decoding loop."""

from __future__ import annotations

import dataclasses
import functools
import inspect
import math
from typing import Any

import torch
import transformers

from ..._constants import MAX_BEAM_WIDTH, MAX_END_IDS, MAX_LENGTH
from .reachable_code import inner_origin, origin

# Options that ask for another loop, and the value besides None that turns each off.
_MODES: dict[str, Any] = {
    "assistant_early_exit": None,
    "constraints": None,
    "dola_layers": None,
    "force_words_ids": None,
    "is_assistant": False,
    "use_mtp": False,
}
_BEAM_MODES: dict[str, Any] = {"do_sample": False, "low_memory": False, "num_beam_groups": 1}
# The methods that our loop calls just as transformers' does, so that a model may override them.
_CALLED = {
    *("_prefill", "prepare_inputs_for_generation", "_update_model_kwargs_for_generation"),
    *("_valid_auto_compile_criteria", "_optimize_model_for_decode"),
}


@dataclasses.dataclass
class Call:
    model: Any
    ids: Any  # the prompts, repeated for their beams or samples
    processors: Any
    criteria: Any
    config: Any
    model_kwargs: dict[str, Any]
    streamer: Any = None
    synced_gpus: bool = False
    assistant: Any = None

    @classmethod
    def of(
        cls,
        model: Any,
        input_ids: Any,
        logits_processor: Any,
        stopping_criteria: Any,
        generation_config: Any,
        synced_gpus: bool = False,
        streamer: Any = None,
        assistant_model: Any = None,
        **kwargs: Any,
    ) -> Call:
        """From the arguments of one of transformers' own loops."""
        for name in ("tokenizer", "assistant_tokenizer", "inputs_tensor"):  # not for the model
            kwargs.pop(name, None)
        given = model, input_ids, logits_processor, stopping_criteria, generation_config
        return cls(*given, kwargs, streamer, synced_gpus, assistant_model)

    @property
    def width(self) -> int:
        return int(self.config.num_beams or 1)

    def wants(self, output: str) -> bool:
        """Whether the result has a field such as "scores" or "attentions"."""
        config = self.config
        return bool(config.return_dict_in_generate and getattr(config, f"output_{output}"))

    @functools.cached_property
    def stops(self) -> Stops:
        return Stops(self.criteria, self.ids.shape[1])

    @functools.cached_property
    def pad_id(self) -> int:
        return (id_list(self.config._pad_token_tensor) or [0])[0]

    def draw_seeds(self) -> list[int]:
        """One for each row that samples, from the generator of the model's device."""
        if not self.config.do_sample:
            return []
        device = self.model.device
        device = self.ids.device if device.type == "meta" else device
        return list(torch.randint(2**63 - 1, (len(self.ids),), device=device).tolist())

    def user_code(self, processors: Any) -> list[Any]:
        """Those of the processors, and the stopping criteria, that run the user's code."""
        carriers = list, transformers.PrefixConstrainedLogitsProcessor
        return [
            each
            for each in (*processors, *self.stops.others)
            if isinstance(each, carriers) or not origin(each).startswith("transformers.")
        ]

    def foreign_mode(self) -> str:
        """What makes this a call for another loop, if anything does."""
        config, beams = self.config, self.width > 1
        found = ["assistant_model"] * (self.assistant is not None) + self._turned_on(_MODES)
        if beams:
            found += [f"{name} with num_beams > 1" for name in self._turned_on(_BEAM_MODES)]
            # transformers shows a criterion every candidate, and those never leave the kernel.
            found += [f"{type(each).__name__} with num_beams > 1" for each in self.stops.others]
            found += [f"num_beams > {MAX_BEAM_WIDTH}"] * (self.width > MAX_BEAM_WIDTH)
        elif config.penalty_alpha and not config.do_sample:
            found += ["penalty_alpha"] * ((config.top_k or 0) > 1)
        if self.model.device.type not in ("cpu", "cuda", "meta"):  # meta: offloaded weights
            found.append(f"a model on {self.model.device.type}")
        for name in _loop_methods(beams):
            if inner_origin(getattr(self.model, name)) != "transformers.generation.utils":
                found.append(f"a model that has its own {name}")
        if self.ids.dim() != 2:
            found.append(f"input_ids of shape {list(self.ids.shape)}")
        return ", ".join(found)

    def _turned_on(self, options: dict[str, Any]) -> list[str]:
        return [k for k, off in options.items() if getattr(self.config, k, None) not in (None, off)]


@functools.cache
def _loop_methods(beams: bool) -> list[str]:
    """The other methods that transformers' loop calls."""
    methods = vars(transformers.GenerationMixin)
    loop = inspect.unwrap(methods["_beam_search" if beams else "_sample"])
    return sorted({*loop.__code__.co_names} & methods.keys() - _CALLED)


class Stops:
    """Stopping criteria as a length and end ids, and the `others`, which run in torch."""

    def __init__(self, criteria: Any, prompt_length: int) -> None:
        self.end_ids: list[int] = []
        self.others = transformers.StoppingCriteriaList()
        self.pads = any(hasattr(each, "eos_token_id") for each in criteria)  # transformers' rule
        length = MAX_LENGTH
        for each in criteria:
            if known(each, transformers.MaxLengthCriteria, "max_length max_position_embeddings"):
                length = math.ceil(min(length, each.max_length))
            elif known(each, transformers.EosTokenCriteria, "eos_token_id") and (
                len(ids := self.end_ids + id_list(each.eos_token_id)) <= MAX_END_IDS
            ):
                self.end_ids = ids
            else:
                self.others.append(each)
        self.max_new_tokens = max(length - prompt_length, 1)


def known(thing: Any, kind: type, settings: str) -> bool:
    """Whether it is of exactly this type, and has no setting that we have not heard of."""
    return type(thing) is kind and vars(thing).keys() <= {*settings.split()}


def id_list(value: Any) -> list[int]:
    return [] if value is None else list(torch.as_tensor(value).reshape(-1).tolist())

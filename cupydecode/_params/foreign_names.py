"""Tell a caller who uses another library's name for a parameter what to use here."""

import functools
from typing import Any, TypeVar

T = TypeVar("T")

# Each piece of advice, and the names that it answers. docs/names.md lists the differences.
_NAMES = {
    "use max_new_tokens": ["max_tokens", "max_completion_tokens", "max_length"],
    "use min_new_tokens": ["min_tokens", "min_length"],
    "use end_ids": ["eos_token_id", "end_id", "stop_token_ids"],
    "leave the model's end id out of end_ids": ["ignore_eos"],
    "use stop_strings for text, or stop_sequences for ids, of SamplingParams": ["stop"],
    "SamplingParams samples by default, and temperature=0 makes it greedy": ["do_sample"],
    "use allowed_ids": ["allowed_token_ids"],
    "use bad_words": ["bad_words_ids", "bad_token_ids", "bad", "suppress_tokens"],
    "use logit_bias": ["sequence_bias", "embedding_bias"],
    "use grammar=Grammar.json(schema) of SamplingParams": [
        *("response_format", "structured_outputs", "guided_decoding", "guided_json", "json_schema")
    ],
    "use penalty_window of SamplingParams": [
        *("repeat_last_n", "penalty_last_n", "repetition_penalty_range", "repetition_context_size")
    ],
    "use dry_breakers of SamplingParams, which takes ids": ["dry_sequence_breakers"],
    "use repetition_penalty": ["repeat_penalty"],
    "write it with Decoder.edit, as the manual's recipes show": [
        *("typical_p", "top_n_sigma", "xtc_probability", "mirostat", "mirostat_tau")
    ],
    "use forced_tokens": ["forced_bos_token_id", "forced_eos_token_id"],
    "use thinking_budget of SamplingParams": ["thinking_token_budget"],
    'use logprobs="raw" or "filtered" of SamplingParams': ["logprobs_mode"],
    "pass top_logprobs to the Decoder, and logprobs=True here": ["top_logprobs"],
    "use cupydecode.score": ["prompt_logprobs", "echo"],
    "pass pad_id to the Decoder or the BeamSearch": ["pad_token_id", "pad_id"],
    "start a request for each sequence, each with its own seed": ["n", "num_return_sequences"],
    "pass beam_width to a BeamSearch": ["num_beams", "beam_width", "use_beam_search", "best_of"],
}
_ADVICE = {name: advice for advice, names in _NAMES.items() for name in names}


def explain_foreign_names(kind: type[T]) -> type[T]:
    """A class decorator, which adds the advice to the constructor's TypeError."""
    construct = kind.__init__

    @functools.wraps(construct)
    def checked(self: T, *args: Any, **fields: Any) -> None:
        if foreign := [f"{name}: {_ADVICE[name]}" for name in fields if name in _ADVICE]:
            raise TypeError(f"{kind.__name__} has no parameter {'; and no '.join(foreign)}")
        construct(self, *args, **fields)

    kind.__init__ = checked  # type: ignore[method-assign, assignment]
    return kind

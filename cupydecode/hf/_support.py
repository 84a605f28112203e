"""Refuse, by name, each option of ``generate`` that `decode` would otherwise ignore."""

from __future__ import annotations

import inspect
from collections.abc import Iterator
from typing import Any

import transformers

# Options without a counterpart, and the value besides None that turns each off.
_ALWAYS: dict[str, Any] = {
    "assistant_early_exit": None,
    "constraints": None,
    "dola_layers": None,
    "encoder_no_repeat_ngram_size": 0,
    "encoder_repetition_penalty": 1,
    "exponential_decay_length_penalty": None,
    "force_words_ids": None,
    "guidance_scale": 1,
    "is_assistant": False,
    "low_memory": False,
    "max_time": None,
    "num_beam_groups": 1,
    "penalty_alpha": 0,
    "prompt_lookup_num_tokens": None,
    "remove_invalid_values": False,
    "use_mtp": False,
    "watermarking_config": None,
}
_WHEN_SAMPLING: dict[str, Any] = {
    "epsilon_cutoff": 0,
    "eta_cutoff": 0,
    "top_h": None,
    "typical_p": 1,
}
_WITH_BEAMS: dict[str, Any] = {"do_sample": False, "renormalize_logits": False}
_OUTPUTS: dict[str, Any] = {
    "output_attentions": False,
    "output_hidden_states": False,
    "output_logits": False,
}

# What the supported options turn into. A model may add processors of its own.
_TRANSLATED = (
    transformers.EosTokenCriteria,
    transformers.ForcedBOSTokenLogitsProcessor,
    transformers.ForcedEOSTokenLogitsProcessor,
    transformers.LogitNormalization,
    transformers.MaxLengthCriteria,
    transformers.MinLengthLogitsProcessor,
    transformers.MinNewTokensLengthLogitsProcessor,
    transformers.MinPLogitsWarper,
    transformers.NoBadWordsLogitsProcessor,
    transformers.NoRepeatNGramLogitsProcessor,
    transformers.RepetitionPenaltyLogitsProcessor,
    transformers.SequenceBiasLogitsProcessor,
    transformers.SuppressTokensAtBeginLogitsProcessor,
    transformers.SuppressTokensLogitsProcessor,
    transformers.TemperatureLogitsWarper,
    transformers.TopKLogitsWarper,
    transformers.TopPLogitsWarper,
)


def unsupported(what: str) -> ValueError:
    return ValueError(
        f"cupydecode.hf.decode does not support {what}; "
        "turn it off, or call generate without custom_generate"
    )


def check_support(model: Any, config: Any, processors: list[Any]) -> None:
    """`processors` are the logits processors and stopping criteria that ``generate`` built."""
    names = [*_arguments(model), *_options(config)]
    names = names or [type(each).__name__ for each in processors if type(each) not in _TRANSLATED]
    if names:
        raise unsupported(", ".join(names))


def _options(config: Any) -> Iterator[str]:
    beams, as_dict = config.num_beams > 1, config.return_dict_in_generate
    for applies, options, context in [
        (True, _ALWAYS, ""),
        (config.do_sample, _WHEN_SAMPLING, ""),
        (beams, _WITH_BEAMS, " with num_beams > 1"),
        (as_dict, _OUTPUTS, ""),
        # With beams, this is how callers ask for sequences_scores.
        (as_dict and not beams, {"output_scores": False}, " with num_beams=1"),
    ]:
        for name, off in options.items():
            if applies and getattr(config, name) not in (None, off):
                yield name + context


def _arguments(model: Any) -> list[str]:
    """``generate`` keeps these from a custom loop, so only its own frame shows that they came."""
    code = inspect.unwrap(transformers.GenerationMixin.generate).__code__
    frame = inspect.currentframe()
    while frame is not None and frame.f_code is not code:
        frame = frame.f_back
    if frame is None:
        raise TypeError("pass decode to a model: model.generate(..., custom_generate=decode)")
    given = frame.f_locals
    # This also settles synced_gpus, which a sharded model turns on by itself.
    withheld = model._extract_generation_mode_kwargs(
        None, {}, given["synced_gpus"], given["assistant_model"], given["streamer"]
    )
    merged = ("logits_processor", "stopping_criteria", "prefix_allowed_tokens_fn")
    return [name for name, value in withheld.items() if value is not False] + [
        name for name in merged if given[name]
    ]

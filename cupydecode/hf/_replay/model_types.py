"""The model types that are known to replay right."""

from typing import Any, NamedTuple

_SLIDING_TYPES = {
    *("mistral", "ministral", "mixtral", "smollm3", "phi3", "gemma2", "gemma3", "gemma3_text"),
    *("qwen2", "qwen2_moe", "qwen3", "qwen3_moe"),
}
MODEL_TYPES = _SLIDING_TYPES | {"t5", "mt5", "bart", "mbart", "marian", "whisper"}
MODEL_TYPES |= {"llama", "olmo2", "granite", "phi", "gemma", "gpt2", "gpt_neox"}


class Support(NamedTuple):
    """Says what else a type that replays is known to get right."""

    windows: bool  # Its mask hides all that a sliding or chunked layer of its cache drops.
    drafts: bool  # It takes several tokens a row, in rows of different lengths.


def support(model: Any) -> Support | None:
    """Returns None unless the model is known to replay right."""
    kind = model.config.model_type
    return Support(kind in _SLIDING_TYPES, True) if kind in MODEL_TYPES else None

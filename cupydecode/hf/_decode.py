"""`decode`, which runs our loop for one call of ``generate``."""

from typing import Any

from ._loop import generate
from ._replay.call import GenerateCall, running_calls, warn_if_untested


def decode(
    model: Any,
    input_ids: Any,
    logits_processor: Any,
    stopping_criteria: Any,
    generation_config: Any,
    **model_kwargs: Any,
) -> Any:
    """Greedy search, sampling or beam search, for ``model.generate(..., custom_generate=decode)``.

    ``generate`` supplies the arguments. Greedy and beam output equals its own, and sampling follows
    ``torch.manual_seed``. Unlike `enable`, it uses no graph and raises for what it cannot do.

    Returns
    -------
    int64 [B * num_return_sequences, length]
        The prompts and what follows them, padded. Under ``return_dict_in_generate``, transformers'
        output class, which for beams always has float32 `sequences_scores`.

    Raises
    ------
    ValueError
        If an option is not supported, or a row's logits hold NaN or leave no token.

    Examples
    --------
    >>> import torch
    >>> from transformers import GPT2Config, GPT2LMHeadModel
    >>> model = GPT2LMHeadModel(GPT2Config(n_layer=1, n_head=1, n_embd=8)).eval()
    >>> prompt, options = torch.tensor([[1, 2]]), {"max_new_tokens": 4, "num_beams": 2}
    >>> ours = model.generate(prompt, custom_generate=decode, **options)
    >>> torch.equal(ours, model.generate(prompt, **options))
    True
    """
    refused = _hidden_arguments(model)
    if generation_config.prompt_lookup_num_tokens:
        refused.append("prompt_lookup_num_tokens")
    warn_if_untested()
    call = GenerateCall(
        model, input_ids, logits_processor, stopping_criteria, generation_config, **model_kwargs
    )
    if cause := ", ".join(refused) or call.unsupported_options():
        raise ValueError(
            f"cupydecode.hf.decode does not support {cause}; "
            "turn it off, or use cupydecode.hf.enable in place of custom_generate"
        )
    return generate(call, always_score_beams=True)


def _hidden_arguments(model: Any) -> list[str]:
    """Names the arguments that ``generate`` hides from a custom loop, found in its stack frame."""
    if not (calls := running_calls()):
        raise TypeError("pass decode to a model: model.generate(..., custom_generate=decode)")
    given = calls[0]
    # This also settles synced_gpus, which a sharded model turns on by itself.
    hidden = model._extract_generation_mode_kwargs(
        None, {}, given["synced_gpus"], given["assistant_model"], given["streamer"]
    )
    return [name for name, value in hidden.items() if value is not False]

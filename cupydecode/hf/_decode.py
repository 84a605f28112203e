"""The generation loop."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from transformers import generation

from .._beam_search import BeamSearch
from .._decoder import Decoder
from ._rules import Rules
from ._runner import Runner
from ._support import check_support

# By whether there are beams, and whether there is an encoder.
_OUTPUTS = {
    (False, False): generation.GenerateDecoderOnlyOutput,
    (False, True): generation.GenerateEncoderDecoderOutput,
    (True, False): generation.GenerateBeamDecoderOnlyOutput,
    (True, True): generation.GenerateBeamEncoderDecoderOutput,
}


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
    ``torch.manual_seed``.

    Returns
    -------
    int64 [B * num_return_sequences, length]
        The prompts and what follows them, padded. Under ``return_dict_in_generate``, transformers'
        output class, with `sequences`, `past_key_values` and, for beams, float32
        `sequences_scores`.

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
    config = generation_config
    check_support(model, config, [*logits_processor, *stopping_criteria])
    runner = Runner(model, input_ids, config, model_kwargs)
    rules = Rules(config, logits_processor, input_ids.shape[1], like=runner.logits)
    beams = config.num_beams > 1
    if beams:
        fields = _search(runner, rules, config.num_beams, config.num_return_sequences)
    else:
        fields = _sample(runner, rules)
    if not config.return_dict_in_generate:
        return fields["sequences"]
    kind = _OUTPUTS[beams, bool(model.config.is_encoder_decoder)]
    return kind(**fields, past_key_values=runner.cache)


def _sample(runner: Runner, rules: Rules) -> dict[str, Any]:
    prompts = runner.ids
    decoder = Decoder(
        len(prompts),
        vocab_size=rules.vocab_size,
        max_length=rules.max_length,
        pad_id=rules.pad_id,
        like=runner.logits,
    )
    requests = zip(prompts.cpu().numpy(), rules.sampling_params(len(prompts)), strict=True)
    for slot, (prompt, params) in enumerate(requests):
        decoder.start(slot, prompt, params)
    state = decoder.state

    def step(logits: Any, bitmask: Any) -> tuple[Any, None]:
        return decoder.step(logits, bitmask=bitmask), None

    _run(runner, rules, step, _Ending(state.running, False))
    endings = zip(state.lengths.tolist(), state.last_tokens.tolist(), strict=True)
    for row, (length, last) in enumerate(endings):
        if length < rules.max_new_tokens and not (length and last in rules.end_ids):
            status = decoder.result(row).status.name
            raise ValueError(f"row {row} gave no token after {length} new ones: {status}")
    return {"sequences": rules.sequences(prompts, state.tokens, state.lengths, rules.pad_id)}


def _search(runner: Runner, rules: Rules, width: int, returned: int) -> dict[str, Any]:
    prompts = runner.ids[::width]  # generate has repeated each one for its beams
    search = BeamSearch(
        len(prompts),
        beam_width=width,
        vocab_size=rules.vocab_size,
        max_length=rules.max_length,
        max_new_tokens=rules.max_new_tokens,
        like=runner.logits,
    )
    params = rules.beam_params()
    for slot, prompt in enumerate(prompts.cpu().numpy()):
        search.start(slot, prompt, params)

    def step(logits: Any, bitmask: Any) -> tuple[Any, Any]:
        return search.step(logits, bitmask=bitmask)

    _run(runner, rules, step, _Ending(search.hypotheses.is_done, True))
    found = search.results()
    if 0 in (counts := found.counts.tolist()):
        row = counts.index(0)
        search.result(row)  # raises if the logits held NaN
        raise ValueError(f"row {row} gave no sequence: the bans left its beams no token")
    tokens, lengths, scores = (
        array[:, :returned].flatten(0, 1) for array in (found.tokens, found.lengths, found.scores)
    )
    prompts = prompts.repeat_interleave(returned, dim=0)
    return {
        "sequences": rules.sequences(prompts, tokens, lengths, rules.beam_pad_id),
        "sequences_scores": scores.to(prompts.device),
    }


def _run(
    runner: Runner, rules: Rules, step: Callable[[Any, Any], tuple[Any, Any]], ending: _Ending
) -> None:
    with runner.decoding():
        for remaining in reversed(range(rules.max_new_tokens)):
            tokens, parents = step(*rules.constrain(runner.logits, runner.ids))
            if not remaining or ending.reached(may_lag=runner.may_overrun()):
                break
            runner.advance(tokens, parents)


class _Ending:
    """Tells when every one of `flags` has become `ended`.

    On a GPU the answer may be that of the step before, so that the host never drains the queue.
    Ended requests ignore the one step that this adds.
    """

    def __init__(self, flags: Any, ended: bool) -> None:
        self._flags, self._ended = flags, ended
        self._copied = None
        if flags.is_cuda:
            self._copy = torch.full(flags.shape, not ended, device="cpu").pin_memory()
            self._copied = torch.cuda.Event()

    def reached(self, may_lag: bool) -> bool:
        if self._copied is None or not may_lag:
            return (not self._ended) not in self._flags.tolist()
        self._copied.synchronize()
        reached = (not self._ended) not in self._copy.tolist()
        self._copy.copy_(self._flags, non_blocking=True)
        self._copied.record(torch.cuda.current_stream(self._flags.device))
        return reached

"""vLLM's verification and n-gram drafter, called as its GPU model runner calls them."""

from __future__ import annotations

from collections.abc import Callable
from types import SimpleNamespace

import torch
from torch import Tensor
from vllm.v1.sample.ops.topk_topp_sampler import apply_top_k_top_p
from vllm.v1.worker.gpu.sample.gumbel import apply_temperature
from vllm.v1.worker.gpu.sample.penalties import apply_penalties
from vllm.v1.worker.gpu.spec_decode.ngram.speculator import NgramGPUSpeculator
from vllm.v1.worker.gpu.spec_decode.rejection_sampler_utils import rejection_sample

from cupydecode import SamplingParams


def verifier(
    params: SamplingParams, prompts: Tensor, drafts: Tensor, vocab: int
) -> Callable[[Tensor], Tensor]:
    """A function from logits `[B, n + 1, V]` to token counts. It keeps no history or stop state."""
    (batch, n), device = drafts.shape, drafts.device
    rows = torch.arange(batch * (n + 1), dtype=torch.int32, device=device)
    owners, offsets, slots = rows // (n + 1), rows % (n + 1), rows[:batch]
    starts = torch.arange(batch + 1, dtype=torch.int32, device=device) * (n + 1)
    fed = torch.cat([prompts[:, -1:], drafts], dim=1).int().flatten()
    positions, seeds = offsets.long() + prompts.shape[1], slots.long()

    def each(value: float) -> Tensor:
        return torch.full((batch,), float(value), device=device)

    temperature, penalised = each(params.temperature), params.repetition_penalty != 1
    penalties = [each(params.repetition_penalty), each(params.frequency_penalty), each(0)]
    counts = torch.zeros(batch, vocab, dtype=torch.int32, device=device)
    seen = counts.scatter(1, prompts, 1).view(batch, -1, 32) << torch.arange(32, device=device)
    seen = seen.sum(dim=2).int()
    top_k, top_p = each(params.top_k).int()[owners], each(params.top_p)[owners]

    def verify(logits: Tensor) -> Tensor:
        logits = logits.flatten(0, 1)
        if params.temperature:
            logits = logits.float()
            if penalised:
                apply_penalties(logits, owners, fed, offsets, *penalties, seen, counts)
            if params.temperature != 1:
                apply_temperature(logits, owners, temperature)
            if params.top_k:
                logits = apply_top_k_top_p(logits, top_k, top_p, has_topp_only_rows=False)
        layout = fed, starts, positions, slots, owners, offsets
        masked = bool(params.top_k)
        return rejection_sample(
            logits, None, *layout, temperature, seeds, n, skip_masked_vocab_blocks=masked
        )[1]

    return verify


def drafter(prompts: Tensor, n: int, min_match: int, max_match: int) -> Callable[[], Tensor]:
    (batch, length), device, fields = prompts.shape, prompts.device, SimpleNamespace
    ones = torch.ones(batch, dtype=torch.int32, device=device)
    config = fields(
        speculative_config=fields(
            prompt_lookup_min=min_match, prompt_lookup_max=max_match, num_speculative_tokens=n
        ),
        scheduler_config=fields(max_num_seqs=batch),
        model_config=fields(max_model_len=length),
    )
    states = fields(all_token_ids=fields(gpu=prompts.int()), total_len=fields(gpu=ones * length))
    speculator = NgramGPUSpeculator(config, device, states)
    rows = fields(num_reqs=batch, idx_mapping=torch.arange(batch, device=device))
    last = prompts[:, -1].contiguous()
    return lambda: speculator.propose(rows, *[None] * 4, ones, None, last, None, None, None)

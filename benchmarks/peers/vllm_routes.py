"""vLLM's Triton kernels, as its sampler calls them for requests that have seeds."""

from __future__ import annotations

import torch
from torch import Tensor
from vllm.v1.sample.ops.topk_topp_triton import apply_top_k_top_p_triton
from vllm.v1.worker.gpu.sample.greedy_argmax import greedy_argmax
from vllm.v1.worker.gpu.sample.gumbel import apply_temperature, gumbel_sample

from ..tasks import Task
from . import Route


def routes(task: Task) -> dict[str, Route]:
    temperature, top_k, top_p, min_p = task.filters
    if task.job.mixed or min_p:
        return {}
    each = task.row_filters
    seeds = torch.arange(task.batch, device=each.top_k.device)
    rows = seeds.int()

    def draw(logits: Tensor, scale: bool) -> Tensor:
        return gumbel_sample(logits, rows, each.temperature, seeds, seeds, scale, False)

    def filtered(logits: Tensor) -> Tensor:
        scores = logits.to(torch.float32, copy=True)
        if temperature != 1:
            apply_temperature(scores, rows, each.temperature)
        k, p = each.top_k if top_k else None, each.top_p if top_p < 1 else None
        return draw(apply_top_k_top_p_triton(scores, k, p, has_topp_only_rows=not top_k), False)

    if temperature and (top_k or top_p < 1):
        return {"apply_top_k_top_p_triton + gumbel_sample": filtered}
    found: dict[str, Route] = {"gumbel_sample": lambda logits: draw(logits, True)}
    return found if temperature else found | {"greedy_argmax": greedy_argmax}

"""Decode with a model whose head is split over the ranks.

Run it with `torchrun --nproc-per-node 2 examples/sharded.py`. Each rank computes its own columns
of the logits, exchanges them with the other ranks for a few whole rows, and decodes those.
"""

import os
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from models import argument_parser, load, positions, positive

import cupydecode as cd

PROMPTS = ["The lighthouse keeper opened the door and", "Water boils when", "In 1905,"]


def split_head(model: Any, rank: int, ranks: int) -> None:
    """Keep this rank's part of the head, padded to the same width on every rank."""
    head = model.get_output_embeddings()
    width = -(-head.out_features // ranks)
    part = torch.nn.Linear(head.in_features, width, head.bias is not None, model.device)
    for name, whole in head.named_parameters():
        own = whole[rank * width : (rank + 1) * width]
        part.get_parameter(name).zero_()[: len(own)] = own
    model.set_output_embeddings(part)


def decode(
    model: Any,
    batch: Any,
    params: list[cd.SamplingParams],
    own_rows: Callable[[torch.Tensor], tuple[torch.Tensor, int]],
    all_reduce: Callable[[torch.Tensor], Any],
) -> torch.Tensor:
    """The new tokens, `[B, max_new_tokens]`, padded with -1."""
    ids, mask, cache = batch["input_ids"], batch["attention_mask"], None
    steps, size = params[0].max_new_tokens, model.config.vocab_size
    output = ids.new_zeros(steps, len(ids))
    for step, tokens in enumerate(output):
        position_ids = positions(mask)[:, -ids.shape[1] :]
        result = model(ids, attention_mask=mask, position_ids=position_ids, past_key_values=cache)
        rows, first = own_rows(result.logits[:, -1])
        own = slice(first, first + len(rows))
        if len(rows):  # With fewer prompts than ranks, some ranks have no rows.
            if step == 0:
                length = ids.shape[1] + steps
                decoder = cd.Decoder(
                    len(rows), vocab_size=size, max_length=length, pad_id=-1, like=ids
                )
                prompts = [row[seen == 1] for row, seen in zip(ids[own], mask[own], strict=True)]
                decoder.start_many(range(len(rows)), prompts, params[own])
            decoder.step(rows, out=tokens[own])
        all_reduce(tokens)  # Each rank has written its own rows, and left 0 in the others.
        ids, cache = tokens.clamp(min=0)[:, None], result.past_key_values
        mask = torch.nn.functional.pad(mask, (0, 1), value=1)
    return output.T


@torch.no_grad()
def main() -> None:
    parser = argument_parser(__doc__, PROMPTS)
    parser.add_argument("--max-new-tokens", type=positive, default=24)
    options = parser.parse_args()
    if "RANK" not in os.environ:
        parser.error("run this with torchrun --nproc-per-node 2")
    gpus = torch.cuda.device_count()
    if gpus:
        torch.cuda.set_device(int(os.environ["LOCAL_RANK"]) % gpus)
    # NCCL needs a GPU for each rank.
    dist.init_process_group("nccl" if gpus >= int(os.environ["LOCAL_WORLD_SIZE"]) else "gloo")
    rank, ranks = dist.get_rank(), dist.get_world_size()

    model, tokenizer = load(options.model)
    batch = tokenizer(options.prompts, padding=True, return_tensors="pt").to(model.device)
    shared = {"temperature": 0.8, "top_p": 0.9, "repetition_penalty": 1.2}
    shared |= {"end_ids": tokenizer.eos_token_id, "max_new_tokens": options.max_new_tokens}
    params = [cd.SamplingParams(**shared, seed=row) for row in range(len(options.prompts))]
    alone = decode(model, batch, params, lambda logits: (logits, 0), lambda tokens: None)
    split_head(model, rank, ranks)
    together = decode(model, batch, params, cd.distributed.own_rows, dist.all_reduce)
    dist.destroy_process_group()

    if rank == 0:
        for prompt, tokens in zip(options.prompts, together, strict=True):
            print(f"[{prompt}]{tokenizer.decode(tokens[tokens >= 0], skip_special_tokens=True)}\n")
        if not torch.equal(together, alone):
            raise SystemExit("The text differs from one process's.")
        print(f"On {ranks} ranks, the text equals one process's.")


if __name__ == "__main__":
    main()

"""Generate text for a batch of prompts, with a loop made of the building blocks."""

import argparse
import sys
from typing import Any

import torch
from models import argument_parser, load, positions, positive
from transformers import GenerationConfig

import cupydecode as cd

PROMPTS = ["The lighthouse keeper opened the door and", "Water boils when", "In 1905,"]
CHECK_EVERY = 8  # Reading the stop flags waits for the GPU, so it is done only every few steps.


@torch.no_grad()
def generate(model: Any, batch: Any, end_id: int, options: argparse.Namespace) -> torch.Tensor:
    """The new tokens, `[B, max_new_tokens]`, padded with `end_id`."""
    ids, mask, cache = batch["input_ids"], batch["attention_mask"], None
    rows = len(ids)
    output = ids.new_full((rows, options.max_new_tokens), end_id)
    output_rows = torch.arange(rows, device=ids.device)[:, None]
    end_ids = ids.new_tensor([end_id])
    counts, next_tokens = ids.new_zeros(rows), ids.new_zeros(rows)
    stopped = ids.new_zeros(rows, dtype=torch.bool)

    for step in range(options.max_new_tokens):
        position_ids = positions(mask)[:, -ids.shape[1] :]
        result = model(ids, attention_mask=mask, position_ids=position_ids, past_key_values=cache)

        drawn = cd.sample(
            result.logits[:, -1],
            temperature=options.temperature,
            top_p=options.top_p,
            seed=options.seed,
            step=step,
            invalid_token=end_id,  # This stops a row whose logits are bad.
        )
        counts += 1
        cd.set_stop_value_multi_ends(drawn.tokens, stopped, counts, end_ids, next_tokens)
        cd.save_output_dygraph(output, drawn.tokens, output_rows, counts, check=False)

        if (step + 1) % CHECK_EVERY == 0 and stopped.all():
            break
        ids, cache = next_tokens[:, None], result.past_key_values
        mask = torch.nn.functional.pad(mask, (0, 1), value=1)
    return output


def main() -> None:
    parser = argument_parser(__doc__, PROMPTS)
    parser.add_argument("--max-new-tokens", type=positive, default=32)
    parser.add_argument("--temperature", type=float, default=0.8)
    parser.add_argument("--top-p", type=float, default=0.9)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument(
        "--compare", action="store_true", help="decode greedily, and check against transformers"
    )
    options = parser.parse_args()
    if options.compare:
        options.temperature = 0.0

    model, tokenizer = load(options.model)
    end_id = tokenizer.eos_token_id
    batch = tokenizer(options.prompts, padding=True, return_tensors="pt").to(model.device)
    output = generate(model, batch, end_id, options)
    for prompt, tokens in zip(options.prompts, output.tolist(), strict=True):
        print(f"[{prompt}]{tokenizer.decode(tokens, skip_special_tokens=True)}\n")

    if options.compare:
        # Replace the checkpoint's configuration, which may ask for sampling or penalties.
        model.generation_config = GenerationConfig(eos_token_id=end_id, pad_token_id=end_id)
        expected = model.generate(**batch, max_new_tokens=options.max_new_tokens)
        expected = expected[:, batch["input_ids"].shape[1] :]
        if not torch.equal(output[:, : expected.shape[1]], expected):
            sys.exit("The greedy output differs from transformers'.")
        print("The greedy output equals transformers'.")


if __name__ == "__main__":
    main()

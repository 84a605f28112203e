"""Rank the entries of a catalogue by a beam search that can produce nothing else."""

from typing import Any

import torch
from models import argument_parser, load, positions, positive

import cupydecode as cd

PROMPTS = [
    "The largest city in the United States is",
    "He flew to England and spent a week in",
    "The company, from Silicon Valley, California, has its offices in",
]
CATALOGUE = [
    *["Berlin", "Buenos Aires", "Cape Town", "Hong Kong", "London", "Los Angeles", "Mexico City"],
    *["New Delhi", "New Orleans", "New York", "Paris", "Rio de Janeiro", "Rome", "San Diego"],
    *["San Francisco", "San Jose", "Tokyo", "York"],
]


@torch.no_grad()
def rank(model: Any, batch: Any, entries: list[list[int]], width: int) -> list[list[cd.Hypothesis]]:
    """For each prompt, up to `width` of the `entries`, best first."""
    ids, mask = batch["input_ids"], batch["attention_mask"]
    result = model(ids, attention_mask=mask, position_ids=positions(mask))
    search = cd.BeamSearch(
        len(ids),
        beam_width=width,
        vocab_size=result.logits.shape[-1],
        max_length=ids.shape[1] + max(map(len, entries)),
        trie=cd.TokenTrie(entries),
        like=ids,
    )
    for slot, prompt in enumerate(ids.tolist()):
        search.start(slot, prompt, cd.BeamParams(length_penalty=0))  # Rank by probability.

    # The model has run each prompt once. From here on, the model needs a row for every beam.
    cache, mask = result.past_key_values, mask.repeat_interleave(width, dim=0)
    cache.batch_repeat_interleave(width)
    while True:
        tokens, parents = search.step(result.logits[:, -1])
        if search.done():
            return [search.result(slot) for slot in range(len(ids))]
        for layer in cache.layers:
            cd.reorder_beams(layer.keys, parents, width)
            cd.reorder_beams(layer.values, parents, width)
        mask = torch.nn.functional.pad(mask, (0, 1), value=1)
        result = model(
            tokens[:, None],
            attention_mask=mask,
            position_ids=positions(mask)[:, -1:],
            past_key_values=cache,
        )


def main() -> None:
    parser = argument_parser(__doc__, PROMPTS)
    parser.add_argument("--beams", type=positive, default=4)
    options = parser.parse_args()

    model, tokenizer = load(options.model)
    # The full stop keeps any entry from being a prefix of another.
    entries = [tokenizer.encode(f" {name}.", add_special_tokens=False) for name in CATALOGUE]
    batch = tokenizer(options.prompts, padding=True, return_tensors="pt").to(model.device)
    rankings = rank(model, batch, entries, options.beams)
    for prompt, ranking in zip(options.prompts, rankings, strict=True):
        print(prompt)
        for found in ranking:
            print(f"  {found.cum_logprob:7.2f}  {CATALOGUE[entries.index(found.tokens)]}")


if __name__ == "__main__":
    main()

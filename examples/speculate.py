"""Speculative decoding, with a draft model and with `lookup`. Neither changes the text."""

from typing import Any

import torch
from models import argument_parser, load, positions, positive
from transformers import DynamicCache

import cupydecode as cd

PROMPTS = [
    "The lighthouse keeper opened the door and",
    "Monday: rain. Tuesday: rain. Wednesday: sun. Thursday: rain. Friday:",
    "def area(width, height):\n    return width * height\n\ndef volume(width, height, depth):\n",
    "The best way to learn a language is",
]


class CachedModel:
    """A model whose cache holds each row except its last token. A mask hides rejected drafts."""

    def __init__(self, model: Any, prompts: Any) -> None:
        self.model, self.cache = model, DynamicCache()
        self.mask = prompts.attention_mask[:, :0]
        self.feed(prompts.input_ids, prompts.attention_mask)
        self.mask[:, -1] = 0

    def feed(self, tokens: torch.Tensor, mask: torch.Tensor | None = None) -> torch.Tensor:
        """The logits after each of `tokens`, `[B, n]`, in which -1 stands for no draft."""
        self.mask = torch.cat([self.mask, torch.ones_like(tokens) if mask is None else mask], dim=1)
        return self.model(
            tokens.clamp(min=0),
            attention_mask=self.mask,
            position_ids=positions(self.mask)[:, -tokens.shape[1] :],
            past_key_values=self.cache,
        ).logits

    def keep(self, counts: torch.Tensor, fed: int) -> None:
        """Of the `fed` newest positions, keep the first `counts` in each row and mask the rest."""
        self.mask[:, -fed:] = torch.arange(fed, device=counts.device) < counts[:, None]


def draft_with(drafter: CachedModel, decoder: cd.Decoder, n: int) -> torch.Tensor:
    fed = decoder.state.last_tokens[:, None]
    for _ in range(n):
        token = decoder.draft(drafter.feed(fed[:, -1:]), fed[:, 1:])
        fed = torch.cat([fed, token[:, None]], dim=1)
    drafter.feed(fed[:, -1:])  # Cache the last draft too, in case all are accepted.
    return fed[:, 1:]


def generate(
    decoder: cd.Decoder, target: CachedModel, n: int, drafter: CachedModel | None = None
) -> tuple[list[list[int]], float]:
    """Each row's tokens, and the mean number of tokens per forward pass of the target model."""
    passes = torch.zeros_like(decoder.state.lengths)
    while not decoder.done():
        passes += decoder.state.running
        last = decoder.state.last_tokens[:, None]
        if not n:
            decoder.step(target.feed(last))
            continue
        drafts = draft_with(drafter, decoder, n) if drafter else decoder.lookup(n)
        _, counts = decoder.verify(target.feed(torch.cat([last, drafts], dim=1)), drafts)
        for model in filter(None, [target, drafter]):
            model.keep(counts, n + 1)
    outputs = [decoder.result(slot).tokens for slot in range(len(passes))]
    return outputs, sum(map(len, outputs)) / passes.sum().item()


@torch.no_grad()
def main() -> None:
    parser = argument_parser(__doc__, PROMPTS)
    parser.set_defaults(model="openai-community/gpt2")
    parser.add_argument(
        "--drafter", default="distilbert/distilgpt2", help="a model with the same tokenizer"
    )
    parser.add_argument("--drafts", type=positive, default=4)
    parser.add_argument("--max-new-tokens", type=positive, default=40)
    options = parser.parse_args()

    (model, tokenizer), (small, _) = load(options.model), load(options.drafter)
    batch = tokenizer(options.prompts, padding=True, return_tensors="pt").to(model.device)
    prompts, n = [tokenizer.encode(text) for text in options.prompts], options.drafts
    settings = {"temperature": 0.7, "top_k": 50, "top_p": 0.9, "end_ids": tokenizer.eos_token_id}
    params = [
        cd.SamplingParams(seed=seed, max_new_tokens=options.max_new_tokens, **settings)
        for seed in range(len(prompts))
    ]
    decoder = cd.Decoder(
        len(prompts),
        vocab_size=len(tokenizer),
        max_length=batch.input_ids.shape[1] + options.max_new_tokens,
        max_drafts=n,
        like=batch.input_ids,
    )

    def run(n: int, drafter: CachedModel | None = None) -> tuple[list[list[int]], float]:
        decoder.start_many(range(len(prompts)), prompts, params)
        return generate(decoder, CachedModel(model, batch), n, drafter)

    plain, _ = run(0)
    for text, tokens in zip(options.prompts, plain, strict=True):
        print(repr(text + tokenizer.decode(tokens)))
    print()
    for name, drafter in [("draft model", CachedModel(small, batch)), ("lookup", None)]:
        outputs, gain = run(n, drafter)
        verdict = "equals" if outputs == plain else "differs from"
        print(f"{name}: {gain:.2f} tokens per target pass; the text {verdict} plain sampling's")


if __name__ == "__main__":
    main()

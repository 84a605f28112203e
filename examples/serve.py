"""Continuous batching: serve more prompts than there are slots, each with its own parameters."""

from collections import deque
from collections.abc import Iterator
from typing import Any

import torch
from models import argument_parser, load, positive
from transformers import DynamicCache

import cupydecode as cd

PROMPTS = [
    "The lighthouse keeper opened the door and",
    "Water boils when",
    "In 1905,",
    "The best way to learn a language is",
    "Once upon a time",
    "The results of the experiment show that",
    "She had never seen the sea, so",
    "A good loaf of bread needs",
]
POLL = 4  # steps between two looks for finished requests; each look waits for the GPU

Request = tuple[list[int], cd.SamplingParams]


class SlotModel:
    """A model whose cache holds the last `width` positions of each slot, aligned at the right."""

    def __init__(self, model: Any, slots: int, width: int) -> None:
        self.model, self.cache = model, DynamicCache()
        self.mask = torch.zeros((slots, width), dtype=torch.long, device=model.device)
        # One token shows the shapes of the cache and the logits.
        self.vocab_size = model(self.mask[:, :1], past_key_values=self.cache).logits.shape[-1]
        for layer in self.cache.layers:
            layer.keys = layer.keys.repeat(1, 1, width, 1)
            layer.values = layer.values.repeat(1, 1, width, 1)

    def prefill(self, slot: int, prompt: list[int]) -> torch.Tensor:
        """Put a prompt in the slot's row of the cache. Returns its logits, `[1, V]`."""
        alone = DynamicCache()
        logits = self.model(self.mask.new_tensor([prompt]), past_key_values=alone).logits
        for layer, filled in zip(self.cache.layers, alone.layers, strict=True):
            layer.keys[slot, :, -len(prompt) :] = filled.keys[0]
            layer.values[slot, :, -len(prompt) :] = filled.values[0]
        self.mask[slot] = 0
        self.mask[slot, -len(prompt) :] = 1
        return logits[:, -1]

    def step(self, tokens: torch.Tensor) -> torch.Tensor:
        """Add a token to every slot. Returns the logits, `[slots, V]`."""
        mask = torch.nn.functional.pad(self.mask, (0, 1), value=1)
        logits = self.model(
            tokens[:, None],
            attention_mask=mask,
            position_ids=self.mask.sum(dim=1, keepdim=True),
            past_key_values=self.cache,
        ).logits
        self.mask = mask[:, 1:]
        for layer in self.cache.layers:
            layer.keys, layer.values = layer.keys[:, :, 1:], layer.values[:, :, 1:]
        return logits[:, -1]


@torch.no_grad()
def serve(
    model: Any, requests: list[Request], slots: int, max_length: int
) -> Iterator[tuple[int, cd.Completion]]:
    """Yields each request's number and its completion, in the order in which they finish."""
    batched = SlotModel(model, slots, max_length)
    decoder = cd.Decoder(
        slots, vocab_size=batched.vocab_size, max_length=max_length, like=batched.mask
    )
    waiting = deque(enumerate(requests))
    serving: dict[int, int] = {}  # each busy slot's request

    while waiting or serving:
        for slot in range(slots):
            if waiting and slot not in serving:
                serving[slot], (prompt, params) = waiting.popleft()
                decoder.start(slot, prompt, params)
                decoder.step(batched.prefill(slot, prompt), slots=[slot])
        for _ in range(POLL):  # a slot that is idle or has ended ignores its logits
            decoder.step(batched.step(decoder.state.last_tokens))
        for slot in decoder.finished():
            yield serving.pop(slot), decoder.result(slot)
            decoder.cancel(slot)  # takes it off the finished list


def main() -> None:
    parser = argument_parser(__doc__, PROMPTS)
    parser.add_argument("--slots", type=positive, default=3)
    parser.add_argument("--max-new-tokens", type=positive, default=40)
    options = parser.parse_args()

    model, tokenizer = load(options.model)
    full_stop = tokenizer.encode("end.", add_special_tokens=False)[-1:]
    prompts = [tokenizer.encode(text) for text in options.prompts]
    requests = []
    for number, prompt in enumerate(prompts):
        params = cd.SamplingParams(
            temperature=0.8 if number % 2 else 0.0,  # greedy and sampled requests share a step
            top_p=0.9,
            seed=number,
            repetition_penalty=1.2,
            max_new_tokens=options.max_new_tokens,
            end_ids=tokenizer.eos_token_id,
            stop_sequences=[full_stop],
        )
        requests.append((prompt, params))

    max_length = max(map(len, prompts)) + options.max_new_tokens
    for number, completion in serve(model, requests, options.slots, max_length):
        text = options.prompts[number] + tokenizer.decode(completion.tokens)
        print(f"request {number} ({completion.finish_reason}): {text!r}")


if __name__ == "__main__":
    main()

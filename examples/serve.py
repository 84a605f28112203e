"""Stream more requests than there are slots, with preemption and without waiting for the GPU."""

from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

import torch
from models import argument_parser, load, positive
from transformers import DynamicCache

import cupydecode as cd
from cupydecode.hf import token_bytes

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
STEPS_PER_POLL = 4


@dataclass
class Request:
    number: int
    prompt: list[int]
    params: cd.SamplingParams
    output: list[int] = field(default_factory=list)  # the tokens that poll has reported
    text: str = ""
    finish_reason: str | None = None
    turns: int = 0  # how often it was given a slot


class SlotModel:
    """A model whose cache holds the last `width` positions of each slot, aligned at the right."""

    def __init__(self, model: Any, slots: int, width: int) -> None:
        self.model, self.cache = model, DynamicCache()
        self.mask = torch.zeros((slots, width), dtype=torch.bool, device=model.device)
        # Run one token to learn the shapes of the cache and the logits.
        logits = model(self.mask[:, :1].long(), past_key_values=self.cache).logits
        self.vocab_size = logits.shape[-1]
        for layer in self.cache.layers:
            layer.keys = layer.keys.repeat(1, 1, width, 1)
            layer.values = layer.values.repeat(1, 1, width, 1)

    def prefill(self, slot: int, ids: list[int]) -> torch.Tensor:
        """Put ids in the slot's row of the cache. Returns the next token's logits, `[1, V]`."""
        prompt_cache, device = DynamicCache(), self.mask.device
        # A copy from pinned memory does not wait for the GPU.
        given = torch.tensor([ids], pin_memory=device.type == "cuda").to(device, non_blocking=True)
        causal = self.mask.new_ones((1, len(ids), len(ids))).tril()
        logits = self._forward(given, causal, prompt_cache)
        for layer, filled in zip(self.cache.layers, prompt_cache.layers, strict=True):
            layer.keys[slot, :, -len(ids) :] = filled.keys[0]
            layer.values[slot, :, -len(ids) :] = filled.values[0]
        self.mask[slot].zero_()[-len(ids) :].fill_(True)
        return logits

    def step(self, tokens: torch.Tensor) -> torch.Tensor:
        """Add a token to every slot. Returns the logits, `[slots, V]`."""
        mask = torch.nn.functional.pad(self.mask, (0, 1), value=True)
        logits = self._forward(tokens[:, None], mask[:, None], self.cache)
        self.mask = mask[:, 1:]
        for layer in self.cache.layers:
            layer.keys, layer.values = layer.keys[:, :, 1:], layer.values[:, :, 1:]
        return logits

    def _forward(self, ids: torch.Tensor, visible: torch.Tensor, cache: Any) -> torch.Tensor:
        """Run the model with a 4-D mask, since transformers would wait for the GPU on a 2-D one."""
        bias = visible[:, None].to(self.model.dtype).log()
        inputs = {"attention_mask": bias, "position_ids": visible.sum(dim=2) - 1}
        return self.model(ids, past_key_values=cache, **inputs).logits[:, -1]


class Server:
    def __init__(self, model: Any, tokenizer: Any, slots: int, max_length: int) -> None:
        self.model = SlotModel(model, slots, max_length)
        self.decoder = cd.Decoder(
            slots,
            vocab_size=self.model.vocab_size,
            max_length=max_length,
            token_bytes=token_bytes(tokenizer),
            like=self.model.mask,
        )
        self.slots = slots

    def stream(self, requests: list[Request], turn: int | None) -> Iterator[tuple[Request, str]]:
        """Yield new text. If others are waiting, a request is preempted every `turn` tokens."""
        decoder, waiting = self.decoder, deque(requests)
        serving: dict[int, Request] = {}
        while waiting or serving:
            free = [slot for slot in range(self.slots) if slot not in serving]
            serving |= self._admit({slot: waiting.popleft() for slot in free[: len(waiting)]})
            for _ in range(STEPS_PER_POLL):  # A slot that is idle or has ended ignores its logits.
                decoder.step(self.model.step(decoder.state.last_tokens))
            for update in decoder.poll():
                request = serving[update.slot]
                request.output += update.tokens
                request.text += update.text
                request.finish_reason = update.finish_reason
                yield request, update.text
                if update.finish_reason:
                    del serving[update.slot]
                elif turn and waiting and len(request.output) >= request.turns * turn:
                    decoder.cancel(update.slot)  # Its unreported tokens are drawn again later.
                    waiting.append(serving.pop(update.slot))

    def _admit(self, new: dict[int, Request]) -> dict[int, Request]:
        requests = list(new.values())
        self.decoder.start_many(
            list(new),
            [request.prompt for request in requests],
            [request.params for request in requests],
            output_ids=[request.output for request in requests],
        )
        for slot, request in new.items():
            self.decoder.step(
                self.model.prefill(slot, request.prompt + request.output), slots=[slot]
            )
            request.turns += 1
        return new


@torch.no_grad()
def main() -> None:
    parser = argument_parser(__doc__, PROMPTS)
    parser.add_argument("--slots", type=positive, default=3)
    parser.add_argument("--max-new-tokens", type=positive, default=40)
    parser.add_argument("--turn", type=positive, default=8, help="tokens before a preemption")
    parser.add_argument("--stop", nargs="*", default=[".", "\n\n"], help="stop strings")
    options = parser.parse_args()

    model, tokenizer = load(options.model)
    prompts = [tokenizer.encode(text) for text in options.prompts]
    server = Server(
        model, tokenizer, options.slots, max(map(len, prompts)) + options.max_new_tokens
    )

    def request(number: int) -> Request:
        params = cd.SamplingParams(
            temperature=0.8 if number % 2 else 0.0,  # Greedy and sampled requests share a step.
            top_p=0.9,
            seed=number,
            repetition_penalty=1.2,
            max_new_tokens=options.max_new_tokens,
            end_ids=tokenizer.eos_token_id,
            stop_strings=options.stop,
        )
        return Request(number, prompts[number], params)

    requests, unpreempted = ([request(n) for n in range(len(prompts))] for _ in range(2))
    for each, text in server.stream(requests, options.turn):
        print(f"[{each.number}] {text!r}", flush=True)
    deque(server.stream(unpreempted, turn=None), maxlen=0)

    print()
    for each, plain in zip(requests, unpreempted, strict=True):
        same = (
            "the same" if (each.output, each.text) == (plain.output, plain.text) else "not the same"
        )
        whole = options.prompts[each.number] + each.text
        print(f"request {each.number} ({each.finish_reason}): {whole!r}")
        print(f"  preemptions: {each.turns - 1}; {same} as without any")


if __name__ == "__main__":
    main()

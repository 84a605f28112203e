"""One step of reinforcement learning: sample a group of answers, score them, and train on them."""

from typing import Any

import torch
from models import argument_parser, load, positive

import cupydecode as cd

PROMPTS = ["The best way to learn a language is"]
TEMPERATURE, ENTROPY_BONUS = 0.8, 0.01


@torch.no_grad()
def roll_out(model: Any, prompt: list[int], group: int, length: int, end_id: int) -> torch.Tensor:
    """`[group, len(prompt) + length]` labels: the answers, and -100 before and after them."""
    ids, cache = torch.tensor([prompt] * group, device=model.device), None
    total, size = len(prompt) + length, model.config.vocab_size
    decoder = cd.Decoder(group, vocab_size=size, max_length=total, like=ids)
    for slot in range(group):
        decoder.start(
            slot, prompt, cd.SamplingParams(temperature=TEMPERATURE, end_ids=end_id, seed=slot)
        )
    while not decoder.done():
        output = model(ids, past_key_values=cache)
        decoder.step(output.logits[:, -1])
        ids, cache = decoder.state.last_tokens[:, None], output.past_key_values

    labels = torch.full((group, total), -100)
    for slot in range(group):
        tokens = decoder.result(slot).tokens
        labels[slot, len(prompt) : len(prompt) + len(tokens)] = torch.tensor(tokens)
    return labels.to(model.device)


def reward(text: str) -> float:
    """A stand-in for a verifier or a reward model. It counts the different words."""
    return float(len(set(text.split())))


def objective(logprobs: torch.Tensor, entropy: torch.Tensor, advantages: torch.Tensor) -> Any:
    return (advantages[:, None] * logprobs + ENTROPY_BONUS * entropy).mean()


def with_score(logits: torch.Tensor, labels: torch.Tensor, advantages: torch.Tensor) -> Any:
    result = cd.score(logits, labels, temperature=TEMPERATURE, entropy=True)
    return objective(result.logprobs, result.entropy, advantages)


def with_torch(logits: torch.Tensor, labels: torch.Tensor, advantages: torch.Tensor) -> Any:
    logs, counted = (logits.double() / TEMPERATURE).log_softmax(-1), labels >= 0
    logprobs = logs.gather(-1, labels.clamp(min=0)[..., None])[..., 0]
    return objective(logprobs * counted, -(logs.exp() * logs).sum(-1) * counted, advantages)


def train(model: Any, tokenizer: Any, text: str, group: int, length: int) -> None:
    prompt = tokenizer.encode(text)
    labels = roll_out(model, prompt, group, length, tokenizer.eos_token_id)
    answers = [tokenizer.decode(row[row >= 0]) for row in labels]
    rewards = torch.tensor([reward(answer) for answer in answers], device=model.device)
    for answer, value in zip(answers, rewards.tolist(), strict=True):
        print(f"reward {value:2.0f}: [{text}]{answer!r}")
    advantages = (rewards - rewards.mean()) / (rewards.std(correction=0) + 1e-6)

    ids = labels.clamp(min=0)
    ids[:, : len(prompt)] = torch.tensor(prompt)
    inputs, batch = ids[:, :-1], (labels[:, 1:], advantages)  # Each position predicts the next id.
    logits, weights = model(inputs).logits, list(model.parameters())
    expected = torch.autograd.grad(with_torch(logits, *batch), weights, retain_graph=True)

    optimizer = torch.optim.SGD(weights, lr=1e-5, maximize=True)
    optimizer.zero_grad()
    before = with_score(logits, *batch)
    before.backward()
    flat = torch.nn.utils.parameters_to_vector
    error = (flat([each.grad for each in weights]) - flat(expected)).norm() / flat(expected).norm()
    if not error < 1e-3:
        raise SystemExit(f"The gradient differs from torch's by {error:.1e} of its norm.")
    print(f"\nThe gradient equals torch's, to {error:.1e} of its norm.")
    optimizer.step()
    with torch.no_grad():
        after = with_score(model(inputs).logits, *batch)
    print(f"The step moved the objective from {before.item():.4f} to {after.item():.4f}.\n")


def main() -> None:
    parser = argument_parser(__doc__, PROMPTS)
    parser.add_argument("--group", type=positive, default=8, help="answers to each prompt")
    parser.add_argument("--max-new-tokens", type=positive, default=16)
    options = parser.parse_args()
    model, tokenizer = load(options.model)
    for text in options.prompts:
        train(model, tokenizer, text, options.group, options.max_new_tokens)


if __name__ == "__main__":
    main()

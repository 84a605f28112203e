"""Chat with a model in the terminal. Ctrl-C cuts an answer short, and Ctrl-D leaves."""

import argparse
import time
from typing import Any

import torch
from models import load, positive
from transformers import TextStreamer

import cupydecode


def answer(model: Any, tokenizer: Any, messages: list[Any], options: argparse.Namespace) -> str:
    """Prints the answer as it is written, and returns it."""
    prompt = tokenizer.apply_chat_template(
        messages, add_generation_prompt=True, return_dict=True, return_tensors="pt"
    ).to(model.device)
    sampling = {"temperature": options.temperature, "top_p": 0.9} if options.temperature else {}

    start = time.perf_counter()
    sequences = model.generate(
        **prompt,
        **sampling,
        do_sample=bool(sampling),
        max_new_tokens=options.max_new_tokens,
        streamer=TextStreamer(tokenizer, skip_prompt=True, skip_special_tokens=True),
    )
    tokens = sequences[0, prompt["input_ids"].shape[1] :]
    source = ", from a CUDA graph" if cupydecode.hf.info(model).graph else ""
    print(f"({len(tokens) / (time.perf_counter() - start):.0f} tokens a second{source})\n")
    return tokenizer.decode(tokens, skip_special_tokens=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="a name or a folder"
    )
    parser.add_argument("--max-new-tokens", type=positive, default=512)
    parser.add_argument("--temperature", type=float, default=0.6, help="0 is greedy")
    parser.add_argument("--plain", action="store_true", help="leave cupydecode out, to compare")
    options = parser.parse_args()
    if not options.temperature >= 0:
        parser.error(f"--temperature must be at least 0, got {options.temperature}")

    model, tokenizer = load(options.model, "auto" if torch.cuda.is_available() else torch.float32)
    if not tokenizer.chat_template:
        parser.error(f"{options.model} has no chat template")
    if not options.plain:
        cupydecode.hf.enable(model)

    messages: list[dict[str, str]] = []
    while True:
        try:
            text = input("> ")
        except (EOFError, KeyboardInterrupt):
            print()
            return
        if not text.strip():
            continue
        asked = [*messages, {"role": "user", "content": text}]
        try:
            reply = answer(model, tokenizer, asked, options)
        except KeyboardInterrupt:
            print("\n(stopped, and this turn is forgotten)\n")
        else:
            messages = [*asked, {"role": "assistant", "content": reply}]


if __name__ == "__main__":
    main()

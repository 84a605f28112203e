"""What the examples share: their common options, and loading the model."""

import argparse
from typing import Any

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer


def argument_parser(description: str | None, prompts: list[str]) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("prompts", nargs="*", type=_prompt, default=prompts)
    parser.add_argument(
        "--model", default="EleutherAI/pythia-14m", help="a decoder-only model's name or folder"
    )
    return parser


def _prompt(text: str) -> str:
    if not text:
        raise argparse.ArgumentTypeError("a prompt is empty")
    return text


def positive(text: str) -> int:
    if int(text) < 1:
        raise argparse.ArgumentTypeError(f"must be at least 1, got {text}")
    return int(text)


def load(name: str, dtype: Any = torch.float32) -> tuple[Any, Any]:
    """The model, on the GPU if there is one, and a tokenizer that pads on the left."""
    tokenizer = AutoTokenizer.from_pretrained(
        name, padding_side="left", clean_up_tokenization_spaces=False
    )
    tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
    # Under torchrun, device_map="cuda" would mean the GPU with the rank's number, even if absent.
    device = torch.cuda.current_device() if torch.cuda.is_available() else "cpu"
    model = AutoModelForCausalLM.from_pretrained(name, dtype=dtype, device_map=device)
    print(f"{name} on {model.device}\n")
    return model, tokenizer


def positions(mask: torch.Tensor) -> torch.Tensor:
    """Each token's position in its own row, under an attention mask that hides the padding."""
    return (mask.cumsum(dim=1) - 1).clamp(min=0)

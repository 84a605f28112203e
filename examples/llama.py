"""Chat with SmolLM2 in CuPy alone: the model and its sampler replay from one CUDA graph.

Besides a CUDA extra, this needs huggingface_hub, ml_dtypes, safetensors and tokenizers. With --cpu
it runs on NumPy. Ctrl-D leaves.
"""

import argparse
import contextlib
import functools
import json
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import ml_dtypes
import numpy as np
from huggingface_hub import snapshot_download
from safetensors.numpy import load_file
from tokenizers import Tokenizer

import cupydecode as cd
from cupydecode import layers

FILES = ["config.json", "model.safetensors", "tokenizer.json"]
SYSTEM = "You are a helpful AI assistant named SmolLM, trained by Hugging Face"
linear = functools.partial(layers.linear, constant_weights=True)


class Llama:
    """A Llama for one sequence, with a cache of `room` positions. `xp` is CuPy or NumPy."""

    def __init__(self, folder: Path, room: int, xp: Any, dtype: Any) -> None:
        config = self.config = json.loads((folder / "config.json").read_text())
        rope = config.get("rope_parameters") or config
        has_biases = config.get("attention_bias") or config.get("mlp_bias")
        is_scaled = config.get("rope_scaling") or rope.get("rope_type", "default") != "default"
        if config["model_type"] != "llama" or has_biases or is_scaled:
            raise ValueError(f"{folder} is not a Llama with plain rotary angles and no biases")
        self.xp, self.room = xp, room
        self.weights = {
            name.removeprefix("model.").removesuffix(".weight"): xp.asarray(values.astype(dtype))
            for name, values in load_file(folder / "model.safetensors").items()
        }
        self.heads, self.key_heads = config["num_attention_heads"], config["num_key_value_heads"]
        features = config.get("head_dim") or config["hidden_size"] // self.heads
        shape = config["num_hidden_layers"], 2, 1, self.key_heads, room, features
        self.cache = xp.empty(shape, dtype)
        frequencies = rope["rope_theta"] ** -(np.arange(0, features, 2) / features)
        angles = np.outer(np.arange(room), np.tile(frequencies, 2))
        self.cos_and_sin = xp.asarray(np.float32([np.cos(angles), np.sin(angles)]))

    def __call__(self, ids: Any, lengths: Any) -> Any:
        """Caches `ids`, `[1, n]`, after `lengths` positions, and returns the last id's logits."""
        w, eps, count = self.weights, self.config["rms_norm_eps"], ids.shape[1]
        cos, sin = self.cos_and_sin.take(lengths[:, None] + self.xp.arange(count), axis=1)
        x = w["embed_tokens"].take(ids, axis=0)
        for i, (keys, values) in enumerate(self.cache):
            attn, mlp = f"layers.{i}.self_attn", f"layers.{i}.mlp"
            qkv = tuple(w[f"{attn}.{name}_proj"] for name in "qkv")
            h = linear(x, qkv, norm=w[f"layers.{i}.input_layernorm"], eps=eps)
            h = h.reshape(1, count, -1, keys.shape[-1])
            q, k, v = self.xp.split(h, [self.heads, self.heads + self.key_heads], axis=2)
            q = layers.rotate_and_store(q, k, v, cos, sin, keys, values, lengths)
            h = layers.attend(q, keys, values, lengths).reshape(1, count, -1)
            x = linear(h, w[f"{attn}.o_proj"], residual=x)

            norm, gate = w[f"layers.{i}.post_attention_layernorm"], w[f"{mlp}.gate_proj"]
            h = linear(x, w[f"{mlp}.up_proj"], norm=norm, eps=eps, gate=gate)
            x = linear(h, w[f"{mlp}.down_proj"], residual=x)
        return linear(x[:, -1], w.get("lm_head", w["embed_tokens"]), norm=w["norm"], eps=eps)


class Generator:
    """Runs each prompt eagerly, and every later step from the same graph."""

    def __init__(self, model: Llama) -> None:
        self.model, xp = model, model.xp
        self.offset = offset = xp.zeros(1, np.int32)  # This is the prompt's length less one.
        sizes = {"vocab_size": model.config["vocab_size"], "max_length": model.room}
        self.decoder = decoder = cd.Decoder(1, **sizes, like=offset)

        def step() -> None:
            state = decoder.state
            decoder.step(model(state.last_tokens[:, None], offset + state.lengths))

        self.step = cd.capture(step, like=offset)

    def stream(self, prompt: list[int], params: cd.SamplingParams) -> Iterator[int]:
        xp = self.model.xp
        self.decoder.start(0, prompt, params)
        self.decoder.step(self.model(xp.asarray([prompt]), xp.zeros(1, np.int32)))
        self.offset.fill(len(prompt) - 1)
        while True:
            for update in self.decoder.poll(wait=True):
                yield from update.tokens
                if update.finish_reason:
                    return
            for _ in range(1 if xp is np else 8):  # A step after the answer's end changes no token.
                self.step()


def turn(role: str, text: str) -> str:
    return f"<|im_start|>{role}\n{text}<|im_end|>\n"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="or a folder"
    )
    parser.add_argument("--max-new-tokens", type=int, default=512)
    parser.add_argument("--temperature", type=float, default=0.6, help="0 is greedy")
    parser.add_argument("--cpu", action="store_true", help="run on NumPy, in float32")
    options = parser.parse_args()

    folder = Path(options.model)
    if not folder.is_dir():
        folder = Path(snapshot_download(options.model, allow_patterns=FILES))
    if options.cpu:
        model = Llama(folder, 2048, np, np.float32)
    else:
        import cupy

        model = Llama(folder, 2048, cupy, ml_dtypes.bfloat16)
    tokenizer, generator = Tokenizer.from_file(str(folder / "tokenizer.json")), Generator(model)
    if hasattr(tokenizer, "compile"):  # tokenizers 1.0 needs this, and transformers installs 0.23.
        tokenizer = tokenizer.compile()
    settings = {"temperature": options.temperature, "max_new_tokens": options.max_new_tokens}
    params = cd.SamplingParams(**settings, top_p=0.9, end_ids=model.config["eos_token_id"])

    conversation = turn("system", SYSTEM)
    while question := input("> "):
        conversation += turn("user", question)
        prompt = tokenizer.encode(f"{conversation}<|im_start|>assistant\n").ids
        if len(prompt) >= model.room:
            raise SystemExit(f"The conversation has outgrown the cache's {model.room} positions.")
        tokens, shown, start = [], "", time.perf_counter()
        for token in generator.stream(prompt, params):
            tokens.append(token)
            # A character can take several tokens, and reads as U+FFFD until it is whole.
            text = tokenizer.decode(tokens, skip_special_tokens=True).rstrip("\ufffd")
            print(text[len(shown) :], end="", flush=True)
            shown = text
        print(f"\n({len(tokens) / (time.perf_counter() - start):.0f} tokens a second)\n")
        conversation += turn("assistant", shown)


if __name__ == "__main__":
    with contextlib.suppress(EOFError, KeyboardInterrupt):
        main()

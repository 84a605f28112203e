"""Whole-call tokens a second of transformers' generate, plain and with cupydecode.hf.decode."""

import argparse
import statistics
import time
from typing import Any

import torch
import transformers

import cupydecode

JOBS: dict[str, dict[str, Any]] = {
    "greedy": {},
    "sampling with penalties": {
        "do_sample": True,
        "temperature": 0.8,
        "top_k": 50,
        "top_p": 0.9,
        "repetition_penalty": 1.2,
        "no_repeat_ngram_size": 3,
    },
    "4 beams": {"num_beams": 4},
}
PROMPT_LENGTH = 32


def timed(model: Any, new_tokens: int, **options: Any) -> tuple[float, torch.Tensor]:
    """Seconds for one call that may not end early, and its sequences."""
    start = time.perf_counter()
    sequences = model.generate(**options, min_new_tokens=new_tokens, max_new_tokens=new_tokens)
    sequences = sequences.cpu()  # waits for the GPU
    return time.perf_counter() - start, sequences


def measure(model: Any, job: str, batch: int, new_tokens: int, repeats: int) -> list[str]:
    """A row of the table."""
    vocab_size = model.config.get_text_config().vocab_size
    ids = torch.randint(vocab_size, (batch, PROMPT_LENGTH)).to(model.device)
    plain = JOBS[job] | {"input_ids": ids, "attention_mask": torch.ones_like(ids)}
    contenders = [plain, plain | {"custom_generate": cupydecode.hf.decode}]
    # The first calls compile kernels, and meet each shape for the first time.
    theirs, ours = (timed(model, new_tokens, **options)[1] for options in contenders)
    equal = f"{int((theirs == ours).all(dim=1).sum())} of {batch}"
    # Taking turns spreads any drift of the machine over both.
    rounds = [[timed(model, new_tokens, **each)[0] for each in contenders] for _ in range(repeats)]
    before, after = (batch * new_tokens / statistics.median(s) for s in zip(*rounds, strict=True))
    rates = [f"{before:,.0f}", f"{after:,.0f}", f"{after / before:.2f}"]
    return [job, str(batch), *rates, "random" if "do_sample" in plain else equal]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="EleutherAI/pythia-14m", help="a name or a folder")
    parser.add_argument("--dtype", default="float32", choices=["float32", "float16", "bfloat16"])
    parser.add_argument("--batches", type=int, nargs="+", default=[1, 32])
    parser.add_argument("--new-tokens", type=int, default=40)
    parser.add_argument("--repeats", type=int, default=3)
    options = parser.parse_args()
    if min(*options.batches, options.new_tokens, options.repeats) < 1:
        parser.error("--batches, --new-tokens and --repeats must be at least 1")

    on_gpu = torch.cuda.is_available()
    model = transformers.AutoModelForCausalLM.from_pretrained(options.model, dtype=options.dtype)
    model.to("cuda" if on_gpu else "cpu")
    # The jobs decide the options, not the checkpoint.
    end_ids = model.generation_config.eos_token_id
    model.generation_config = transformers.GenerationConfig(eos_token_id=end_ids, pad_token_id=0)
    torch.manual_seed(0)

    print(
        f"{options.model} in {options.dtype} on {torch.cuda.get_device_name() if on_gpu else 'CPU'}"
        f", torch {torch.__version__}, transformers {transformers.__version__}.\n"
        f"Tokens a second over a whole call, the model included: {PROMPT_LENGTH} prompt tokens, "
        f"{options.new_tokens} new ones, median of {options.repeats}.\n\n"
        "| Job | Batch | `generate` | `hf.decode` | Ratio | Equal rows |\n"
        "|---|--:|--:|--:|--:|---|"
    )
    for job in JOBS:
        for batch in options.batches:
            cells = measure(model, job, batch, options.new_tokens, options.repeats)
            print(f"| {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()

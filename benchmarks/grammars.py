"""Times a step of an enabled generate without a grammar, with one, and with llguidance by hand.

A mask's cost depends on where in the document it is made, and random weights would stay in one
string for ever. So the output layer gets a bias towards the tokens of a few sample records. The
model then writes short strings, keys and numbers. The records are also the prompt, which gives
prompt lookup drafts at each step.

After a processor that it does not know, an enabled model checks at each step that it is unchanged.
That cost is ours and not llguidance's, so only the last column includes it.
"""

import argparse
import functools
import gc
import itertools
import json
import statistics
from collections.abc import Callable
from typing import Any
from unittest import mock

import llguidance
import llguidance.hf
import llguidance.numpy
import torch
import transformers as tf

from cupydecode import Grammar, hf
from cupydecode.hf._replay.graph_runner import GraphRunner
from cupydecode.hf._strategies import LookupStrategy

from .models import DEVICE, SHAPES, build
from .steps import Clock

SHAPE = "Llama 3.2 1B"
TOKENIZER = "HuggingFaceTB/SmolLM3-3B"  # It has Llama 3's vocabulary, and needs no login.
NEW_TOKENS, DRAFTS = 64, 4
UNTIMED_STEPS = 3  # These move the prompt's cache, and do not yet run ahead.


def record(**properties: Any) -> dict[str, Any]:
    closed = {"required": [*properties], "additionalProperties": False}
    return {"type": "object", "properties": properties} | closed


def array(items: dict[str, Any], least: int = 0) -> dict[str, Any]:
    return {"type": "array", "items": items, "minItems": least}


TEXT = {"type": "string"}
PERSON = record(
    name=TEXT | {"maxLength": 60},
    age={"type": "integer", "minimum": 0, "maximum": 120},
    city=TEXT,
    hobbies=array(TEXT) | {"maxItems": 3},
)
ORDER = record(
    code=TEXT | {"pattern": "^[A-Z]{2}-[0-9]{3}$"},
    product=TEXT | {"maxLength": 80},
    price={"type": "number"},
    shipped={"type": "boolean"},
)
TICKET = record(
    title=TEXT,
    priority={"enum": ["low", "normal", "urgent"]},
    due=TEXT | {"format": "date"},
    owner={"anyOf": [record(team=TEXT, id={"type": "integer"}), {"type": "null"}]},
)
# No document of 20 records ends within a call.
SCHEMAS = [array(each, least=20) for each in (PERSON, ORDER, TICKET)]
SAMPLES = [
    {"name": "Maria Lopez", "age": 34, "city": "San Diego", "hobbies": ["long walks", "chess"]},
    {"code": "AB-204", "product": "A lamp for the desk, in green", "price": 19.5, "shipped": True},
    {
        "title": "The printer on the second floor is out of paper again",
        "priority": "urgent",
        "due": "2025-03-14",
        "owner": {"team": "office services", "id": 7},
    },
]


@functools.cache
def compiled(schema: str, vocabulary: Any) -> list[Any]:
    """Copies of one matcher cannot run side by side, so this compiles several, as we do."""
    options = {"whitespace_pattern": r"[\x20\x0A\x0D\x09]{1,20}"}  # as in Grammar.json
    grammar = llguidance.LLMatcher.grammar_from_json_schema(schema, overrides=options)
    return [llguidance.LLMatcher(vocabulary, grammar) for _ in range(32)]


class OrdinaryProcessor(tf.LogitsProcessor):
    """Drives llguidance for one call, with its threads and with masks in pinned memory."""

    def __init__(self, schema: dict[str, Any], vocabulary: Any, threads: Any, rows: int) -> None:
        first = compiled(json.dumps(schema), vocabulary)[:rows]
        self.jobs = [(first[row * len(first) // rows].deep_copy(), row) for row in range(rows)]
        self.threads, self.has_begun = threads, False
        shape = llguidance.numpy.get_bitmask_shape(rows, vocabulary.vocab_size)
        self.masks = torch.empty(shape, dtype=torch.int32, pin_memory=DEVICE == "cuda")
        self.bits = 1 << torch.arange(8, dtype=torch.uint8, device=DEVICE)

    def __call__(self, input_ids: Any, scores: Any) -> Any:
        if self.has_begun:
            for (matcher, _), token in zip(self.jobs, input_ids[:, -1].tolist(), strict=True):
                if not matcher.consume_token(token):
                    raise ValueError(matcher.get_error())
        self.has_begun = True
        if len(self.jobs) == 1:
            llguidance.numpy.fill_next_token_bitmask(self.jobs[0][0], self.masks.numpy())
        else:
            llguidance.numpy.fill_next_token_bitmask_par(
                self.threads, self.jobs, self.masks.numpy()
            )
        masks = self.masks.to(DEVICE, non_blocking=True).view(torch.uint8)
        banned = (masks[..., None] & self.bits).flatten(1) == 0
        return scores.masked_fill_(banned[:, : scores.shape[1]], -torch.inf)


def biased_model(vocab_size: int, sample_ids: Any) -> Any:
    """Builds a model that draws each of `sample_ids` about as often as it occurs there."""
    config = SHAPES[SHAPE]()
    config.vocab_size = vocab_size
    model = build(config)
    counts = torch.bincount(sample_ids, minlength=vocab_size)
    bias = (counts.log() + 20).clamp(min=0).to(model.dtype)
    model.get_output_embeddings().bias = torch.nn.Parameter(bias)
    model.generation_config.eos_token_id = None
    return hf.enable(model)


def step_micros(model: Any, ids: Any, drafts: int, options: dict[str, Any]) -> list[float]:
    """Returns the time of each step of one call."""
    clock, update = Clock(), LookupStrategy.update

    def timed_update(strategy: Any, arrays: Any) -> bool:
        clock.put(None)
        return update(strategy, arrays)

    # A streamer gets tokens and not steps, so with drafts the loop itself moves the clock.
    timing = {"prompt_lookup_num_tokens": drafts} if drafts else {"streamer": clock}
    options = options | timing | {"do_sample": True, "max_new_tokens": NEW_TOKENS}
    torch.manual_seed(0)
    with mock.patch.object(LookupStrategy, "update", timed_update):
        model.generate(ids, attention_mask=torch.ones_like(ids), **options)
    if DEVICE == "cuda" and not hf.info(model).graph:
        raise RuntimeError(str(hf.info(model)))
    # The last step queues no other, so it is left out too.
    return [(b - a) * 1e6 for a, b in itertools.pairwise(clock.times[UNTIMED_STEPS:-1])]


def report(tokenizer: Any, cases: list[tuple[int, int]]) -> None:
    text = json.dumps(SAMPLES)
    prompt = torch.tensor(tokenizer.encode(text, add_special_tokens=False), device=DEVICE)
    model = biased_model(len(tokenizer), prompt)
    vocabulary, threads = llguidance.hf.from_tokenizer(tokenizer), llguidance.LLExecutor()
    ends = {"eos_token_id": tokenizer.eos_token_id, "min_new_tokens": NEW_TOKENS}

    def no_grammar(schema: Any, rows: int) -> dict[str, Any]:
        return ends

    def ours(schema: Any, rows: int) -> dict[str, Any]:
        return ends | {"logits_processor": [hf.GrammarProcessor(Grammar.json(schema), tokenizer)]}

    def ordinary(schema: Any, rows: int) -> dict[str, Any]:
        # It goes without `ends`, since min_new_tokens would be a second processor in torch.
        return {"logits_processor": [OrdinaryProcessor(schema, vocabulary, threads, rows)]}

    def measure(
        options: Callable[..., dict[str, Any]], rows: int, drafts: int, schemas: Any = SCHEMAS
    ) -> list[float]:
        ids, times = prompt.repeat(rows, 1), []
        for schema in schemas:
            captures = hf.info(model).captures
            steps = step_micros(model, ids, drafts, options(schema, rows))
            if hf.info(model).captures > captures:  # That call was the warm-up.
                steps = step_micros(model, ids, drafts, options(schema, rows))
            times += steps
        return [statistics.mean(times), statistics.median(times)]

    gc.freeze()  # One full collection of all that was imported would outweigh a call's steps.
    titles = "No grammar | `GrammarProcessor` | Ratio | Ordinary processor | Speed-up"
    print(f"| Rows | {titles} | Ordinary, with the check |\n{'|---' * 7}|")
    for rows, drafts in cases:
        plain, masked = measure(no_grammar, rows, drafts), measure(ours, rows, drafts)
        cells = [f"{rows}, with {drafts} drafts" if drafts else str(rows)]
        cells += [micros_cell(plain), micros_cell(masked), ratio_cell(masked, plain)]
        if drafts:  # A processor in torch turns prompt lookup off.
            cells += ["", "", ""]
        else:
            with mock.patch.object(GraphRunner, "_model_has_changed", lambda runner: False):
                other = measure(ordinary, rows, 0)
            checked = measure(ordinary, rows, 0, SCHEMAS[:1])
            cells += [micros_cell(other), ratio_cell(other, masked), micros_cell(checked)]
        print(f"| {' | '.join(cells)} |", flush=True)
    gc.unfreeze()


def micros_cell(times: list[float]) -> str:
    return f"{times[0]:,.0f} ({times[1]:,.0f})"


def ratio_cell(over: list[float], under: list[float]) -> str:
    return f"{over[0] / under[0]:.2f} ({over[1] / under[1]:.2f})"


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tokenizer", default=TOKENIZER, metavar="NAME_OR_FOLDER")
    parser.add_argument(
        "--rows", nargs="+", type=int, default=[1, 8, 32, 64, 256], help="1 also runs with drafts"
    )
    run = parser.parse_args()
    tf.logging.set_verbosity_error()
    tf.logging.disable_progress_bar()
    tokenizer = tf.AutoTokenizer.from_pretrained(run.tokenizer)
    machine = torch.cuda.get_device_name() if DEVICE == "cuda" else "CPU"
    print(
        f"{machine}, transformers {tf.__version__}, llguidance {llguidance.__version__}. {SHAPE}, "
        f"with the {len(tokenizer):,} tokens of {run.tokenizer}. Microseconds a step: "
        "mean (median).\n"
    )
    report(tokenizer, [(rows, 0) for rows in run.rows] + [(1, DRAFTS)] * (1 in run.rows))


if __name__ == "__main__":
    main()

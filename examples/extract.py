"""Turn a batch of sentences into pydantic objects, with a grammar made from their class."""

from typing import Any

import torch
from models import argument_parser, load, positive
from pydantic import BaseModel, ConfigDict, Field, ValidationError

from cupydecode import Grammar, hf

SENTENCES = [
    "Maria is a 34-year-old nurse who lives in Lisbon.",
    "At 61, Kenji still works as a carpenter in Osaka.",
    "Amara, a pilot from Lagos, is 28 years old.",
]


class Person(BaseModel):
    model_config = ConfigDict(extra="forbid")  # Otherwise the model may add keys of its own.

    name: str = Field(max_length=40)
    age: int = Field(ge=0, le=120)
    job: str = Field(max_length=40)
    city: str = Field(max_length=40)


# The model never sees the grammar, so the prompt must say what is wanted.
LESSON = [
    {"role": "system", "content": "Give the person's name, age, job and city as JSON."},
    {"role": "user", "content": "Tom, who is 45, is a baker in Leeds."},
    {"role": "assistant", "content": '{"name": "Tom", "age": 45, "job": "baker", "city": "Leeds"}'},
]


def extract(model: Any, tokenizer: Any, sentences: list[str], limit: int) -> list[Person | None]:
    """Returns a person for each sentence, or None where `limit` tokens were too few."""
    chats = [[*LESSON, {"role": "user", "content": each}] for each in sentences]
    batch = tokenizer.apply_chat_template(
        chats, add_generation_prompt=True, padding=True, return_dict=True, return_tensors="pt"
    ).to(model.device)
    processor = hf.GrammarProcessor(Grammar.json(Person), tokenizer)
    sequences = model.generate(
        **batch, logits_processor=[processor], do_sample=False, max_new_tokens=limit
    )
    answers = sequences[:, batch["input_ids"].shape[1] :]
    return [parse(text) for text in tokenizer.batch_decode(answers, skip_special_tokens=True)]


def parse(text: str) -> Person | None:
    try:
        return Person.model_validate_json(text)
    except ValidationError:
        return None


def main() -> None:
    parser = argument_parser(__doc__, SENTENCES)
    parser.set_defaults(model="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--max-new-tokens", type=positive, default=128)
    options = parser.parse_args()

    model, tokenizer = load(options.model, "auto" if torch.cuda.is_available() else torch.float32)
    if not tokenizer.chat_template:
        parser.error(f"{options.model} has no chat template")
    people = extract(hf.enable(model), tokenizer, options.prompts, options.max_new_tokens)
    for sentence, person in zip(options.prompts, people, strict=True):
        print(f"{sentence}\n  {repr(person) if person else 'The answer was cut short.'}")


if __name__ == "__main__":
    main()

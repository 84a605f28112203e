"""GrammarProcessor gives valid text, and the same under `enable` as in plain generate."""

import copy
import functools
import pickle
import re

import pytest

from cupydecode import Grammar

from ..support.models import VOCAB, build, tiny, tiny_batch, torch, transformers
from .compare import Streamer, assert_same, enabled, hf, no_fallback

pytest.importorskip("llguidance")
tokenizers = pytest.importorskip("tokenizers")

PATTERN = r"\[([a-f]{1,3},){2,5}[0-9]\]"
END, PAD = 2, 1


@functools.cache
def tokenizer():
    """Its first tokens are all that the tiny models have."""
    special = ["<unk>", "<pad>", "</s>", "<s>", "<think>", "</think>"]
    first = [
        *special,
        *"[],abcdef0123456789xyz",
        "ab",
        "a,",
        ",b",
        "1]",
        "[a",
        "]x",
        "cd",
        "f,",
        "z,",
    ]
    rest = sorted({*tokenizers.pre_tokenizers.ByteLevel.alphabet()} - {*first})
    assert len(first) == VOCAB
    backend = tokenizers.Tokenizer(
        tokenizers.models.BPE({t: n for n, t in enumerate(first + rest)}, [])
    )
    backend.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = tokenizers.decoders.ByteLevel()
    backend.add_special_tokens(special)
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=backend, eos_token="</s>", pad_token="<pad>"
    )


@functools.cache
def processor(pattern=PATTERN):
    """All tests share it, as one object must serve call after call."""
    return hf.GrammarProcessor(Grammar.regex(pattern), tokenizer())


def run(model, processors=None, **options):
    options = tiny_batch(model) | {"max_new_tokens": 26} | options
    return model.generate(**options, logits_processor=processors or [processor()])


def assert_valid(model, sequences, end_ids=(END,)):
    for row in sequences[:, 1 if model.config.is_encoder_decoder else 5 :].tolist():
        text = tokenizer().decode(row[: min(n for n, id_ in enumerate(row) if id_ in end_ids)])
        assert re.fullmatch(PATTERN, text)


@pytest.mark.parametrize("kind", ["llama", "t5"])
@pytest.mark.parametrize(
    "options",
    [
        {},
        {"num_beams": 3, "num_return_sequences": 2},
        {"repetition_penalty": 1.4, "bad_words_ids": [[9], [10, 8]], "min_new_tokens": 25},
        {"eos_token_id": [END, 9]},
        {"forced_eos_token_id": END},
        {"sequence_bias": [[[6, 11], 9.0]], "min_new_tokens": 25},
    ],
    ids=["greedy", "beams", "rules", "an end id with text", "forced end", "a rule in torch"],
)
def test_enable_gives_plains_valid_text(torch_device, captures, kind, options):
    model = tiny(kind, torch_device)
    assert_valid(model, expected := run(model, **options), options.get("eos_token_id", [END]))
    assert_same(run(model, **options, custom_generate=hf.decode), expected)
    with no_fallback():
        for _ in range(2):
            assert_same(run(enabled(model), **options), expected)
    assert hf.info(enabled(model)).graph


@pytest.mark.parametrize("lookup", [None, 3])
def test_samples_are_valid_and_the_kernels_mask_them(torch_device, captures, monkeypatch, lookup):
    model = tiny("llama", torch_device)
    options = {"do_sample": True, "temperature": 3.0, "top_k": 20}
    assert_valid(model, run(model, **options, num_return_sequences=3))
    monkeypatch.setattr(hf._grammar_processor, "_Call", None)
    options |= {"prompt_lookup_num_tokens": lookup} if lookup else {"num_return_sequences": 3}
    with no_fallback():
        assert_valid(model, run(enabled(model), **options))
    assert hf.info(enabled(model)).graph


@pytest.mark.parametrize("helper", ["lookup", "assistant"])
def test_drafts_change_nothing(torch_device, captures, monkeypatch, helper):
    model, repeating = tiny("llama", torch_device), [processor(r"(abc,|abd,){5}")]
    one = {name: rows[:1] for name, rows in tiny_batch(model).items()}
    expected = run(model, repeating, **one)
    if helper == "assistant":
        assistant = build("llama", torch_device, num_hidden_layers=1)
        assert_same(run(model, repeating, **one, assistant_model=assistant), expected)
        return
    assert_same(run(model, repeating, **one, prompt_lookup_num_tokens=3), expected)
    verify, counts = hf._strategies.LookupStrategy.verify, []
    monkeypatch.setattr(
        hf._strategies.LookupStrategy, "verify", lambda *a: counts.append(verify(*a)) or counts[-1]
    )
    with no_fallback():
        for options in (one, one, {}):
            ours = run(enabled(model), repeating, **options, prompt_lookup_num_tokens=3)
            assert_same(ours, run(model, repeating, **options))
    assert max(int(each.max()) for each in counts) > 2 and hf.info(enabled(model)).graph


def test_an_assistant_may_have_another_tokenizer(torch_device):
    model, repeating = tiny("llama", torch_device), [processor(r"(abc,|abd,){5}")]
    one = {name: rows[:1] for name, rows in tiny_batch(model).items()}
    assistant = build("llama", torch_device, num_hidden_layers=1, vocab_size=VOCAB - 1)
    helper = {"tokenizer": tokenizer(), "assistant_tokenizer": tokenizer()}
    drafted = run(model, repeating, **one, **helper, assistant_model=assistant)
    assert_same(drafted, run(model, repeating, **one))


def test_a_prompt_that_is_the_last_result_starts_the_grammar_anew(torch_device):
    model, digits = tiny("llama", torch_device), [processor("0123456")]
    for each in (model, enabled(model)):
        first = run(each, digits, max_new_tokens=2)
        second = run(each, digits, input_ids=first, attention_mask=(first != PAD).long())
        assert tokenizer().decode(second[0, 5:], skip_special_tokens=True) == "010123456"


def test_a_long_answer_moves_to_a_larger_decoder(torch_device, captures, monkeypatch):
    model, streamers = tiny("llama", torch_device), [Streamer(), Streamer()]
    expected = run(model, streamer=streamers[0])
    monkeypatch.setattr(hf._strategies, "_FIRST_IDS", 1)
    monkeypatch.setattr(hf._strategies, "_MIN_FIRST_IDS_PER_ROW", 2)
    monkeypatch.setattr(hf._replay.workspace, "_USUAL_LENGTH", 1)
    assert_same(run(hf.enable(copy.deepcopy(model)), streamer=streamers[1]), expected)
    assert_same(streamers[1].seen, streamers[0].seen)


def test_thinking_comes_first(torch_device, captures):
    model, markers = tiny("llama", torch_device), {"thinking_start": 4, "thinking_end": 5}
    after = [hf.GrammarProcessor(Grammar.regex("xyz"), tokenizer(), **markers)]
    ids = torch.tensor([[7, 4], [7, 8]], device=torch_device)
    options = {"input_ids": ids, "attention_mask": torch.ones_like(ids), "no_repeat_ngram_size": 2}
    options |= {"sequence_bias": [[[5], 2.0]], "suppress_tokens": [4]}
    expected = run(model, after, **options, max_new_tokens=80)
    assert_same(run(enabled(model), after, **options, max_new_tokens=80), expected)
    texts = tokenizer().batch_decode(expected[:, 2:])
    assert re.match(".+</think>xyz</s>", texts[0]) and texts[1].startswith("xyz</s>")


def test_a_row_with_no_token_left_raises(torch_device):
    model = tiny("llama", torch_device)
    for each in (model, enabled(model)):
        with pytest.raises(ValueError, match="row 0"):
            run(each, [processor("xy")], suppress_tokens=[26])


def test_a_text_that_the_vocabulary_cannot_spell_raises(torch_device):
    with pytest.raises(ValueError, match=r"row 0: the vocabulary has no token that may follow$"):
        run(tiny("llama", torch_device), [processor("xq")])


def test_in_a_loop_of_ones_own():
    own = pickle.loads(pickle.dumps(processor("xy")))
    for _ in range(2):
        ids = torch.tensor([[7]])
        for _ in range(3):
            ids = torch.cat([ids, own(ids, torch.zeros(1, VOCAB)).argmax(1, keepdim=True)], 1)
        assert tokenizer().decode(ids[0, 1:]) == "xy</s>"


def test_bad_arguments():
    with pytest.raises(TypeError, match=r"Grammar.json\(schema\)"):
        hf.GrammarProcessor({"type": "object"}, tokenizer())
    with pytest.raises(TypeError, match="tokenizer"):
        hf.GrammarProcessor(Grammar.json(), "gpt2")

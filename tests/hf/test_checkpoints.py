"""Real checkpoints and pipelines give plain generate's results."""

import copy
import threading

import numpy as np
import pytest

import cupydecode

from ..support.models import TEST_MODEL, available, pretrained, torch, transformers
from .compare import assert_same, no_fallback

CHAT = "HuggingFaceTB/SmolLM2-135M-Instruct"
WHISPER = "openai/whisper-tiny"
STORIES = ["The old lighthouse keeper opened the door and", "In 1905,"]


def before_and_after(model, run):
    """Checks that `run` gives the same on the plain model and on the enabled one."""
    plain = run()
    cupydecode.hf.enable(model)
    try:
        with no_fallback():
            assert_same(run(), plain, 2e-3)
    finally:
        cupydecode.hf.disable(model)
    return plain


@pytest.mark.parametrize(
    ("name", "texts"),
    [
        (TEST_MODEL, STORIES),
        (CHAT, STORIES),
        ("google-t5/t5-small", [f"translate English to German: {s}" for s in ("Hi.", "It rains.")]),
    ],
    ids=["test_model", "SmolLM2", "t5-small"],
)
def test_text(torch_device, name, texts):
    def run():
        greedy = model.generate(**options, repetition_penalty=1.2)
        return greedy, model.generate(**options, num_beams=3, no_repeat_ngram_size=3)

    model, encode = pretrained(name, torch_device)
    options = {**encode(texts), "max_new_tokens": 6, "do_sample": False}
    before_and_after(model, run)


def test_a_pipeline_streams_from_a_thread_until_a_stop_string(torch_device, captures):
    def run():
        streamer = transformers.TextIteratorStreamer(pipe.tokenizer, skip_prompt=True, timeout=60)
        options = {"streamer": streamer, "stop_strings": ["e "], "tokenizer": pipe.tokenizer}
        options |= {"max_new_tokens": 30, "do_sample": False}
        thread = threading.Thread(target=pipe, args=STORIES[:1], kwargs=options)
        thread.start()
        pieces = list(streamer)
        thread.join()
        return pieces

    pipe = transformers.pipeline(
        "text-generation", available(TEST_MODEL), device=torch_device, dtype=torch.float32
    )
    pieces = before_and_after(pipe.model, run)
    assert "e " in "".join(pieces) and len(pieces) < 30


def hum(seconds, pitch):
    time = np.arange(16000 * seconds) / 16000
    return (np.sin(2 * np.pi * pitch * time) * np.sin(9 * time) ** 2 / 4).astype(np.float32)


@pytest.fixture
def speech(torch_device):
    """Returns Whisper's pipeline. Its encoder takes most of the time, so it is cut to 2 seconds."""
    pipe = transformers.pipeline(
        "automatic-speech-recognition", available(WHISPER), device=torch_device, dtype=torch.float32
    )
    encoder = pipe.model.get_encoder()
    encoder.embed_positions = torch.nn.Embedding.from_pretrained(
        encoder.embed_positions.weight[:100]
    )
    pipe.model.config.max_source_positions = 100
    pipe.feature_extractor = type(pipe.feature_extractor)(chunk_length=2)
    return pipe


def test_whisper(speech, captures):
    def run():
        return [
            model.generate(features, max_new_tokens=8, **options)
            for options in [
                {},  # This detects the language.
                {"language": "en", "return_timestamps": True},
                {"language": "de", "num_beams": 3, "return_timestamps": True},
                {"logprob_threshold": -9.0, "no_speech_threshold": 0.99, "temperature": (0.0,)},
            ]
        ] + [speech(hum(2, 300), return_timestamps=True, generate_kwargs={"max_new_tokens": 8})]

    model = speech.model
    sounds = speech.feature_extractor([hum(2, 220), hum(1, 900)], sampling_rate=16000)
    features = torch.tensor(np.array(sounds.input_features), device=model.device)
    before_and_after(model, run)
    assert captures

    options = {"language": "en", "max_new_tokens": 8}
    ours = model.generate(features, **options, custom_generate=cupydecode.hf.decode)
    assert_same(ours, model.generate(features, **options))
    # Whisper derives these timestamps from the attentions and beam_indices.
    options |= {"return_token_timestamps": True, "num_beams": 2}
    with pytest.warns(UserWarning, match="output_attentions"):
        ours = cupydecode.hf.enable(copy.deepcopy(model)).generate(features, **options)
    assert_same(ours["token_timestamps"], model.generate(features, **options)["token_timestamps"])


def test_whisper_on_long_sounds(speech, captures):
    sounds = speech.feature_extractor(
        [hum(5, 220), hum(3, 900)],
        sampling_rate=16000,
        truncation=False,
        padding="longest",
        return_attention_mask=True,
        return_tensors="pt",
    ).to(speech.device)
    options = {"language": "en", "return_timestamps": True, "condition_on_prev_tokens": True}
    before_and_after(
        speech.model, lambda: speech.model.generate(**sounds, **options, max_new_tokens=6)
    )

"""Compares one tiny model's float32 logits from graphs with those of plain generate."""

import copy
import warnings
from unittest import mock

from ...support.models import torch
from ...support.tiny_changes import VOCAB, WORDS
from ...support.tiny_inputs import tiny_inputs
from ..compare import CACHE, DICT, _replay, hf, pool_of

DISPATCHER = _replay.snapshot.DISPATCHER
# Errors are measured as a share of the standard deviation of plain generate's logits.
TOLERANCE = 2e-4
MIN_EFFECT = 20 * TOLERANCE  # One cached token must change the logits at least this much.


class Mismatch(Exception):
    """The results differ from plain generate's, or the comparison could not have shown that."""


class Refused(Exception):
    """The library saw in advance that the call cannot replay, and so ran it eagerly."""


class Comparison:
    """Each check raises unless the model replays right. `captures` is from `list_captures`."""

    def __init__(self, model, captures):
        self.plain, self.ours, self._captures = model, hf.enable(copy.deepcopy(model)), captures
        self._inputs = tiny_inputs(model)
        # With these steps, the cache grows, and a ring buffer of 16 positions wraps.
        self._steps = 20 if model.config.is_encoder_decoder else 12
        self._expected = self._run_plain(self._inputs | _options(self._steps))
        cache = getattr(self._expected, CACHE, None)
        layers = getattr(getattr(cache, "self_attention_cache", cache), "layers", ())
        self.sliding = [getattr(layer, "is_sliding", False) for layer in layers]

    def check_greedy(self):
        """The prompts are padded, and the answers pass a window and a growth of the cache."""
        before = len(self._captures)
        _require_same(self._run_ours(self._inputs | _options(self._steps)), self._expected)
        if len(self._captures) < before + 2:
            raise Mismatch("the call did not replay on both sides of a growth of the cache")

    def check_context_matters(self):
        """Gives the model another first token, which only its cache carries to the third step."""

        def allowed(row, ids):
            step = len(ids) - start
            return [int(tokens[row, step])]

        start = self._expected.sequences.shape[1] - self._steps
        tokens = self._expected.sequences[:, start:].clone()
        tokens[:, 0] = (tokens[:, 0] + 1) % WORDS.stop
        options = DICT | {"output_logits": True, "max_new_tokens": 3, "eos_token_id": None}
        changed = self._run_plain(self._inputs | options | {"prefix_allowed_tokens_fn": allowed})
        if not (effect := _error(changed.logits[2], self._expected.logits[2])) > MIN_EFFECT:
            raise Mismatch(f"a cached token changes the logits by only {effect:.1e}")

    def check_reuse(self):
        """Other prompts of another length must find the graphs of `check_greedy`, and no trace."""
        options = tiny_inputs(self.plain, length=13, seed=1) | _options(self._steps - 1)
        before = len(self._captures)
        _require_same(self._run_ours(options), self._run_plain(options))
        if len(self._captures) > before + 1:
            raise Mismatch("a second call did not use the first call's graphs")

    def check_short_prompts(self):
        """These start inside the window, with the padding in sight."""
        options = tiny_inputs(self.plain, length=6, seed=2) | _options(6)
        _require_same(self._run_ours(options), self._run_plain(options))

    def check_modules_stay_the_same(self):
        """A replay runs no Python, so a count of steps would stop, and matter only much later."""
        self._run_ours(self._inputs | _options(3))
        before = _attributes(self.ours)
        for version in _used_pool(self.ours).versions:
            version.idle.clear()  # Without its graphs, the next call runs the steps' Python again.
        self._run_ours(self._inputs | _options(3))
        after = _attributes(self.ours)
        if changed := [name for name in before if after.get(name) is not before[name]]:
            raise Mismatch(f"a step changes {changed[0]}")

    def check_beams(self):
        options = _options(self._steps) | {"output_scores": True}
        options |= {"num_beams": 2, "num_return_sequences": 2}
        try:
            expected = self._run_plain((inputs := self._inputs) | options)
        except RuntimeError:  # In older releases, some classes cannot repeat images for beams.
            expected = self._run_plain((inputs := tiny_inputs(self.plain, media=False)) | options)
        found = self._run_ours(inputs | options)
        if not torch.equal(found.sequences, expected.sequences):
            raise Mismatch("the beams differ")
        if not (found.sequences_scores - expected.sequences_scores).abs().max() < TOLERANCE:
            raise Mismatch("the beams' scores differ")

    def check_drafts(self):
        """Returns True, or None if the library declines to take drafts."""
        has_encoder = self.plain.config.is_encoder_decoder
        # An encoder-decoder takes drafts only for a single prompt.
        inputs = {k: v[:1] if has_encoder else v for k, v in self._inputs.items()}
        for first in range(WORDS.start, WORDS.start + 15, 3):
            # With only three words to choose from, drafts are often right.
            banned = [each for each in range(VOCAB) if not first <= each < first + 3]
            if not has_encoder:  # Only the first row starts with words that can be drafted.
                inputs["input_ids"] = ids = inputs["input_ids"].clone()
                ids[0, -7:] = ids.new_tensor([0, 0, 0, 1, 1, 2, 2]) + first
            options = inputs | _options(self._steps) | {"suppress_tokens": banned}
            options |= {"no_repeat_ngram_size": 0}
            expected = self._run_plain(options)
            options |= {"output_logits": False, "return_dict_in_generate": False}
            tokens, logits = self._run_with_drafts(options | {"prompt_lookup_num_tokens": 3})
            # Whisper leaves out its decoder's prompt, unless it returns a dictionary.
            if not torch.equal(tokens[:, -self._steps :], expected.sequences[:, -self._steps :]):
                raise Mismatch("drafts change the tokens")
            if not logits:
                return None
            # Each of plain generate's steps must be among the positions that were scored.
            steps = torch.stack(expected.logits[1:], 1)
            found = torch.cat(logits, 1)[: len(steps)]
            errors, places = torch.cdist(steps, found, p=torch.inf).min(2)
            if not (error := errors.max() / steps.std()) < TOLERANCE:
                raise Mismatch(f"with drafts, the logits differ by {error:.1e}")
            if (places % 4).any() and (has_encoder or (places != places[0]).any()):
                return True
        raise Mismatch("no draft was accepted, or the rows kept the same length")

    def _run_with_drafts(self, options):
        """Returns the tokens, and the logits that each step gave for its drafts."""

        def speculate(runner, draft, verify):
            def copying(logits):
                if not buffer:  # The first step is never captured.
                    buffer.append(torch.empty_like(logits))
                buffer[0].copy_(logits)
                return verify(logits)

            if has_run := original(runner, draft, copying):
                seen.append(buffer[0].clone())
            return has_run

        buffer, seen, original = [], [], _replay.graph_runner.GraphRunner.speculate
        with mock.patch.object(_replay.graph_runner.GraphRunner, "speculate", speculate):
            try:
                return self._run_ours(options), seen
            finally:  # The graphs that write to `buffer` must not run again.
                self.ours = hf.enable(copy.deepcopy(self.plain))

    def _run_plain(self, options):
        torch.manual_seed(0)  # Some encoders of sound draw noise.
        return self.plain.generate(**options)

    def _run_ours(self, options):
        torch.manual_seed(0)
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            output = self.ours.generate(**options)
        reasons = [text for each in caught if (text := str(each.message)).startswith("cupydecode")]
        if reason := reasons[0] if reasons else hf.info(self.ours).reason:
            reason = reason.removeprefix("cupydecode.hf runs the model without a CUDA graph, ")
            raise (Mismatch if " failed (" in reason else Refused)(reason)
        return output


def _options(steps):
    """Every new token is a word, and differs from all before it, so that each key counts."""
    special = [each for each in range(VOCAB) if each not in WORDS]
    # A call that cannot end early would start with a larger cache.
    options = {"max_new_tokens": steps, "do_sample": False, "eos_token_id": special[2]}
    options |= {"suppress_tokens": special, "no_repeat_ngram_size": 1, "forced_eos_token_id": None}
    return options | DICT | {"output_logits": True, "use_cache": True, "num_beams": 1}


def _used_pool(model):
    """Some classes leave the loop to a language model inside them, which has a pool of its own."""
    pools = (pool_of(each) for each in model.modules() if DISPATCHER in vars(each))
    return next(pool for pool in pools if pool.idle)


def _attributes(model):
    """Returns the attributes and buffers of each module in the copy that is captured."""
    captured = _used_pool(model).idle[0].model
    return {
        f"{path}.{name}": value
        for path, module in captured.named_modules()
        for name, value in (vars(module) | module._buffers).items()
    }


def _error(found, expected):
    return float((found - expected).abs().max() / expected.std())


def _require_same(found, expected):
    for step, pair in enumerate(zip(found.logits, expected.logits, strict=True)):
        if not (error := _error(*pair)) < TOLERANCE:
            raise Mismatch(f"the logits differ by {error:.1e} at step {step}")
    if not torch.equal(found.sequences, expected.sequences):
        raise Mismatch("the tokens differ")

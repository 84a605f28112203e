"""Logits processors as a request's parameters.

The kernels act last and in a fixed order. So they take the longest tail of the list that they
know and that is in their order, and what comes before it runs in torch.
"""

from __future__ import annotations

import math
from typing import Any

import numpy as np
import torch
import transformers as tf

from .._params import BeamParams, SamplingParams
from ._replay.call import Call, id_list, known

_BIAS = "sequence_bias length_1_bias multi_token_biases prepared_bias_variables"
_FILTER = "filter_value min_tokens_to_keep"
# Each type's place in the order, the method that translates it, and the settings that it may have.
_KNOWN = {
    tf.SequenceBiasLogitsProcessor: (0, "_bias", _BIAS),
    tf.RepetitionPenaltyLogitsProcessor: (
        1,
        "_penalty",
        "penalty prompt_ignore_length logits_indices cu_seq_lens_q",
    ),
    tf.NoRepeatNGramLogitsProcessor: (2, "_ngrams", "ngram_size"),
    tf.NoBadWordsLogitsProcessor: (2, "_bad_words", f"bad_word_ids {_BIAS}"),
    tf.MinLengthLogitsProcessor: (2, "_min_length", "min_length eos_token_id"),
    tf.MinNewTokensLengthLogitsProcessor: (
        2,
        "_min_new_tokens",
        "prompt_length_to_skip min_new_tokens eos_token_id",
    ),
    tf.ForcedBOSTokenLogitsProcessor: (3, "_forced_first", "bos_token_id"),
    tf.ForcedEOSTokenLogitsProcessor: (3, "_forced_last", "max_length eos_token_id"),
    tf.SuppressTokensLogitsProcessor: (4, "_suppress", "suppress_tokens"),
    tf.SuppressTokensAtBeginLogitsProcessor: (4, "_begin", "begin_suppress_tokens begin_index"),
    tf.TemperatureLogitsWarper: (5, "_filter", "temperature"),
    tf.TopKLogitsWarper: (6, "_filter", f"top_k {_FILTER}"),
    tf.TopPLogitsWarper: (7, "_filter", f"top_p {_FILTER}"),
    tf.MinPLogitsWarper: (8, "_filter", f"min_p {_FILTER}"),
    tf.LogitNormalization: (9, "_normalization", ""),
}


def needs_torch(call: Call) -> bool:
    """Whether it is clear before the prompt's pass that torch must see each step."""
    is_unknown = any(type(each) not in _KNOWN for each in call.processors)
    return is_unknown or bool(call.stops.others) or call.wants("scores") or call.wants("logits")


class Rules:
    """A call's `params` and `prompts`, and the processors that are left for torch."""

    def __init__(self, call: Call, prompts: Any, like: Any) -> None:
        """`like` is the first step's logits, which give the vocabulary and the device."""
        self._call, self._device = call, like.device
        self.vocab_size: int = like.shape[-1]
        self.max_new_tokens = call.stops.max_new_tokens
        self.prompt_length: int = prompts.shape[1]
        self.end_ids = self._in_vocabulary(call.stops.end_ids)
        # An ended row goes on being fed this.
        self.fed_pad_id = (self._in_vocabulary([call.pad_id]) or [0])[0]

        for name in ("forced_bos_token_id", "forced_eos_token_id"):
            if (id_ := max(id_list(getattr(call.config, name)), default=0)) >= self.vocab_size:
                raise ValueError(f"{name} is {id_}, but the model has {self.vocab_size} tokens")

        processors = list(call.processors)
        try:
            # Only torch writes out whole rows of scores.
            taken = self._translate([] if call.wants("scores") else processors, prompts)
        except (TypeError, ValueError):  # a value that only torch takes, or one past a limit
            taken = self._translate([], prompts)
        self.in_torch = tf.LogitsProcessorList(processors[: len(processors) - taken])
        self.needs_scores = bool(self.in_torch) or call.wants("scores")
        if self.needs_scores and call.width > 1:
            if self._fields.get("normalize"):  # the kernel would also normalise before its edits
                self._translate([], prompts)
                self.in_torch = tf.LogitsProcessorList(processors)
            self.params = self._params(normalize="never")

    @property
    def sure_steps(self) -> int:
        """How many new tokens the call is known to generate."""
        if self._call.stops.others:
            return 1
        return int(self.params.min_new_tokens) if self.end_ids else self.max_new_tokens

    def bitmask(self, step: int) -> Any:
        """The mask for generated token `step`, or None."""
        if step != self.masked_step:
            return None
        ids = np.arange(-(-self.vocab_size // 32) * 32)
        words = np.packbits(np.isin(ids, self._masked, invert=True), bitorder="little")
        return torch.from_numpy(words.view(np.int32)).to(self._device)

    def _translate(self, processors: list[Any], prompts: Any) -> int:
        """Takes processors from the end of the list, and returns how many."""
        self.prompts, self.masked_step = prompts, -1
        self._fields: dict[str, Any] = {}
        self._masked: list[int] = []
        self._suppressed: list[int] = []
        taken: list[type] = []
        for each in reversed(processors):
            if (kind := type(each)) not in _KNOWN or kind in taken:
                break
            place, method, settings = _KNOWN[kind]
            in_order = not taken or place <= _KNOWN[taken[-1]][0]
            if not (in_order and known(each, kind, settings) and getattr(self, method)(each)):
                break
            taken.append(kind)
        self.params = self._params()
        return len(taken)

    def _params(self, **more: Any) -> Any:
        config, fields = self._call.config, self._fields | more
        fields |= {"end_ids": self.end_ids, "max_new_tokens": self.max_new_tokens}
        fields["bad_words"] = fields.get("bad_words", []) + [[id_] for id_ in self._suppressed]
        if self._call.width == 1:
            fields.setdefault("temperature", float(bool(config.do_sample)))
            return SamplingParams(**fields)
        for name in ("length_penalty", "early_stopping"):
            if (value := getattr(config, name)) is not None:
                fields[name] = value
        return BeamParams(**fields)

    def _set(self, **fields: Any) -> bool:
        self._fields |= fields
        return True

    def _in_vocabulary(self, ids: list[int]) -> list[int]:
        return [id_ for id_ in ids if 0 <= id_ < self.vocab_size]

    # Each method below translates one processor, or changes nothing and returns False.

    def _bias(self, processor: Any) -> bool:
        biases = processor.sequence_bias
        if any(len(ids) > 1 or ids[0] >= self.vocab_size for ids in biases):
            return False
        return self._set(logit_bias={ids[0]: bias for ids, bias in biases.items()})

    def _penalty(self, processor: Any) -> bool:
        ignored = np.array(id_list(processor.prompt_ignore_length) or [0])
        if ignored.any():
            # An id outside the vocabulary is not penalised. But the bans must see the real one.
            reads_prompt = "no_repeat_ngram_size" in self._fields or any(
                len(word) > 1 for word in self._fields.get("bad_words", [])
            )
            if reads_prompt or len(ignored) not in (1, len(self.prompts)):
                return False
            if ignored.max() > self.prompt_length:
                return False
            hidden = np.arange(self.prompt_length) < ignored[:, None]
            self.prompts = np.where(hidden, -1, self.prompts)
        return self._set(repetition_penalty=processor.penalty)

    def _ngrams(self, processor: Any) -> bool:
        return self._set(no_repeat_ngram_size=processor.ngram_size)

    def _bad_words(self, processor: Any) -> bool:
        words, length = list(processor.sequence_bias), self.prompt_length
        if any(max(word) >= self.vocab_size for word in words):
            return False
        # Releases differ on a word whose prefix is the whole history.
        longer = [word for word in words if len(word) > max(length, 1)]
        if any((self.prompts == word[:length]).all(1).any() for word in longer):
            return False
        return self._set(bad_words=words)

    def _min_length(self, processor: Any) -> bool:
        return self._at_least(processor.min_length, processor.eos_token_id)

    def _min_new_tokens(self, processor: Any) -> bool:
        length = processor.prompt_length_to_skip + processor.min_new_tokens
        return self._at_least(length, processor.eos_token_id)

    def _at_least(self, length: int, end_ids: Any) -> bool:
        if {*self._in_vocabulary(id_list(end_ids))} != {*self.end_ids}:
            return False
        least = max(length - self.prompt_length, self._fields.get("min_new_tokens", 0))
        return self._set(min_new_tokens=min(least, self.max_new_tokens))

    def _forced_first(self, processor: Any) -> bool:
        return self._force(1, id_list(processor.bos_token_id))

    def _forced_last(self, processor: Any) -> bool:
        ids = id_list(processor.eos_token_id)
        return self._force(processor.max_length - 1, ids)

    def _force(self, position: int, ids: list[int]) -> bool:
        step = position - self.prompt_length
        if not 0 <= step < self.max_new_tokens:
            return True
        # transformers suppresses after it forces.
        if len(ids) != 1 or ids[0] in self._suppressed + self._masked * (step == self.masked_step):
            return False
        return self._set(forced_tokens={step: ids[0]} | self._fields.get("forced_tokens", {}))

    def _suppress(self, processor: Any) -> bool:
        self._suppressed = self._in_vocabulary(id_list(processor.suppress_tokens))
        return True

    def _begin(self, processor: Any) -> bool:
        self._masked = id_list(processor.begin_suppress_tokens)
        self.masked_step = processor.begin_index - self.prompt_length
        return True

    def _filter(self, processor: Any) -> bool:
        settings = dict(vars(processor))
        usual = settings.pop("filter_value", -math.inf) == -math.inf
        usual &= settings.pop("min_tokens_to_keep", 1) == 1
        return usual and bool(self._call.config.do_sample) and self._set(**settings)

    def _normalization(self, processor: Any) -> bool:
        return self._call.width == 1 or self._set(normalize="after")

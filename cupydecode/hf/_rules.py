"""A ``GenerationConfig`` in this library's terms."""

from __future__ import annotations

import math
from typing import Any

import numpy as np
import torch
import transformers

from .._params import BeamParams, SamplingParams
from ._support import unsupported


class Rules:
    """The parameters of a call's requests, and the options that act at one position only.

    `like` is the first step's logits, which give the vocabulary and the device.
    """

    def __init__(self, config: Any, processors: list[Any], prompt_length: int, like: Any) -> None:
        self._config, self._device = config, like.device
        self.max_length: int = config.max_length
        self.max_new_tokens = self.max_length - prompt_length
        self.vocab_size: int = like.shape[-1]
        self.pad_id = (_ids(config._pad_token_tensor) or [0])[0]
        ends = _ids(config._eos_token_tensor)
        self.end_ids = [end for end in ends if 0 <= end < self.vocab_size]
        # transformers takes a pad id of 0 for none when it pads beams.
        self.beam_pad_id = (self.pad_id or ends[0]) if ends else -1

        bad_words = list(_phrases(processors, transformers.NoBadWordsLogitsProcessor))
        biases = _phrases(processors, transformers.SequenceBiasLogitsProcessor)
        if any(len(phrase) > 1 for phrase in biases):
            raise unsupported("sequence_bias on a sequence of several tokens")
        least = max(config.min_new_tokens or 0, (config.min_length or 0) - prompt_length)
        self._shared = {
            "end_ids": self.end_ids,
            "min_new_tokens": min(least, self.max_new_tokens),
            "logit_bias": {phrase[0]: bias for phrase, bias in biases.items()},
            "repetition_penalty": _option(config, "repetition_penalty", 1.0),
            "no_repeat_ngram_size": max(_option(config, "no_repeat_ngram_size", 0), 0),
            "bad_words": [phrase for phrase in bad_words if len(phrase) > 1],
        }
        # The ids that a step may ban or bias even though they are not in the history.
        self._touched = [phrase[-1] for phrase in [*bad_words, *biases]]
        if self._touched and (largest := max(self._touched)) >= self.vocab_size:
            raise ValueError(
                f"bad_words_ids or sequence_bias has the id {largest}, "
                f"but the model has {self.vocab_size} tokens"
            )
        self._touched += self.end_ids

        # A mask holds any number of single tokens, which `bad_words` does not.
        banned = _ids(config.suppress_tokens) + [word[0] for word in bad_words if len(word) == 1]
        self._mask = self._bitmask(banned)
        self._begin_mask = self._bitmask(banned + _ids(config.begin_suppress_tokens))
        self._first = self._forced("forced_bos_token_id") if prompt_length <= 1 else None
        self._last = self._forced("forced_eos_token_id")
        self._begin = prompt_length + (
            prompt_length <= 1 and config.forced_bos_token_id is not None
        )

    def sampling_params(self, rows: int) -> list[SamplingParams]:
        config = self._config
        if not config.do_sample:
            return [SamplingParams(temperature=0, **self._shared)] * rows
        defaults = {"temperature": 1.0, "top_k": 0, "top_p": 1.0, "min_p": 0.0}
        filters = {name: _option(config, name, default) for name, default in defaults.items()}
        seeds = torch.randint(2**63 - 1, (rows,), device="cpu").tolist()
        return [SamplingParams(seed=seed, **filters, **self._shared) for seed in seeds]

    def beam_params(self) -> BeamParams:
        return BeamParams(
            length_penalty=_option(self._config, "length_penalty", 1.0),
            early_stopping=_option(self._config, "early_stopping", False),
            **self._shared,
        )

    def constrain(self, logits: Any, ids: Any) -> tuple[Any, Any]:
        """The logits and the bitmask for the step that follows `ids`."""
        length = ids.shape[1]
        if length == self.max_length - 1 and self._last is not None:
            self._check_unsuppressed("forced_eos_token_id", self._last, length)
            return _only(logits, self._stand_ins(ids)), None
        if length == 1 and self._first is not None:
            self._check_unsuppressed("forced_bos_token_id", self._first, length)
            self._check_first(ids)
            return _only(logits, ids.new_full((len(ids), 1), self._first)), None
        return logits, self._begin_mask if length == self._begin else self._mask

    def sequences(self, prompts: Any, tokens: Any, lengths: Any, pad_id: int) -> Any:
        """Each prompt and its `lengths` generated `tokens`, padded to the longest."""
        tokens = tokens[:, : int(lengths.max())].clone()
        if self._last is not None and tokens.shape[1] == self.max_new_tokens:
            tokens[:, -1] = self._last  # in place of the stand-ins
        beyond = torch.arange(tokens.shape[1], device=tokens.device) >= lengths[:, None]
        return torch.cat([prompts, tokens.masked_fill(beyond, pad_id).to(prompts.device)], dim=1)

    def _stand_ins(self, ids: Any) -> Any:
        """For each row, an id that no ban or bias touches, to generate instead of the forced one.

        A forced token overrides every ban in transformers, but would not in a step.
        """
        used = torch.zeros((len(ids), self.vocab_size), dtype=torch.uint8, device=ids.device)
        used[:, self._touched] = 2
        return used.scatter_(1, ids, used.gather(1, ids) | 1).argmin(dim=1, keepdim=True)

    def _check_first(self, ids: Any) -> None:
        """Later steps depend on this token, so it cannot have a stand-in."""
        repeats = self._shared["no_repeat_ngram_size"] == 1 and (ids == self._first).any()
        if repeats or self._first in self._touched:
            raise unsupported("a forced_bos_token_id that is also banned, biased or an end id")

    def _check_unsuppressed(self, name: str, token: int, length: int) -> None:
        """transformers suppresses after it forces, which would leave no token at all."""
        if length == self._begin and token in _ids(self._config.begin_suppress_tokens):
            raise unsupported(f"a {name} that is also in begin_suppress_tokens")

    def _forced(self, name: str) -> int | None:
        ids = _ids(getattr(self._config, name))
        if len(ids) > 1:
            raise unsupported(f"several ids in {name}")
        if ids and not 0 <= ids[0] < self.vocab_size:
            raise ValueError(f"{name} is {ids[0]}, but the model has {self.vocab_size} tokens")
        return ids[0] if ids else None

    def _bitmask(self, banned: list[int]) -> Any:
        if not banned:
            return None
        allowed = np.isin(np.arange(-(-self.vocab_size // 32) * 32), banned, invert=True)
        words = np.packbits(allowed, bitorder="little").view(np.int32)
        return torch.from_numpy(words).to(self._device)


def _only(logits: Any, tokens: Any) -> Any:
    """Logits that give each row's one token all of the probability."""
    return torch.full_like(logits, -math.inf).scatter_(1, tokens.to(logits.device), 0.0)


def _option(config: Any, name: str, default: Any) -> Any:
    value = getattr(config, name)
    return default if value is None else value


def _ids(value: Any) -> list[int]:
    return [] if value is None else list(torch.as_tensor(value).reshape(-1).tolist())


def _phrases(processors: list[Any], kind: Any) -> dict[tuple[int, ...], float]:
    """Read from the processor, which has settled the option's format and dropped lone end ids."""
    return next((dict(each.sequence_bias) for each in processors if type(each) is kind), {})

"""The models that are known to replay right, which ``model_types.txt`` lists for each release.

``python -m tests.hf.sweep`` writes that file.
"""

import functools
from pathlib import Path
from typing import Any, NamedTuple

from .call import RELEASE

LIST = Path(__file__).with_suffix(".txt")
ABSENT, FAILED, PASSED = "-", "no", "yes"
_MODELS = "transformers.models."


class Support(NamedTuple):
    """Says what else a type that replays is known to get right."""

    windows: bool  # Its mask hides all that a sliding or chunked layer of its cache drops.
    drafts: bool  # It takes several tokens a row, in rows of different lengths.


class ModelKey(NamedTuple):
    class_name: str
    model_type: str
    decoder_type: str  # This differs from `model_type` only in a composite model.


Release = tuple[int, ...]
Results = dict[ModelKey, Support | None]  # None means that the model failed.


def support(model: Any) -> Support | None:
    """Returns None unless the model is known to replay right."""
    config = model.config
    return _look_up(key_of(type(model), config), config.is_encoder_decoder)


def key_of(cls: type, config: Any) -> ModelKey:
    """A subclass counts as the class of transformers that it extends."""
    names = (each.__name__ for each in cls.__mro__ if each.__module__.startswith(_MODELS))
    return ModelKey(next(names, ""), config.model_type, _decoder_config(config).model_type)


def _decoder_config(config: Any) -> Any:
    """This stands in for `get_text_config`, which is slow and copies some configs."""
    fields = vars(config)
    for name in ("decoder", "decoder_config", "text_config"):
        if hasattr(inner := fields.get(name), "model_type"):
            return _decoder_config(inner)
    return config


@functools.cache
def _look_up(key: ModelKey, has_encoder: bool) -> Support | None:
    return look_up(read(LIST), RELEASE, key, has_encoder)


def look_up(
    swept: dict[Release, Results], release: Release, key: ModelKey, has_encoder: bool
) -> Support | None:
    """A model must have passed on the nearest swept release on each side of `release`."""
    older = max((each for each in swept if each <= release), default=None)
    newer = min((each for each in swept if each >= release), default=older)
    if older is None or newer is None:
        return None
    return common([_in_release(swept[each], key, has_encoder) for each in (older, newer)])


def _in_release(results: Results, key: ModelKey, has_encoder: bool) -> Support | None:
    """A composite model that has never failed may have any decoder that passed on its own."""
    # A decoder that has passed on its own has not run its cross-attention.
    if key in results or has_encoder:
        return results.get(key)

    def alone(kind: str) -> Support | None:
        return common([found for each, found in results.items() if each.model_type == kind])

    limits = [alone(key.decoder_type)]
    for each, found in results.items():
        if (each.class_name, each.model_type) == (key.class_name, key.model_type):
            # The composite loses the window only if its swept decoder had one to lose.
            had_window = (decoder := alone(each.decoder_type)) is None or decoder.windows
            limits.append(found and found._replace(windows=found.windows or not had_window))
    return common(limits) if len(limits) > 1 else None


def common(results: list[Support | None]) -> Support | None:
    """Returns what holds for all of the results, or None if there are none or one has failed."""
    passed = [each for each in results if each]
    if not results or len(passed) < len(results):
        return None
    return Support(all(each.windows for each in passed), all(each.drafts for each in passed))


@functools.cache
def read(path: Path) -> dict[Release, Results]:
    """Reads a table with a row for each key, and a column for each release."""
    lines = path.read_text().splitlines()
    header, *rows = (line.split() for line in lines if not line.startswith("#"))
    swept: dict[Release, Results] = {}
    for column, release in enumerate(header[2:], 2):
        results = swept[tuple(map(int, release.split(".")))] = {}
        for row in (each for each in rows if each[column] != ABSENT):
            types, words = row[1].split("/"), row[column].split(",")
            found = Support("windows" in words, "drafts" in words) if PASSED in words else None
            results[ModelKey(row[0], types[0], types[-1])] = found
    return swept

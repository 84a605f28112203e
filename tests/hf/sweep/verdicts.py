"""Decides what the list says of a class, from a comparison of each of its variants."""

import collections
import contextlib
import traceback
from pathlib import Path
from typing import Any, NamedTuple

import pytest

from ...support.tiny_models import class_and_config, tiny_model, with_variants
from ..compare import _replay
from ..stand_in import list_captures
from .comparison import Comparison, Mismatch, Refused

model_types = _replay.model_types
Support = model_types.Support


class Verdict(NamedTuple):
    support: Any  # This is None if the model may not replay.
    notes: list[str]  # These say why it may not, or why it lacks a flag.


def names_by_key(class_name):
    """Groups the class's variants by the row of the list that they share."""
    groups = collections.defaultdict(list)
    for name in with_variants(class_name):
        groups[model_types.key_of(*class_and_config(name))].append(name)
    return groups


def judge_class(class_name, device):
    """Returns a verdict for each key. Every variant must pass, or be refused in advance."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(model_types, "support", lambda model: Support(True, True))
        captures = list_captures(patch, device, taped=True)
        groups = names_by_key(class_name)
        return {key: _judge_group(names, device, captures) for key, names in groups.items()}


def _judge_group(names, device, captures):
    found, notes = [], []
    for name in names:
        try:
            found.append(_judge(name, device, captures, notes))
        except Exception as error:
            notes.append(f"{name}: {cause(error)}")
            if not (found and isinstance(error, Refused)):
                return Verdict(None, notes[-1:])
    # A variant for which the library declines drafts counts neither for nor against them.
    drafts = {each.drafts for each in found} - {None} == {True}
    return Verdict(model_types.common(found)._replace(drafts=drafts), notes)


def _judge(name, device, captures, notes):
    comparison = Comparison(tiny_model(name, device), captures)
    windows = any(comparison.sliding)
    try:
        _check(comparison)
    except Exception as error:
        # Without the flag, the library refuses only a window that it can see in the cache.
        if not windows:
            raise
        comparison = _without_window(name, device, captures, error)
        _check(comparison)
        windows = False
        notes.append(f"{name}, with a window: {cause(error)}")
    if windows and all(comparison.sliding):
        # A checkpoint may also have layers without a window, if the class allows that.
        with contextlib.suppress(_NeedsWindow):
            _without_window(name, device, captures, _NeedsWindow()).check_greedy()
    try:
        return Support(windows, comparison.check_drafts())
    except Exception as error:
        notes.append(f"{name}, with drafts: {cause(error)}")
        return Support(windows, False)


class _NeedsWindow(Exception):
    """The class does not work without a window."""


def _without_window(name, device, captures, otherwise):
    """Raises `otherwise` if the class needs its window."""
    with contextlib.suppress(Exception):
        comparison = Comparison(tiny_model(name, device, windows=False), captures)
        if not any(comparison.sliding):
            return comparison
    raise otherwise


def _check(comparison):
    comparison.check_greedy()
    comparison.check_context_matters()
    comparison.check_reuse()
    comparison.check_short_prompts()
    comparison.check_beams()
    comparison.check_modules_stay_the_same()


def cause(error):
    """Describes the error in one line. One that is not the comparison's own gets its place."""
    text = " ".join(str(error).split())[:200]
    if isinstance(error, (Mismatch, Refused)):
        return text
    frames = traceback.extract_tb(error.__traceback__)
    place = ([each for each in frames if "models" in Path(each.filename).parts] or frames)[-1]
    return f"{type(error).__name__} at {Path(place.filename).name}:{place.lineno}: {text}"

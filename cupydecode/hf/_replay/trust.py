"""Tells whether the user has vouched for a model's code, by passing `trust=True` to `enable`."""

from typing import Any

from . import model_types
from .snapshot import DISPATCHER

_UNKNOWN_TYPE = model_types.Support(windows=True, drafts=False)


def is_vouched_for(model: Any) -> bool:
    dispatcher = vars(model).get(DISPATCHER)
    return bool(dispatcher and dispatcher.pool.settings.trust)


def support(model: Any) -> model_types.Support | None:
    """Returns None unless the model's type is known to replay right, or is vouched for."""
    return model_types.support(model) or (_UNKNOWN_TYPE if is_vouched_for(model) else None)

"""The definition of `BeamHypotheses.init`."""

from collections.abc import Mapping
from typing import Any

from numpy.typing import NDArray


def reset_hypotheses(fields: Mapping[str, NDArray[Any]], end_id: int) -> None:
    for name, field in fields.items():
        field[...] = end_id if name == "output_ids_tgt" else 0

"""Why a call runs without a graph."""

from __future__ import annotations

NO_REMEDY = "The output is the same, and nothing needs to be done"


class Obstacle(Exception):
    """Keeps a call from replaying. `cause` can follow "because", and `remedy` is a sentence."""

    def __init__(self, cause: str, remedy: str = NO_REMEDY) -> None:
        super().__init__(cause, remedy)

    def __str__(self) -> str:
        return "{}. {}.".format(*self.args)

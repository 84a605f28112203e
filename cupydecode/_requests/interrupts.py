"""Ctrl-C can fall between any two statements, and must not leave a request half changed."""

from __future__ import annotations

from collections.abc import Callable


def wholly(change: Callable[[], None]) -> None:
    """Make a change that gives the same state however often it is begun. An interrupt waits."""
    try:
        change()
    except Exception:
        raise
    except BaseException:
        change()
        raise

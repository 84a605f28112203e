"""Ctrl-C can fall between any two statements, and must not leave a request half changed."""

from collections.abc import Callable


def rerun_if_interrupted(change: Callable[[], None]) -> None:
    """Runs `change`. If Ctrl-C interrupts it, runs it again from the start before raising.

    `change` must end in the same state however often it was begun.
    """
    try:
        change()
    except Exception:
        raise
    except BaseException:
        change()
        raise

"""Check and pack a launch once for each form of its arguments."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Sequence
from typing import TypeVar

from .kernel import Launch
from .views import View

T = TypeVar("T")
_MOST_PLANS = 1024


class Plans(dict[Hashable, T]):
    """Plans by what they depend on, as in `plans.get(key) or plans.keep(key, make_plan())`."""

    def keep(self, key: Hashable, plan: T) -> T:
        if len(self) >= _MOST_PLANS:
            self.clear()  # tracking which were used last would cost every call
        self[key] = plan
        return plan


def planned(plan: Callable[..., Sequence[Launch]]) -> Callable[..., None]:
    """A function of arrays or None that queues `plan`'s launches, planning once for each form.

    `plan` gets the arrays at address 0, and its launches vary in the address of each.
    """
    plans: Plans[Sequence[Launch]] = Plans()

    def run(*arrays: View | None) -> None:
        key = tuple([each and each.form for each in arrays])
        launches = plans.get(key) or plans.keep(key, plan(*[a and a.at_zero() for a in arrays]))
        pointers = [each.pointer if each else 0 for each in arrays]
        for launch in launches:
            launch(*pointers)

    return run

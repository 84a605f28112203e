"""The measurements of a run, and how they compare with their targets and with other libraries."""

from __future__ import annotations

from dataclasses import dataclass, field


@dataclass(frozen=True)
class Outcome:
    """One measurement: microseconds per call, or the error that prevented it."""

    micros: float | None = None
    eager: bool = False  # If true, it could not be captured, so the time includes launch gaps.
    error: str | None = None
    back_to_back: float | None = None  # the time with no ordinary kernel between the calls


@dataclass(frozen=True)
class Cell:
    """cupydecode's time for one case, and the times that it is compared with.

    The yardstick is a simple operation that targets are multiples of, such as one read of the
    logits. A peer is another library, and a route is one of its ways to do the job.
    """

    row: str
    column: str
    ours: Outcome
    yardstick: Outcome | None = None
    target: float | None = None  # the largest `ratio` allowed, back to back if that was timed
    peers: dict[str, dict[str, Outcome]] = field(default_factory=dict)  # by library, then route
    baseline: Outcome | None = None  # another version of cupydecode

    @property
    def back_to_back(self) -> Cell | None:
        if self.ours.back_to_back is None:
            return None
        ours, yardstick, baseline = (
            each and Outcome(each.back_to_back)
            for each in (self.ours, self.yardstick, self.baseline)
        )
        return Cell(self.row, self.column, ours, yardstick, self.target, baseline=baseline)

    @property
    def ratio(self) -> float | None:
        if self.ours.micros and self.yardstick and self.yardstick.micros:
            return self.ours.micros / self.yardstick.micros
        return None

    @property
    def misses(self) -> bool:
        return bool(self.ratio and self.target and self.ratio > self.target)

    @property
    def loses(self) -> bool:
        best = self.fastest()
        return bool(best and self.ours.micros and best[2].micros < self.ours.micros)

    def fastest(self, library: str | None = None) -> tuple[str, str, Outcome] | None:
        """The library, route and outcome of the quickest peer that worked."""
        timed = [
            (name, route, outcome)
            for name, routes in self.peers.items()
            for route, outcome in routes.items()
            if outcome.micros and library in (None, name)
        ]
        return min(timed, key=lambda each: each[2].micros, default=None)


@dataclass
class Table:
    title: str
    note: str
    cells: list[Cell] = field(default_factory=list)
    as_speedup: bool = False  # whether to show yardstick / ours instead of ours / yardstick
    every_peer: bool = False  # whether to show every library, or only the fastest
    error: str | None = None  # the exception that stopped the section early

    @property
    def rows(self) -> dict[str, dict[str, Cell]]:
        rows: dict[str, dict[str, Cell]] = {}
        for cell in self.cells:
            rows.setdefault(cell.row, {})[cell.column] = cell
        return rows

    @property
    def failed(self) -> bool:
        """Whether cupydecode or a yardstick failed or could not be captured. Peers may fail."""
        own = [each for cell in self.cells for each in (cell.ours, cell.yardstick) if each]
        return bool(self.error) or any(each.error or each.eager for each in own)

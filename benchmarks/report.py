"""Results as Markdown."""

from __future__ import annotations

from collections.abc import Iterable

from .results import Cell, Outcome, Table

_LEGEND = (
    "Times are microseconds per call, measured between two ordinary kernels unless the row says "
    "back to back. A cell reads `ours / yardstick = ratio (target) [baseline]`. The yardstick is "
    "what the table compares with, and the baseline is the checkout given to `--baseline`. "
    "**MISS** is outside its target, **LOSES** is slower than another library, and `eager` could "
    "not be captured in a graph."
)


def markdown(setup: str, tables: Iterable[Table]) -> str:
    return "\n\n".join(["# Benchmark results", setup, _LEGEND, *map(_section, tables)]) + "\n"


def cell_text(cell: Cell, as_speedup: bool = False) -> str:
    text = _time(cell.ours)
    target = None if cell.back_to_back else cell.target
    if cell.yardstick:
        text += f" / {_time(cell.yardstick)}"
    if cell.ratio and as_speedup:
        text += f" = {1 / cell.ratio:.1f}x faster"
        text += f" ({1 / target:g})" if target else ""
    elif cell.ratio:
        text += f" = {cell.ratio:.2f}"
        text += f" ({target:g})" if target else ""
    if cell.baseline and cell.baseline.micros:
        text += f" [{_time(cell.baseline)}]"
    return text + " **MISS**" * bool(target and cell.misses) + " **LOSES**" * cell.loses


def _section(table: Table) -> str:
    columns = list(dict.fromkeys(cell.column for cell in table.cells))
    routes: list[str] = []  # Their names are long, so they are listed as footnotes.
    lines = [["", *columns], ["---"] * (1 + len(columns))]
    for name, row in table.rows.items():
        cells = [row.get(column) for column in columns]
        back_to_back = [cell and cell.back_to_back for cell in cells]
        for label, shown in (name, cells), ("↳ back to back", back_to_back):
            if any(shown):
                lines.append([label, *(cell_text(c, table.as_speedup) if c else "" for c in shown)])
        libraries = dict.fromkeys(
            library if table.every_peer else None
            for cell in row.values()
            for library, tried in cell.peers.items()
            if tried
        )
        for library in libraries:
            texts = (_peer_text(c, library, routes) if c and c.peers else "" for c in cells)
            lines.append([f"↳ {library or 'fastest other library'}", *texts])
    parts = [
        f"## {table.title}",
        table.note,
        "\n".join(f"| {' | '.join(line)} |" for line in lines),
        "\n".join(f"- [{number}] `{route}`" for number, route in enumerate(routes, 1)),
        "\n".join(_failures(table)),
    ]
    return "\n\n".join(filter(None, parts))


def _time(outcome: Outcome) -> str:
    if outcome.micros is None:
        return "**FAILED**"
    return f"{outcome.micros:.{1 if outcome.micros < 100 else 0}f}" + " eager" * outcome.eager


def _peer_text(cell: Cell, library: str | None, routes: list[str]) -> str:
    best = cell.fastest(library)
    if best is None:
        return "failed"
    name, route, outcome = best
    text = _time(outcome) if library else f"{_time(outcome)} {name}"
    if len(cell.peers[name]) > 1:
        if route not in routes:
            routes.append(route)
        text += f" [{routes.index(route) + 1}]"
    return text


def _failures(table: Table) -> list[str]:
    """One line for each failing call and error, however many cells share them."""
    places: dict[tuple[str, str], list[str]] = {}
    for cell in table.cells:
        outcomes = {"cupydecode": cell.ours, "the yardstick": cell.yardstick}
        for library, routes in cell.peers.items():
            outcomes |= {f"{library} `{route}`": outcome for route, outcome in routes.items()}
        for name, outcome in outcomes.items():
            if outcome and outcome.error:
                places.setdefault((name, outcome.error), []).append(f"{cell.row}, {cell.column}")
    lines = [
        f"- Failed: {name} at {first}{f' and {len(rest)} more' if rest else ''}: {error}"
        for (name, error), (first, *rest) in places.items()
    ]
    return lines + ([f"- **Cut short**: {table.error}"] if table.error else [])

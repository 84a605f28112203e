"""A `Decoder`'s slots as a table, for a terminal and for Jupyter."""

import html
import operator
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from .._constants import Finish, Status
from .._runtime import View
from .results import REASONS
from .token_bytes import TokenTable

_MOST_ROWS = 16
_LAST_TOKENS = 64  # How many of a slot's last ids are read.
_OUTPUT_WIDTH = 60  # In characters.
_HEADINGS = "slot", "state", "prompt", "generated", "output"
_ALIGNMENTS = "right", "left", "right", "right", "left"
_STATES = [reason or finish.name.lower() for finish, reason in zip(Finish, REASONS, strict=True)]


class SlotTable(NamedTuple):
    title: str
    rows: list[tuple[str, ...]]
    summary: str

    def as_text(self) -> str:
        rows = [_HEADINGS, *self.rows] if self.rows else []
        widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
        pads = [str.rjust if side == "right" else str.ljust for side in _ALIGNMENTS]
        lines = ["  ".join(map(operator.call, pads, row, widths)).rstrip() for row in rows]
        return "\n".join([self.title, *lines, self.summary])

    def as_html(self) -> str:
        rows = "".join(_html_row("td", row) for row in self.rows)
        table = f"<table><thead>{_html_row('th', _HEADINGS)}</thead><tbody>{rows}</tbody></table>"
        # These classes keep MathJax 2 and 3 from typesetting text such as "$x$".
        return (
            f'<div class="tex2jax_ignore mathjax_ignore"><p>{_code(self.title)}</p>'
            f"{table if rows else ''}<p>{self.summary}</p></div>"
        )


def slot_table(title: str, arrays: dict[str, View], token_bytes: TokenTable | None) -> SlotTable:
    """The first slots that are in use. It reads the device at most five times, whatever B is."""
    if arrays["finish"].place.capturing():
        return SlotTable(title, [], "The slots cannot be read during CUDA graph capture.")
    finish = arrays["finish"].values()
    used = np.flatnonzero(finish != Finish.IDLE)
    summary = f"Slots: {_count_states(finish)}."
    if not used.size:
        return SlotTable(title, [], summary)
    if used.size > _MOST_ROWS:
        summary += f" The table has the first {_MOST_ROWS} that are not idle."

    slots, names = used[:_MOST_ROWS], ("status", "prompt_lengths", "lengths")
    statuses, prompt_lengths, lengths = (arrays[name].values()[slots] for name in names)
    rows: list[tuple[str, ...]] = []
    for row, ids in enumerate(_last_ids(arrays["tokens"], slots, lengths)):
        slot, is_whole = slots[row], len(ids) == lengths[row]
        state = f"error: {Status(statuses[row]).name}" if statuses[row] else _STATES[finish[slot]]
        output = _as_text(ids, is_whole, token_bytes) if token_bytes else _as_ids(ids, is_whole)
        rows.append((str(slot), state, str(prompt_lengths[row]), str(lengths[row]), output))
    return SlotTable(title, rows, summary)


def _count_states(finish: NDArray[Any]) -> str:
    """Such as "2 running, 1 ended, 5 idle"."""
    names = {Finish.RUNNING: "running", Finish.ERROR: "failed", Finish.IDLE: "idle"}
    counts = dict.fromkeys(["running", "ended", "failed", "idle"], 0)
    for each in Finish:
        counts[names.get(each, "ended")] += int(np.count_nonzero(finish == each))
    return ", ".join(f"{count:,} {name}" for name, count in counts.items() if count)


def _last_ids(tokens: View, slots: NDArray[Any], lengths: NDArray[Any]) -> list[list[int]]:
    """The end of each slot's output. It is gathered on the device, and read in one copy."""
    place, columns = tokens.place, lengths[:, None] + np.arange(-_LAST_TOKENS, 0)
    cells = place.upload(slots[:, None] * tokens.shape[1] + columns.clip(0))
    in_context = getattr(place, "in_context", operator.call)  # The device may not be current.
    ids = place.download(in_context(tokens.array.take, cells))
    return [row[exists].tolist() for row, exists in zip(ids, columns >= 0, strict=True)]


def _as_ids(ids: list[int], is_whole: bool) -> str:
    while len(str(ids)) > _OUTPUT_WIDTH:
        ids, is_whole = ids[1:], False
    return str(ids) if is_whole else f"[..., {str(ids)[1:]}"


def _as_text(ids: list[int], is_whole: bool, token_bytes: TokenTable) -> str:
    """The text as a Python string, whose quotes and escapes show spaces and control characters."""
    text = b"".join(token_bytes.with_special[token] for token in ids).decode(errors="replace")
    if not is_whole:  # The first id may begin inside a character.
        text = text.lstrip("\N{REPLACEMENT CHARACTER}")
    shown = text[-_OUTPUT_WIDTH:]
    while len(repr(shown)) > _OUTPUT_WIDTH:
        shown = shown[1:]
    return repr(shown) if is_whole and shown == text else f"...{shown!r}"


def _html_row(tag: str, row: tuple[str, ...]) -> str:
    cells = *row[:-1], _code(row[-1]) if tag == "td" else row[-1]
    pairs = zip(_ALIGNMENTS, cells, strict=True)
    inner = "".join(f'<{tag} style="text-align: {side}">{cell}</{tag}>' for side, cell in pairs)
    return f"<tr>{inner}</tr>"


def _code(text: str) -> str:
    escaped = html.escape(text).replace("$", "&#36;")
    return f'<code style="white-space: pre">{escaped}</code>'

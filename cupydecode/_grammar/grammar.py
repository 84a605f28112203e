"""The public `Grammar`, which is checked when it is built."""

import functools
import json
import re
import reprlib
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any, Literal, Self

from . import schema as json_schema
from .parsers import llguidance
from .vocabulary import Vocabulary

# These are the most bytes of each kind's source.
_MAX_BYTES = {"json": 2**20, "choice": 2**20, "regex": json_schema.MAX_PATTERN_BYTES, "lark": 2**16}
_MAX_MESSAGE = 1000  # llguidance quotes whole lines, however long they are.
# llguidance quotes the Lark source that we made, which is of no use for the other kinds.
_LARK_CONTEXT = re.compile(
    r"^at \d+\(\d+\): (failed to compile JSON schema: )?|\n +\d+ \| .*", re.S
)


@dataclass(frozen=True, repr=False)
class Grammar:
    """The texts that a request may generate. Build one with `json`, `regex`, `choice` or `lark`.

    It needs the ``grammar`` extra. It is immutable, can be pickled, and serves any number of
    requests and vocabularies. One that is malformed or cannot be enforced raises ValueError.
    """

    kind: Literal["json", "regex", "choice", "lark"]
    source: str  # A schema and a list of options are held as JSON.
    lenient: bool = False

    @classmethod
    def json(cls, schema: Any = None, *, lenient: bool = False) -> Self:
        """JSON that a schema accepts, with an object's properties in the schema's order.

        Parameters
        ----------
        schema : dict, JSON text or pydantic model, optional
            The default is any object.
        lenient : bool
            Ignore the keywords that cannot be enforced, such as ``not``, and do not raise.
        """
        return cls("json", json_schema.as_text(schema), bool(lenient))

    @classmethod
    def regex(cls, pattern: str) -> Self:
        """Text that matches `pattern` as a whole. There is no look-around or back-reference."""
        return cls("regex", _text(pattern, "pattern"))

    @classmethod
    def choice(cls, options: Iterable[str]) -> Self:
        """Exactly one of these strings."""
        if not isinstance(options, Iterable) or isinstance(options, (str, bytes, Mapping)):
            raise TypeError(f"options must be a list of strings, got {type(options).__name__}")
        strings = [_text(each, f"options[{index}]") for index, each in enumerate(options)]
        if not strings:
            raise ValueError("options is empty; a choice needs at least one string")
        return cls("choice", json.dumps(strings, ensure_ascii=False))

    @classmethod
    def lark(cls, text: str) -> Self:
        """Text that the rule ``start`` derives, in llguidance's dialect of Lark."""
        return cls("lark", _text(text, "text"))

    def __post_init__(self) -> None:
        llguidance()
        if (size := len(self.source.encode())) > (most := _MAX_BYTES[self.kind]):
            raise ValueError(f"Grammar.{self.kind} takes up to {most} bytes, got {size}")
        if self.kind == "json":
            schema = json.loads(self.source)
            json_schema.check_limits(schema)
            json_schema.check_not_wrapped(schema)
        elif self.kind == "lark":
            json_schema.check_limits_in_lark(self.source)
        if not (fault := _fault_in(self._lark)):
            return
        cause, half = fault.partition("<backtrace>")[0].strip(), _MAX_MESSAGE // 2
        if len(cause) > _MAX_MESSAGE:
            cause = f"{cause[:half]} ... {cause[-half:]}"
        if self.kind == "json":
            path = json_schema.locate(self.source, self.lenient, lambda s: _fault_in(s) == fault)
            raise ValueError(f"Grammar.json at {path}: {json_schema.with_advice(cause)}")
        raise ValueError(f"Grammar.{self.kind}: {cause}")

    def __getstate__(self) -> dict[str, Any]:
        return {"kind": self.kind, "source": self.source, "lenient": self.lenient}

    def __repr__(self) -> str:
        short = reprlib.Repr()
        short.maxstring = 80
        source = json.loads(self.source) if self.kind == "choice" else self.source
        return f"Grammar.{self.kind}({short.repr(source)}{', lenient=True' * self.lenient})"

    @functools.cached_property
    def _lark(self) -> str:
        """llguidance takes every kind as Lark."""
        match self.kind:
            case "json":
                return json_schema.as_lark(json.loads(self.source), self.lenient)
            case "regex":
                return f"start: /{llguidance().regex_to_lark(self.source, 'd') or '()'}/"
            case "choice":
                options = [json.dumps(each) for each in json.loads(self.source)]
                return f"start: OPTION\nOPTION: {' | '.join(options)}"
        return self.source


def _text(value: Any, name: str) -> str:
    if not isinstance(value, str):
        raise TypeError(f"{name} must be a string, got {type(value).__name__}")
    return str.__str__(value)  # This is a str enum's value.


@functools.cache
def _single_bytes() -> Vocabulary:
    return Vocabulary([bytes([byte]) for byte in range(256)])


def _fault_in(lark: str) -> str:
    """Says why a grammar cannot be used, if it cannot. It tries a first byte and a rollback."""
    try:
        parser = _single_bytes().parsers(lark).compile()
    except ValueError as error:
        is_ours = lark.startswith(("start: %json", "start: /", "start: OPTION"))
        return (_LARK_CONTEXT.sub("", str(error)) if is_ours else str(error)).strip()
    allowed = int.from_bytes(parser.compute_bitmask()[:32], "little")
    if parser.is_error():
        is_empty = "NoExtension" in parser.stop_reason() + parser.get_error()
        return "no text matches it" if is_empty else str(parser.get_error())
    if not (allowed or parser.is_accepting()):
        return "no text matches it"
    if allowed and parser.consume_token(allowed.bit_length() - 1) and not parser.rollback(1):
        return "a rule's stop= and max_tokens= are not supported; suffix= and lazy are"
    return ""

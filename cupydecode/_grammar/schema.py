"""Reads a JSON schema, checks its size, and finds the part of it that llguidance refuses."""

import json
from collections.abc import Callable, Iterator, Mapping
from typing import Any

MAX_DEPTH = 100  # This counts the objects and arrays of the schema's own JSON.
MAX_PROPERTIES = 2000  # The time to compile an object grows with the square of their number.
_WHITESPACE = r"[\x20\x0A\x0D\x09]{1,20}"  # With no bound, a model could write spaces for ever.
_SCHEMAS_BY_NAME = "properties", "patternProperties", "$defs", "definitions"
_SCHEMAS = "items", "prefixItems", "additionalItems", "additionalProperties"
_SCHEMAS_TO_COMBINE = "anyOf", "oneOf", "allOf"
_TOO_DEEP = f"a schema may nest {MAX_DEPTH} objects and arrays, and this one is deeper"
_IGNORABLE = "Unimplemented keys", "Unknown format", "oneOf constraints"


def as_text(schema: Any) -> str:
    if schema is None:
        schema = {"type": "object"}
    elif hasattr(schema, "model_json_schema"):
        schema = schema.model_json_schema()
    try:
        if isinstance(schema, (str, bytes)):
            schema = json.loads(schema)
        if isinstance(schema, (Mapping, bool)):
            plain = schema if isinstance(schema, bool) else dict(schema)
            return json.dumps(plain, ensure_ascii=False, allow_nan=False, separators=(",", ":"))
    except RecursionError:
        raise ValueError(_TOO_DEEP) from None
    except (TypeError, ValueError) as error:
        raise ValueError(f"schema is not valid JSON: {error}") from None
    raise TypeError(
        "schema must be a dict, the JSON text of one, or a pydantic model; "
        f"got {type(schema).__name__}"
    )


def check_limits(text: str) -> None:
    level = [json.loads(text)]
    for _ in range(MAX_DEPTH + 1):
        objects = [each for each in level if isinstance(each, dict)]
        arrays = [each for each in level if isinstance(each, list)]
        if not (objects or arrays):
            return
        for each in objects:
            if isinstance(names := each.get("properties"), dict) and len(names) > MAX_PROPERTIES:
                raise ValueError(
                    f"an object may have {MAX_PROPERTIES} properties, got {len(names)}"
                )
        level = [value for each in (*map(dict.values, objects), *arrays) for value in each]
    raise ValueError(_TOO_DEEP)


def as_lark(schema: Any, lenient: bool) -> str:
    if isinstance(schema, bool):
        schema = {"allOf": [schema]}
    options = {"whitespace_pattern": _WHITESPACE, "lenient": lenient}
    if isinstance(own := schema.get("x-guidance"), dict):
        if own.get("whitespace_flexible") is False:
            del options["whitespace_pattern"]
        options |= own
    return f"start: %json {json.dumps(schema | {'x-guidance': options})}"


def with_advice(fault: str) -> str:
    if not fault.startswith(_IGNORABLE):
        return fault
    cause = fault.partition(". Enable")[0].replace("Unimplemented keys:", "cannot enforce")
    return f"{cause}. With lenient=True it is not enforced."


def locate(text: str, lenient: bool, has_fault: Callable[[str], bool]) -> str:
    """Returns the JSON pointer of the innermost part whose Lark has the same fault as the whole."""
    # A part is compiled alone, where its references would lead nowhere.
    schema, path = json.loads(text, object_hook=_without_reference), "#"
    while found := next(
        (each for each in _parts(schema) if has_fault(as_lark(each[1], lenient))), None
    ):
        path, schema = f"{path}/{found[0]}", found[1]
    return path


def _without_reference(fields: dict[str, Any]) -> dict[str, Any]:
    return {k: value for k, value in fields.items() if k != "$ref" or not isinstance(value, str)}


def _parts(schema: Any) -> Iterator[tuple[str, dict[str, Any]]]:
    """Yields the schemas that this one holds directly, each after its relative pointer."""
    for keyword, value in schema.items() if isinstance(schema, dict) else ():
        parts: dict[str, Any] = {}
        if keyword in _SCHEMAS_BY_NAME and isinstance(value, dict):
            parts = {f"/{k.replace('~', '~0').replace('/', '~1')}": v for k, v in value.items()}
        elif keyword in _SCHEMAS + _SCHEMAS_TO_COMBINE:
            is_list = isinstance(value, list)
            parts = {f"/{n}": part for n, part in enumerate(value)} if is_list else {"": value}
        yield from ((keyword + k, part) for k, part in parts.items() if isinstance(part, dict))

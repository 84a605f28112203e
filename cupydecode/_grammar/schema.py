"""Reads a JSON schema, checks its size, and finds the part of it that llguidance refuses."""

import json
import math
import re
import time
from collections.abc import Callable, Iterator, Mapping
from typing import Any, TypeGuard

MAX_DEPTH = 100  # This counts the objects and arrays of the schema's own JSON.
MAX_PROPERTIES = 10_000  # This counts those of all objects.
MAX_PATTERN_BYTES = 2**14
# The time to compile each of these grows with the square of its length, or faster.
_MOST_ENTRIES = {"properties": 2000, "required": 2000, "oneOf": 2000, "patternProperties": 50}
_MOST_ENTRIES |= {"const": 2000, "pattern": MAX_PATTERN_BYTES}
_SECONDS_TO_LOCATE = 2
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


def check_not_wrapped(fields: Any) -> None:
    """An API's request holds its schema under a key. Read as a schema, it would allow any JSON."""
    for key in ("schema", "json_schema", "parameters", "input_schema", "function"):
        is_inside = isinstance(fields, dict) and isinstance(fields.get(key), dict)
        if is_inside and fields.keys().isdisjoint(
            ("properties", "items", "$ref", *_SCHEMAS_TO_COMBINE)
        ):
            raise ValueError(f'this holds a schema but is not one: pass what its "{key}" holds')


def check_limits(schema: Any) -> None:
    level, properties = [schema], 0
    for _ in range(MAX_DEPTH + 1):
        objects = [each for each in level if isinstance(each, dict)]
        arrays = [each for each in level if isinstance(each, list)]
        if not (objects or arrays):
            return
        for each in objects:
            sizes = {k: len(v) for k, v in each.items() if isinstance(v, (dict, list))}
            if isinstance(pattern := each.get("pattern"), str):
                sizes["pattern"] = len(pattern.encode())
            for keyword, size in sizes.items():
                if size > (most := _MOST_ENTRIES.get(keyword, size)):
                    raise ValueError(f'a schema\'s "{keyword}" may be {most} long, got {size}')
            properties += max(sizes.get("properties", 0), sizes.get("required", 0))
        if properties > MAX_PROPERTIES:
            raise ValueError(f"a schema may have {MAX_PROPERTIES} properties in all")
        level = [value for each in (*map(dict.values, objects), *arrays) for value in each]
    raise ValueError(_TOO_DEEP)


def check_limits_in_lark(lark: str) -> None:
    """Checks the schema that follows each ``%json``."""
    for mark in re.finditer(r"%json\s*(?=\{)", lark):
        try:
            schema, _ = json.JSONDecoder().raw_decode(lark, mark.end())
        except RecursionError:
            raise ValueError(_TOO_DEEP) from None
        except ValueError:  # It is in a string or a comment, or llguidance will say what is wrong.
            continue
        check_limits(schema)


def as_lark(schema: Any, lenient: bool) -> str:
    if isinstance(schema, bool):
        schema = {"allOf": [schema]}
    _adapt(schema)
    options = {"whitespace_pattern": _WHITESPACE, "lenient": lenient}
    if isinstance(own := schema.get("x-guidance"), dict):
        if own.get("whitespace_flexible") is False:
            del options["whitespace_pattern"]
        options |= own
    return f"start: %json {json.dumps(schema | {'x-guidance': options})}"


def _adapt(schema: dict[str, Any]) -> None:
    """Rewrites, in place, the parts that llguidance would get wrong or refuse."""
    for _, part in _parts(schema):
        _adapt(part)
    # Pydantic needs a union's tag, but does not call it required if it has a default.
    union, required = schema.get("discriminator"), schema.get("required", [])
    tag = union.get("propertyName") if isinstance(union, dict) and "oneOf" in schema else None
    if isinstance(tag, str) and isinstance(required, list) and tag not in required:
        schema["required"] = [*required, tag]
    _nudge_bound(schema, "exclusiveMinimum", ("maximum", "exclusiveMaximum"), 1)
    _nudge_bound(schema, "exclusiveMaximum", ("minimum", "exclusiveMinimum"), -1)


def _nudge_bound(schema: dict[str, Any], name: str, opposites: tuple[str, str], sign: int) -> None:
    """Moves an exclusive bound a little, since llguidance allows 0 in a range like (0, 0.5]."""
    if not (_is_small_number(bound := schema.get(name)) and bound % 1 == 0 and sign * bound >= 0):
        return
    for end in filter(_is_small_number, map(schema.get, opposites)):
        if 0 < (width := sign * (end - bound)) < 1:
            tiny = sign * 10.0 ** (math.floor(math.log10(width)) - 15)
            schema[name] = math.nextafter(bound, end) if bound else tiny


def _is_small_number(value: Any) -> TypeGuard[float]:
    return type(value) in (int, float) and abs(value) < 2**52


def with_advice(fault: str) -> str:
    if not fault.startswith(_IGNORABLE):
        return fault
    cause = fault.partition(". Enable")[0].replace("Unimplemented keys:", "cannot enforce")
    return f"{cause}. With lenient=True it is not enforced."


def locate(text: str, lenient: bool, has_fault: Callable[[str], bool]) -> str:
    """Returns the JSON pointer of the innermost part whose Lark has the same fault as the whole.

    In a huge schema it may give up early, at a part that holds that one.
    """
    # A part is compiled alone, where its references would lead nowhere.
    schema, path = json.loads(text, object_hook=_without_reference), "#"
    parts, deadline = _parts(schema), time.monotonic() + _SECONDS_TO_LOCATE
    while (part := next(parts, None)) and time.monotonic() < deadline:
        if has_fault(as_lark(part[1], lenient)):
            path, parts = f"{path}/{part[0]}", _parts(part[1])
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

"""Pack Python values into the structs that kernels/ declares.

The declaration in the CUDA source is the only one. Fields are matched by name and checked by type,
so a wrapper that disagrees with its kernel raises instead of launching.
"""

from __future__ import annotations

import functools
import operator
import re
import struct
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

from .sources import all_sources
from .views import View

ROW_AXES = 3

# The C type of each size, for kernels that only move bytes.
WORDS = {1: "u8", 2: "u16", 4: "u32", 8: "u64", 16: "uint4"}

# C type: (struct format, dtype)
_SCALARS = {
    "bool": ("?", "bool"),
    "int": ("i", "int32"),
    "u32": ("I", "uint32"),
    "i64": ("q", "int64"),
    "u64": ("Q", "uint64"),
    "float": ("f", "float32"),
    "double": ("d", "float64"),
}
_ARRAY = struct.Struct(f"P{ROW_AXES}qqii")


class Packed(NamedTuple):
    """A struct's bytes, ready to be a field of another or to be copied to the device."""

    type: str
    data: bytes


NO_ARRAY = Packed("Array", bytes(_ARRAY.size))


def pack_array(view: View, row_strides: tuple[int, ...], step: int, offset: int = 0) -> Packed:
    """An `Array` (kernels/core/array.cuh) with these strides over its row axes, innermost first."""
    kind = "B" if view.dtype == "bfloat16" else view.kind
    strides = (*row_strides, 0, 0, 0)[:ROW_AXES]
    return Packed(
        "Array", _ARRAY.pack(view.pointer + offset, *strides, step, view.itemsize, ord(kind))
    )


def pack(type_name: str, /, **fields: Any) -> Packed:
    """Pack `struct type_name`. Each field must be given.

    A number takes a number. A pointer takes None or a contiguous GPU View of its dtype; a pointer
    to a struct takes one of uint8. An `Array` takes None, a 1-D or 2-D GPU View, or an item from
    `row_batches`. Another struct takes its `Packed`.
    """
    return Packed(type_name, layout(type_name).pack(fields))


def size_of(type_name: str) -> int:
    return layout(type_name).size


class Layout:
    def __init__(self, name: str) -> None:
        self.name = name
        self.alignment = 1
        self._checks: list[tuple[int, Callable[[Any], Any]]] = []  # by the field's index
        self._members: dict[str, tuple[int, str]] = {}  # offset and C type
        codes = "="
        for field, c_type in _declared_fields(name):
            code, alignment, convert = _field(c_type, f"{name}.{field}")
            codes += f"{-struct.calcsize(codes) % alignment}x{code}"
            self._members[field] = struct.calcsize(codes) - struct.calcsize(f"={code}"), c_type
            self.alignment = max(self.alignment, alignment)
            if convert:
                self._checks.append((len(self._members) - 1, convert))
        self._struct = struct.Struct(f"{codes}{-struct.calcsize(codes) % self.alignment}x")
        self.size = self._struct.size
        self._in_order = operator.itemgetter(*self._members, field)  # a tuple even for one field

    def pack(self, fields: Mapping[str, Any]) -> bytes:
        try:
            *values, _ = self._in_order(fields)
        except KeyError:
            values = []
        if not len(values) == len(fields) == len(self._members):
            odd = sorted(self._members.keys() ^ fields.keys())
            raise TypeError(f"struct {self.name} and its caller disagree on the fields {odd}")
        for index, check in self._checks:
            values[index] = check(values[index])
        try:
            return self._struct.pack(*values)
        except (struct.error, OverflowError):
            self._refuse_numbers(fields)
            raise

    def locate(self, path: str) -> tuple[int, str]:
        """A field's offset and C type. Dots lead into nested structs."""
        name, _, rest = path.partition(".")
        offset, c_type = self._members[name]
        if not rest:
            return offset, c_type
        inner, c_type = layout(c_type).locate(rest)
        return offset + inner, c_type

    def paths(self, name: str) -> list[str]:
        """To the fields of this name, here and in nested structs."""
        found = [name] if name in self._members else []
        for field, (_, c_type) in self._members.items():
            if c_type not in _SCALARS and not _is_address(c_type):
                found += [f"{field}.{path}" for path in layout(c_type).paths(name)]
        return found

    def _refuse_numbers(self, fields: Mapping[str, Any]) -> None:
        """struct's own errors do not say which field they are about."""
        for name, (_, c_type) in self._members.items():
            try:
                if c_type in _SCALARS:
                    struct.pack(f"={_SCALARS[c_type][0]}", fields[name])
            except (struct.error, OverflowError) as error:
                raise TypeError(
                    f"{self.name}.{name} needs a {c_type}, got {fields[name]!r}"
                ) from error


layout = functools.cache(Layout)


class Template:
    """A packed struct in which the fields at `paths` are filled anew for each use."""

    def __init__(self, whole: Layout, data: bytes, paths: Sequence[str]) -> None:
        fields = [whole.locate(path) for path in paths]
        # The bytes between the fields take turns with them, so that one `pack` joins them all.
        self._order = sorted(range(len(fields)), key=fields.__getitem__)
        self._parts: list[Any] = []
        codes, end = "=", 0
        for offset, c_type in sorted(fields):
            code = "Q" if _is_address(c_type) else _field(c_type, whole.name)[0]
            self._parts += data[end:offset], *struct.unpack_from(f"={code}", data, offset)
            codes += f"{offset - end}s{code}"
            end = struct.calcsize(codes)
        self._parts.append(data[end:])
        self._pack = struct.Struct(f"{codes}{len(data) - end}s").pack
        self._bases = [
            (index, part)
            for index, part in enumerate(self._parts)
            if part and not isinstance(part, bytes)
        ]

    def fill(self, values: Sequence[Any]) -> bytes:
        """A number or an address is added to the packed one. A struct's bytes replace it."""
        parts = self._parts.copy()
        parts[1::2] = [values[index] for index in self._order]
        for index, base in self._bases:
            parts[index] += base
        return self._pack(*parts)


def _is_address(c_type: str) -> bool:
    return c_type == "Array" or c_type.endswith("*")  # an Array starts with its address


def _declared_fields(name: str) -> list[tuple[str, str]]:
    # The fields come first. Methods may follow a blank line.
    (body,) = re.findall(rf"^struct {name} \{{\n(.*?)^(?:\}};|\n)", all_sources(), re.M | re.S)
    fields = []
    for statement in re.sub(r"//.*", "", body).split(";")[:-1]:
        match = re.fullmatch(r"\s*(?:const )?(\w+\*?) (\w+(?:, \w+)*)", statement)
        if match is None:
            raise TypeError(f"struct {name} may hold only plain fields, not {statement.strip()!r}")
        fields += [(field, match[1]) for field in match[2].split(", ")]
    return fields


def _field(c_type: str, label: str) -> tuple[str, int, Callable[[Any], Any] | None]:
    """A field's struct format, its alignment, and what checks and converts its value."""
    if c_type in _SCALARS:
        code = _SCALARS[c_type][0]
        return code, struct.calcsize(code), None
    if c_type.endswith("*"):
        dtype = _SCALARS.get(c_type[:-1], ("", "uint8"))[1]
        return "Q", 8, functools.partial(_pointer, label, dtype)
    if c_type == "Array":
        return f"{_ARRAY.size}s", 8, functools.partial(_array, label)
    nested = layout(c_type)
    return f"{nested.size}s", nested.alignment, functools.partial(_nested, label, c_type)


def _pointer(label: str, dtype: str, value: View | None) -> int:
    if value is None:
        return 0
    if value.dtype != dtype or not value.contiguous or not value.place.on_gpu:
        raise TypeError(f"{label} needs a contiguous {dtype} GPU array; {value.name} is not one")
    return value.pointer


def _array(label: str, value: View | Packed | None) -> bytes:
    if value is None:
        return NO_ARRAY.data
    if isinstance(value, View):
        if len(value.shape) not in (1, 2) or not value.place.on_gpu:
            raise TypeError(f"{label} needs a 1-D or 2-D GPU array; {value.name} is not one")
        return pack_array(value, value.strides[:1], sum(value.strides[1:])).data
    return _nested(label, "Array", value)


def _nested(label: str, c_type: str, value: Packed) -> bytes:
    if value.type != c_type:
        raise TypeError(f"{label} needs a packed {c_type}, got {value.type}")
    return value.data

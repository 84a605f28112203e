"""Pack Python values into the structs that kernels/ declares.

The declaration in the CUDA source is the only one. Fields are matched by name and checked by type,
so a wrapper that disagrees with its kernel raises instead of launching.
"""

import functools
import operator
import re
import struct
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

from .sources import all_sources
from .views import View

ROW_AXES = 3  # A kernel can locate its rows along this many axes.

# The C type of each size in bytes, for kernels that only move data.
WORDS = {1: "u8", 2: "u16", 4: "u32", 8: "u64", 16: "uint4"}

# Each C type's format in the struct module, and its dtype.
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
    """A struct's bytes, ready to be a field of another struct or to be copied to the device."""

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


def pack(type_name: str, others: Mapping[str, Any] | None = None, /, **fields: Any) -> Packed:
    """Packs `struct type_name`. A field that is not given must have an entry in `others`.

    A number takes a number. A pointer takes None or a contiguous GPU View of its dtype; a pointer
    to a struct takes one of uint8. An `Array` takes None, a 1-D or 2-D GPU View, or an item from
    `row_batches`. Another struct takes its `Packed`.
    """
    return Packed(type_name, layout_of(type_name).pack(fields, others))


class StructLayout:
    """Where each field of a struct lies. A path, such as "batch.logits", names a nested field."""

    def __init__(self, name: str) -> None:
        self.name = name
        self.alignment = 1
        self._converters: list[tuple[int, Callable[[Any], Any]]] = []  # By the field's index.
        self._members: dict[str, tuple[int, str]] = {}  # Each field's offset and C type.
        codes = "="
        for field, c_type in _declared_fields(name):
            code, alignment, convert = _field_format(c_type, f"{name}.{field}")
            codes += f"{-struct.calcsize(codes) % alignment}x{code}"
            self._members[field] = struct.calcsize(codes) - struct.calcsize(f"={code}"), c_type
            self.alignment = max(self.alignment, alignment)
            if convert:
                self._converters.append((len(self._members) - 1, convert))
        self._struct = struct.Struct(f"{codes}{-struct.calcsize(codes) % self.alignment}x")
        self.size = self._struct.size
        self._names = frozenset(self._members)
        self._in_order = _items_getter(list(self._members))

    def pack(self, fields: Mapping[str, Any], others: Mapping[str, Any] | None = None) -> bytes:
        given = {**others, **fields} if others else fields
        try:
            values = list(self._in_order(given))
        except KeyError:
            values = []
        if not values or not self._names.issuperset(fields):
            odd = sorted((self._names - given.keys()) | (fields.keys() - self._names))
            raise TypeError(f"struct {self.name} and its caller disagree on the fields {odd}")
        for index, convert in self._converters:
            values[index] = convert(values[index])
        try:
            return self._struct.pack(*values)
        except (struct.error, OverflowError):
            self._name_the_bad_number(given)
            raise

    def nest(self, by_path: Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
        """The fields for `pack`, from values by path. An `Array` that has no value is null."""
        fields = {}
        for name, (_, c_type) in self._members.items():
            if prefix + name in by_path:
                fields[name] = by_path[prefix + name]
            elif c_type == "Array":
                fields[name] = None
            elif _is_struct(c_type):
                fields[name] = pack(c_type, **layout_of(c_type).nest(by_path, f"{prefix}{name}."))
        return fields

    def locate(self, path: str) -> tuple[int, str]:
        """A field's offset and C type."""
        name, _, rest = path.partition(".")
        offset, c_type = self._members[name]
        if not rest:
            return offset, c_type
        inner, c_type = layout_of(c_type).locate(rest)
        return offset + inner, c_type

    def paths(self, name: str) -> list[str]:
        """The paths of all fields with this name, here and in nested structs."""
        found = [name] if name in self._members else []
        for field, (_, c_type) in self._members.items():
            if _is_struct(c_type):
                found += [f"{field}.{path}" for path in layout_of(c_type).paths(name)]
        return found

    def find(self, name: str) -> str:
        """The path of the least deeply nested field with this name. A path stands for itself."""
        paths = [name] if "." in name else self.paths(name)
        least = min((path.count(".") for path in paths), default=0)
        if len(found := [path for path in paths if path.count(".") == least]) != 1:
            raise TypeError(f"struct {self.name} must have one field named {name}, not {found}")
        return found[0]

    def _name_the_bad_number(self, fields: Mapping[str, Any]) -> None:
        """The struct module's own errors do not say which field they are about."""
        for name, (_, c_type) in self._members.items():
            try:
                if c_type in _SCALARS:
                    struct.pack(f"={_SCALARS[c_type][0]}", fields[name])
            except (struct.error, OverflowError) as error:
                raise TypeError(
                    f"{self.name}.{name} needs a {c_type}, got {fields[name]!r}"
                ) from error


layout_of = functools.cache(StructLayout)


class Template:
    """A packed struct in which the fields at `paths` are left open, to be filled for each use.

    `fill` takes a value for each path, and ignores the value of an empty path.
    """

    def __init__(self, whole: Packed, paths: Sequence[str]) -> None:
        layout, data = layout_of(whole.type), whole.data
        fields = sorted((*layout.locate(path), index) for index, path in enumerate(paths) if path)
        # The struct alternates between runs of fixed bytes and open fields. `fill` lists all the
        # runs and then the caller's values, and `order` says where each part is in that list.
        self._fixed: list[bytes] = []
        self._bases: list[tuple[int, Any]] = []
        order: list[int] = []
        codes, end = "=", 0
        for offset, c_type, index in fields:
            # An Array starts with its address.
            code = "Q" if c_type == "Array" else _field_format(c_type, whole.type)[0]
            position = len(fields) + 1 + index
            # A run of zeros, such as an array that is null, needs no argument.
            is_zero = not any(run := data[end:offset])
            order += (position,) if is_zero else (len(self._fixed), position)
            self._fixed.append(run)
            # An Array's base is an offset, which is negative along a reversed axis.
            (base,) = struct.unpack_from("=q" if c_type == "Array" else f"={code}", data, offset)
            if base and not isinstance(base, bytes):
                self._bases.append((position, base))
            codes += f"{len(run)}{'x' if is_zero else 's'}{code}"
            end = struct.calcsize(codes)
        self._in_order = _items_getter([*order, len(self._fixed)])
        self._fixed.append(data[end:])
        self._pack = struct.Struct(f"{codes}{len(data) - end}s").pack

    def fill(self, values: Sequence[Any]) -> bytes:
        """A number or an address is added to the packed one. A struct's bytes replace it."""
        parts = [*self._fixed, *values]
        for position, base in self._bases:
            parts[position] += base
        return self._pack(*self._in_order(parts))


def _items_getter(keys: list[Any]) -> Callable[[Any], Sequence[Any]]:
    """Like `operator.itemgetter`, but it returns a sequence for any number of keys."""
    return operator.itemgetter(*keys) if len(keys) > 1 else lambda items: [items[k] for k in keys]


def _is_struct(c_type: str) -> bool:
    return c_type not in _SCALARS and c_type != "Array" and not c_type.endswith("*")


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


def _field_format(c_type: str, label: str) -> tuple[str, int, Callable[[Any], Any] | None]:
    """A field's struct format, its alignment, and the function that checks and converts a value."""
    if c_type in _SCALARS:
        code = _SCALARS[c_type][0]
        return code, struct.calcsize(code), None
    if c_type.endswith("*"):
        dtype = _SCALARS.get(c_type[:-1], ("", "uint8"))[1]
        return "Q", 8, functools.partial(_pointer, label, dtype)
    if c_type == "Array":
        return f"{_ARRAY.size}s", 8, functools.partial(_array, label)
    nested = layout_of(c_type)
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

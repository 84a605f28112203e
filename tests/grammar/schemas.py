"""JSON schemas that use the common keywords, and whose documents are short."""

_NAME = {"type": "string", "maxLength": 6}
SCHEMAS = {
    "person": {
        "type": "object",
        "properties": {
            "name": _NAME,
            "age": {"type": "integer", "minimum": 0, "maximum": 130},
            "role": {"enum": ["admin", "guest", None, 3]},
        },
        "required": ["name", "age"],
        "additionalProperties": False,
    },
    "list": {
        "type": "array",
        "items": {"anyOf": [{"type": "boolean"}, {"type": "string", "pattern": "^[a-c]{2}é?$"}]},
        "minItems": 1,
        "maxItems": 4,
    },
    "tree": {
        "$ref": "#/$defs/node",
        "$defs": {
            "node": {
                "type": "object",
                "properties": {"left": {"$ref": "#/$defs/node"}, "é/": {"const": [1]}},
                "additionalProperties": False,
            }
        },
    },
    "pair": {
        "type": "array",
        "prefixItems": [{"type": "string", "format": "date"}, _NAME | {"minLength": 2}],
        "items": False,
    },
    "number": {"type": "integer", "exclusiveMinimum": -40, "maximum": 700, "multipleOf": 7},
}

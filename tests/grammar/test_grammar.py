"""Building a Grammar: what it takes, and what it refuses."""

import copy
import dataclasses
import enum
import json
import pickle
import sys
from typing import Literal

import numpy as np
import pytest

from cupydecode import Decoder, Grammar, SamplingParams

pytest.importorskip("llguidance")
BYTES = [bytes([byte]) for byte in range(256)]


def accepts(grammar, text):
    decoder = Decoder(1, vocab_size=257, max_length=9999, token_bytes=BYTES, like=np.empty(0))
    try:
        params = SamplingParams(grammar=grammar, end_ids=256)
        decoder.start(0, [], params, output_ids=[*text.encode(), 256])
    except ValueError as error:
        assert "the grammar does not allow" in str(error)
        return False
    return True


class Colour(enum.StrEnum):
    RED = "red"


@pytest.mark.parametrize(
    ("kind", "source", "good", "bad"),
    [
        ("json", None, ['{"a": [1, null]}', "{}"], ["[]", "{", " {}"]),
        ("json", True, ["3", '"a"'], [""]),
        ("json", '{"type": "integer"}', ["-12"], ["1.5"]),
        ("json", {"const": "北\U0001f600"}, ['"北\U0001f600"'], ['"北"']),
        ("json", {}, [f"[{' ' * 20}1{chr(10) * 20}]"], [f"[{' ' * 21}1]", f"[{' ' * 21}]"]),
        ("json", {"x-guidance": {"whitespace_flexible": False}}, ["[1,2]"], ["[1, 2]"]),
        ("regex", r"a/\d+\n", ["a/12\n"], ["a/", "a/1\n\n", "a/٣\n"]),
        ("regex", "^a\\\\/|b\n$", ["a\\/", "b\n"], ["a"]),
        ("regex", "", [""], ["a"]),
        ("choice", ["a|b", "", '"\\\n', "\U0001f600"], ["a|b", "", '"\\\n', "\U0001f600"], ["a"]),
        ("choice", Colour, ["red"], ["RED"]),
        ("choice", np.array(["x", "xy"]), ["x", "xy"], ["y"]),
        ("lark", 'start: "(" start ")" | "x"  # nested', ["((x))"], ["((x)"]),
    ],
)
def test_texts(kind, source, good, bad):
    grammar = getattr(Grammar, kind)(source)
    assert [text for text in good + bad if accepts(grammar, text)] == good


def test_a_pydantic_model():
    pydantic = pytest.importorskip("pydantic")
    model = pydantic.create_model("Car", colour=(Colour, ...), doors=(int | None, None))
    assert accepts(Grammar.json(model), '{"colour": "red", "doors": 3}')
    assert not accepts(Grammar.json(model), '{"colour": "blue"}')


def test_a_unions_tag_is_required_even_if_it_has_a_default():
    pydantic = pytest.importorskip("pydantic")
    cat, dog = (pydantic.create_model(each, kind=(Literal[each], each)) for each in ("cat", "dog"))
    owner = pydantic.create_model("Owner", pet=(cat | dog, pydantic.Field(discriminator="kind")))
    assert accepts(Grammar.json(owner), '{"pet": {"kind": "dog"}}')
    assert not accepts(Grammar.json(owner), '{"pet": {}}')


@pytest.mark.parametrize(
    ("bounds", "good", "bad"),
    [
        ({"exclusiveMinimum": 0, "maximum": 0.5}, ["0.5", "0.00000001"], ["0", "0.0"]),
        ({"exclusiveMinimum": 1, "exclusiveMaximum": 1.5}, ["1.01"], ["1", "1.0", "1.5"]),
        ({"minimum": -1.5, "exclusiveMaximum": -1}, ["-1.5", "-1.01"], ["-1"]),
    ],
)
def test_a_narrow_range_excludes_its_whole_bound(bounds, good, bad):
    grammar = Grammar.json({"items": {"type": "number", **bounds}})
    assert [text for text in good + bad if accepts(grammar, f"[{text}]")] == good


def test_an_object_may_have_the_most_properties_and_require_none():
    names = dict.fromkeys(map(str, range(2000)), True)
    assert accepts(Grammar.json({"properties": names}), '{"7": 1, "1999": 2}')


def test_the_search_for_a_fault_gives_up_in_time(monkeypatch):
    monkeypatch.setattr("cupydecode._grammar.schema._SECONDS_TO_LOCATE", 0)
    with pytest.raises(ValueError, match="at #: cannot enforce"):
        Grammar.json({"items": UNIQUE})


def test_a_grammar_is_a_value():
    schema = {"enum": [1, 2]}
    grammar = Grammar.json(schema)
    schema["enum"].append(3)
    params = SamplingParams(grammar=grammar)
    assert pickle.loads(pickle.dumps(params)) == copy.deepcopy(params) == params
    assert hash(grammar) == hash(Grammar.json('{"enum": [1, 2]}'))
    assert accepts(pickle.loads(pickle.dumps(grammar)), "2") and not accepts(grammar, "3")
    assert eval(repr(grammar)) == grammar and repr(Grammar.choice(["a"])) == "Grammar.choice(['a'])"
    with pytest.raises(dataclasses.FrozenInstanceError):
        grammar.source = "{}"


def nested(depth):
    return json.loads('{"items":' * (depth - 1) + "{}" + "}" * (depth - 1))


UNIQUE = {"type": "array", "uniqueItems": True}


@pytest.mark.parametrize(
    ("kind", "source", "message"),
    [
        ("json", {"not": {"type": "string"}}, r'at #: cannot enforce \["not"\].*lenient'),
        (
            "json",
            {"properties": {"a": {}, "b/c": {"items": UNIQUE}}},
            "at #/properties/b~1c/items:",
        ),
        ("json", {"$ref": "#/$defs/x", "$defs": {"x": UNIQUE}}, r"at #/\$defs/x: .*uniqueItems"),
        ("json", {"anyOf": [{}, {"type": "strin"}]}, "at #/anyOf/1: Invalid type: strin$"),
        ("json", {"items": {"pattern": "(?=a)"}}, "(?s)at #/items: .*look-around"),
        ("json", {"$ref": "#/nowhere"}, "'/nowhere' does not exist"),
        ("json", {"type": "integer", "minimum": 3, "maximum": 2}, "Unsatisfiable"),
        ("json", False, "Unsatisfiable"),
        ("json", {"$ref": "#"}, "no text matches it"),
        ("json", '{"type": }', "not valid JSON.*column 10"),
        ("json", {"const": {1}}, "not valid JSON.*set"),
        ("json", {"maximum": float("nan")}, "not valid JSON"),
        ("json", nested(101), "may nest 100"),
        ("json", "[" * 10**5, "may nest 100"),
        ("json", {"description": "a" * 2**20}, "up to 1048576 bytes"),
        ("json", {"properties": dict.fromkeys(map(str, range(2001)), True)}, "2000 long"),
        ("json", {"required": [*map(str, range(2001))]}, '"required" may be 2000 long, got 2001'),
        ("json", {"patternProperties": dict.fromkeys(map(str, range(51)), True)}, "50 long"),
        ("json", {"items": {"pattern": "a" * 16385}}, "16384 long"),
        ("json", {"anyOf": [{"required": [*map(str, range(2000))]}] * 6}, "10000 properties in"),
        ("regex", "(" * 8000 + ")" * 8000, r"(?s)^.{,1100}nested parentheses/brackets \(250\)$"),
        ("regex", "(a", r"(?s)Grammar.regex: .*\^.*unclosed group$"),
        ("regex", r"(a)\1", "backreferences"),
        ("regex", r"[^\s\S]", "no text matches it"),
        ("regex", "a" * 16385, "up to 16384 bytes"),
        ("json", {"name": "a", "schema": {"type": "integer"}}, 'pass what its "schema" holds'),
        ("choice", [], "options is empty"),
        ("choice", ["\ud800"], "surrogates"),
        ("lark", 'start: "a"\nfoo bar', r"2\(5\): Expected"),
        ("lark", 'start: x "!"\nx[stop="z"]: /a*/', "stop= and max_tokens="),
        ("lark", 'start: %json {} %json\n{"pattern": "' + "a" * 16385 + '"}', "16384 long"),
        ("lark", "start: %json " + '{"not":' * 8000 + "{}" + "}" * 8000, "may nest 100"),
        ("lark", 'start: "%json {" %json {"type": }', 'parse "%json": expected value'),
        ("lark", "start: <|tool|>", "special token"),
    ],
    ids=lambda value: str(value)[:24].encode("ascii", "replace").decode(),
)
def test_a_bad_grammar_raises_and_says_where(kind, source, message):
    with pytest.raises(ValueError, match=message):
        getattr(Grammar, kind)(source)


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: Grammar.json([1]), "schema must be a dict"),
        (lambda: Grammar.regex(b"a"), "pattern must be a string"),
        (lambda: Grammar.choice("ab"), "options must be a list"),
        (lambda: Grammar.choice(["a", 1]), r"options\[1\] must be a string"),
        (lambda: SamplingParams(grammar={"type": "object"}), r"Grammar.json\(schema\)"),
        (lambda: SamplingParams(response_format={}), "use grammar="),
    ],
)
def test_wrong_types(build, message):
    with pytest.raises(TypeError, match=message):
        build()


def test_lenient_ignores_what_cannot_be_enforced():
    grammar = Grammar.json(UNIQUE, lenient=True)
    assert accepts(grammar, "[1, 1]") and not accepts(grammar, "1")


def test_long_chains_do_not_overflow_the_stack():
    links = {str(n): {"items": {"$ref": f"#/$defs/{n + 1}"}} for n in range(5000)}
    assert accepts(Grammar.json({"$ref": "#/$defs/0", "$defs": links | {"5000": {}}}), "[[1]]")
    rules = "".join(f"r{n}:((r{n + 1}))\n" for n in range(4000))
    assert accepts(Grammar.lark(f'start: r0\n{rules}r4000: "a"'), "a")
    assert accepts(Grammar.json(nested(100)), "[[1]]")


def test_without_the_extra_the_error_names_it(monkeypatch):
    monkeypatch.setitem(sys.modules, "llguidance", None)
    with pytest.raises(ImportError, match="grammar extra"):
        Grammar.regex("a")

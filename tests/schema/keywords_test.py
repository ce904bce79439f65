"""Schemas as people write them: what each allows, and what is refused."""

import datetime
import decimal
import enum
import ipaddress
import json
import uuid
from typing import Annotated, Any, Literal

import pydantic
import pytest
from pydantic import BaseModel, Field

from tests.schema.engine import Refused, parse, validator_of


def string(**keywords):
    return {"type": "string"} | keywords


def set_of(items, **keywords):
    return {"type": "array", "items": items, "uniqueItems": True} | keywords


def tagged(kind, **more):
    return {"properties": {"kind": {"const": kind}} | more}


# A schema, texts that it allows, and texts that it does not.
CASES = [
    (
        string(minLength=1, maxLength=12),
        [r'"C:\\Users\\ada"', r'"a\n\"b\""', r'"\u00e9\ud83d\uDE00\/"', '"' + "😀" * 12 + '"'],
        ['""', '"a\tb"', r'"\U"', r'"\ud83d"', '"' + "a" * 13 + '"', '"\1"'],
    ),
    (string(pattern="^https://"), ['"https://a.b/c"'], ['"http://"', '" https://"']),
    (string(pattern=r"^[\p{L} ]+$"), ['"Maria"', '"José 日本"', r'"\u00e9"'], ['"R2"', '"{}"']),
    (string(pattern=r"^C:\\[A-Z]{3}$"), [r'"C:\\BSP"'], [r'"C:\BSP"']),
    (string(pattern="^(?!admin)[a-z]+$"), ['"adm"', '"badmin"'], ['"admin"', '"admins"']),
    (string(pattern=r"\bcat\b"), ['"a cat."', '"cat"'], ['"cats"', '"bobcat"']),
    (string(pattern="^a+$", maxLength=2), ['"aa"'], ['"aaa"', '"b"', r'"a\n"']),
    (string(format="uuid4"), ['"f47ac10b-58cc-4372-a567-0e02b2c3d479"'], ['"Maria"']),
    (string(format="date", pattern="-02-"), ['"2024-02-29"'], ['"2023-02-29"', '"2024-03-01"']),
    (string(format="cuid", pattern=r"^[cC][^\s-]{8,}$"), ['"c12345678"'], ['"c1"']),
    (
        string(pattern=r"^(?!\.)(?!.*\.\.)[\w'+.-]*[\w+-]@([a-z\d][a-z\d-]*\.)+[a-z]{2,}$"),
        ['"a.b@c.org"'],
        ['".a@c.org"', '"a..b@c.org"'],
    ),
    ({"type": "object", "required": ["river"]}, ['{"river": 1, "sea": [2]}'], ["{}"]),
    ({"properties": {"a": {}, "b": {}}}, ['{"b": 1}'], ['{"b": 1, "a": 1}', '{"c": 1}']),
    (
        {"properties": {"a": {"type": "null"}}, "additionalProperties": True},
        ['{"a": null, "ab": 1}'],
        ['{"a": 1}', r'{"\u0061": 1}', '{"a": null, "a": 1}'],
    ),
    ({"$ref": "#/$defs/a", "enum": ["a", 1], "$defs": {"a": string()}}, ['"a"'], ["1", '"b"']),
    ({"anyOf": [{"maximum": 2}, string()], "type": "integer", "exclusiveMinimum": 1}, ["2"], ["1"]),
    ({"oneOf": [tagged("a"), tagged("b")]}, ['{"kind": "a"}'], ["{}", "1", '{"kind": "c"}']),
    ({"oneOf": [{"required": ["a"]}, {"required": ["b"]}]}, ['{"b":1}'], ['{"a":1,"b":1}']),
    ({"type": "integer", "minimum": 0, "maximum": 2**64 - 1}, [str(2**63 + 1)], [str(2**64), "-1"]),
    ({"type": "integer", "maximum": 2**63 - 1}, [str(2**63 - 1)], [str(2**63), "1.0"]),
    ({"type": "number"}, ["9" * 30, "1e-05", "-2.5E+10"], ["9086e155552", "01", "1.", "NaN"]),
    ({"type": "number", "exclusiveMaximum": 1}, ["0.999"], ["1", "0." + "9" * 20]),
    ({"multipleOf": 0.01, "minimum": 1}, ["19.99", "2", "1.500"], ["1.001", "0.5"]),
    ({"enum": [0.5, 1.0]}, ["1", "1.0", "0.5"], ["1.5"]),
    ({"items": [string(), {"type": "null"}], "additionalItems": False}, ['["a", null]'], ["[1]"]),
    ({"items": {"enum": [1, 2, "a"]}, "uniqueItems": True}, ['[2, "a", 1]'], ["[1, 2, 1.0]"]),
    (
        set_of(string()),
        ['["a", "ab", "", "b"]', r'["a\",\"a", "a", "\\", "a\\"]', "[]"],
        [
            '["a", "b", "a"]',
            r'["é", "\u00E9"]',
            '["",""]',
            r'["a\"" , "a\u0022"]',
            r'["\u0000","\u0000"]',
        ],
    ),
    (
        set_of({"type": ["number", "boolean", "null"]}),
        ["[1, 10, 1.01, -1, true, 0, false, null]", "[2.50, 2.501, 0.000001]"],
        [
            "[1, 1.00]",
            "[2.50, 2.5]",
            "[10.0, 10]",
            "[0, -0.0]",
            "[100, 1e2]",
            "[null, null]",
            "[0.1, 0.10000000000000001]",
            "[0, 0." + "0" * 400 + "1]",
        ],
    ),
    (set_of({"enum": list(range(40))}, minItems=40), [str(list(range(40)))], ["[0, 1]"]),
    (
        set_of({"type": "boolean"}, minItems=3) | {"type": ["array", "null"]},
        ["null"],
        ["[true, false]"],
    ),
    ({"type": "array", "items": {"$ref": "#"}}, ["[" * 32 + "]" * 32], ["[" * 33 + "]" * 33]),
]


@pytest.mark.parametrize(("schema", "valid", "invalid"), CASES)
def test_a_schema_allows(engine, schema, valid, invalid):
    allowed = engine.allows({"schema": schema}, valid + invalid)
    assert allowed == [True] * len(valid) + [False] * len(invalid)


class Color(enum.Enum):
    RED = "red"
    GREEN = "green"


class Cat(BaseModel):
    kind: Literal["cat"] = "cat"
    lives: int = Field(ge=1, le=9)


class Dog(BaseModel):
    kind: Literal["dog"] = "dog"
    friend: "Dog | None" = None


TYPES = [
    Annotated[Cat | Dog, Field(discriminator="kind")],
    Annotated[int, Field(multiple_of=86400, gt=0, lt=10**7)],
    Annotated[float, Field(multiple_of=0.25, ge=-2, le=2)],
    Annotated[str, Field(pattern="^[a-c]+$", min_length=2, max_length=4)],
    Annotated[decimal.Decimal, Field(max_digits=5, decimal_places=2)],
    dict[Color, tuple[int, bool]],
    dict[Annotated[str, Field(pattern="^a")], Any],
    set[Color],
    set[str],
    frozenset[int | None],
    set[float],
    set[uuid.UUID],
    datetime.date,
    datetime.datetime,
    datetime.time,
    ipaddress.IPv4Address,
    ipaddress.IPv6Address,
    pydantic.UUID4,
    uuid.UUID,
]


@pytest.mark.parametrize("kind", TYPES, ids=str)
def test_pydantic_takes_the_replies_to_its_schemas(engine, kind):
    adapter = pydantic.TypeAdapter(kind)
    schema = adapter.json_schema()
    replies = engine.sample({"schema": schema}, 40, steps=500)
    assert len(replies) > 20
    for reply in replies:
        assert validator_of(schema).is_valid(parse(reply))
        if "Decimal" not in str(kind):  # whose schema allows more than it does
            adapter.validate_json(reply)


def test_a_url(engine):
    part = {"schema": pydantic.TypeAdapter(pydantic.HttpUrl).json_schema()}
    urls = ["https://a.org/b?c=%20#d", "http://[::1]:80/", "a b", "http://a/" + "b" * 2075]
    assert engine.allows(part, map(json.dumps, urls)) == [True, True, False, False]


REFUSED = [
    ({"contains": {"const": 1}}, "contains"),
    ({"minlength": 1}, "minlength"),
    ({"日" * 300: 1}, "日+"),
    ({"type": "text"}, "type"),
    ({"maxLength": "3"}, "maxLength"),
    (string(format="color"), "format"),
    (string(pattern=r"(a)\1"), "pattern"),
    (string(pattern="(?<=a)b"), "pattern"),
    (string(pattern="(?i)a"), "pattern"),
    ({"items": {"type": "object"}, "uniqueItems": True}, "uniqueItems"),
    ({"not": {"multipleOf": 2}}, "multipleOf"),
    ({"minProperties": 2}, "minProperties"),
    ({"$ref": "other.json"}, r"\$ref"),
    ({"$ref": "#/$defs/missing"}, r"\$ref"),
    ({"const": 2**64 - 1}, "const"),
]


@pytest.mark.parametrize(("schema", "keyword"), REFUSED)
def test_what_cannot_be_enforced_is_refused_or_else_relaxed(engine, schema, keyword):
    tool = {"properties": {"a": schema, "b": {"type": "null"}}, "required": ["a", "b"]}
    with pytest.raises(Refused, match=f'^the schema: "{keyword}"'):
        engine.run({"schema": tool})
    with pytest.raises(Refused, match=f'^the schema of tool f: "{keyword}"'):
        engine.run({"arguments": tool, "tool": "f", "strict": True})
    texts = ['{"a": "aa", "b": null}', '{"a": "aa", "b": 1}', '{"b": null}']
    assert engine.allows({"arguments": tool}, texts) == [True, False, False]


def test_relaxing_never_forbids_what_the_schema_allows(engine):
    negated = {"properties": {"a": {"not": {"contains": {"const": 1}}}}}
    patterned = {"patternProperties": {"(?i)A": {}}, "additionalProperties": False}
    for schema in negated, patterned, {"$ref": "#"}, {"type": "string"}:
        assert engine.allows({"arguments": schema}, ['{"a": [2]}', "[]"]) == [True, False]


def test_a_schema_that_nothing_matches_is_refused(engine):
    endless = {"type": "object", "properties": {"a": {"$ref": "#"}}, "required": ["a"]}
    for schema in endless, string(pattern="^a{5}$", maxLength=4):
        with pytest.raises(Refused, match="nothing can match"):
            engine.run({"schema": schema})


def test_choices(engine):
    choices = ["ab", "abc", "", "日本", "a.c"]
    assert set(engine.sample({"choices": choices}, 300)) == set(choices)
    with pytest.raises(Refused, match=r"U\+0001"):
        engine.run({"choices": ["\1<|im_end|>"]})

"""Large grammars work or are refused, and work stops when it is cancelled."""

import json

import pytest

from tests.schema.engine import Refused, grammar_of

# Its shortest text has 10^9 letters.
NEVER = "^(?=([ab]{997})*$)(?=([ab]{991})*$)(?=([ab]{983})*$)[ab]+$"


def test_a_long_property_name(engine):
    name = "a" * 20000
    schema = {"properties": {name: {"type": "null"}}, "additionalProperties": True}
    texts = [json.dumps(value) for value in ({name: None}, {name: 1}, {name + "a": 1})]
    assert engine.allows({"schema": schema}, texts) == [True, False, True]


@pytest.mark.parametrize("pattern", [r"^(\S+\s*){1,200}$", r"^(\w+\s?){1,200}$", "^.{1,1000}$"])
def test_repeats_that_can_match_in_many_ways(engine, pattern):
    texts = [json.dumps("abcd " * count) for count in (200, 201)]
    assert engine.allows({"schema": {"pattern": pattern}}, texts) == [True, False]


def test_a_long_enum(engine):
    schema = {"enum": [f"item {2 * i}" for i in range(20000)]}
    assert engine.allows({"schema": schema}, ['"item 39998"', '"item 7"']) == [True, False]


def test_a_union_of_many_tags(engine):
    def branch(tag):
        fields = {"tag": {"const": tag}, "next": {"$ref": "#"}}
        return {"type": "object", "properties": fields, "required": ["tag"]}

    texts = ['{"tag": 1, "next": {"tag": 199}}', '{"tag": 200}']
    schema = {"oneOf": [branch(tag) for tag in range(200)]}
    assert engine.allows({"schema": schema}, texts) == [True, False]


def test_a_reply_outlasts_the_memory_of_its_automaton(engine):
    """Each token leaves new states behind, and about 15,000 letters fill an automaton."""
    part = {"schema": {"type": "string", "maxLength": 20000, "pattern": "a.?$"}}
    assert engine.allows(part, [json.dumps("a" * 20000)]) == [True]


CHAIN = {str(i): {"$ref": f"#/$defs/{i + 1}"} for i in range(10000)} | {"10000": {}}
PRODUCT = [{"anyOf": [{"required": [f"a{i}"]}, {"required": [f"b{i}"]}]} for i in range(40)]


@pytest.mark.parametrize(
    ("schema", "words"),
    [
        ({"pattern": "(" * 40000 + ")" * 40000}, "nest over 100"),
        ({"$ref": "#/$defs/0", "$defs": CHAIN}, "through over 64"),
        ({"anyOf": [{"$ref": "#"}, {"type": "null"}]}, "back to itself"),
        ({"allOf": PRODUCT}, "too complex"),
        ({"pattern": NEVER}, "too complex"),
    ],
    ids=range(5),
)
def test_a_limit(engine, schema, words):
    with pytest.raises(Refused, match=words):
        engine.run({"schema": schema})


def test_work_stops_when_it_is_cancelled(engine):
    assert engine.ask(grammar_of({"regex": NEVER}), cancel_after=3)["code"] == "CANCELLED"
    # Wherever a stream is cut off, the next one finds the grammar as it should be.
    grammar = grammar_of({"schema": {"pattern": "^(?!.*bb)[ab]+c$", "maxLength": 9}})
    follow = [engine.tokenize(text) for text in ('"abac"', '"abbc"')]
    codes = [engine.ask(grammar, follow=follow, cancel_after=n).get("code") for n in range(1, 40)]
    assert "CANCELLED" in codes
    assert engine.ask(grammar, follow=follow)["followed"] == [True, False]

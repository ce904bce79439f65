"""In each model's format, any reply that a grammar allows parses to valid calls or valid text."""

import json
import os
import random
import re
from collections import Counter

import pytest

from tests.schema.draws import draw_schema
from tests.schema.engine import TOKENS, WEIGHTS, Driver, Engine, Refused, parse, validator_of

DRAWS = int(os.environ.get("SCHEMA_DRAWS", 400)) // 20
MARK = "\1"
TEXT, REASONING, CALL = 1, 2, 3
THINK, TAG = "<think> </think> ", "<tool_call> </tool_call> "
DEEPSEEK = "<｜tool▁sep｜> <｜tool▁calls▁begin｜> <｜tool▁calls▁end｜> <｜tool▁call▁begin｜> "
KIMI = "calls_section_begin calls_section_end call_begin call_argument_begin call_end"
# A format's control tokens, and what else shows it in a template.
FORMATS = {
    "gpt-oss": ("<|channel|> <|message|> <|start|> <|end|> <|constrain|>", ""),
    "gemma": ('<|channel> <channel|> <|tool_call> <tool_call|> <|"|>', ""),
    "gemma without tokens": ("", "<|channel> <|tool_call>"),
    "qwen": (THINK + TAG, ""),
    "qwen without tokens": ("", THINK + TAG),
    "qwen coder": (THINK + TAG, "<parameter="),
    "glm": (THINK + TAG + "<arg_key> </arg_key> <arg_value> </arg_value>", ""),
    "glm 4.5": (THINK + TAG, "<tool_call>{function-name}\n<arg_key>"),
    "minimax": (THINK + "<minimax:tool_call> </minimax:tool_call>", ""),
    "kimi": (THINK + " ".join(f"<|tool_{name}|>" for name in KIMI.split()), ""),
    "deepseek 3": (THINK + DEEPSEEK + "<｜tool▁call▁end｜>", "```json"),
    "deepseek 3.1": (THINK + DEEPSEEK + "<｜tool▁call▁end｜>", ""),
    "deepseek 3.2": (THINK + "｜DSML｜", "function_calls>"),
    "mistral": ("[TOOL_CALLS]", ""),
    "granite": ("<|tool_call|>", ""),
    "llama": ("<|start_header_id|> <|python_tag|>", ""),
}
# What ends a value or starts a call in some format, and what reads as another type than a string.
TRAPS = ['<|"|>', "\n</parameter>\n", "</parameter>\n", "</arg_value>", "</think>", "<think>", "\n"]
TRAPS += ["<tool_call>", "<function=", "<parameter=", "None", "True", " ", "'", "<", "[TOOL_CALLS]"]
TRAPS += ["<channel|>", "final", "</", "parameter name=", "invoke", "function_calls", " string="]


class Model:
    def __init__(self, name):
        names, signs = FORMATS[name]
        self.controls = names.split()
        added = [{"content": each, "special": True, "normalized": False} for each in self.controls]
        model = {"vocab": {"\n": 0}, "merges": []}
        tokenizer = {"added_tokens": added, "decoder": {"type": "Fuse"}, "model": model}
        self.chat = Driver("CHAT_DRIVER", json.dumps(tokenizer), f"{names} {signs}")
        more = [(MARK + each).encode() for each in self.controls] + [
            trap.encode() for trap in TRAPS
        ]
        tokens = [token.replace(MARK.encode(), b"") for token in TOKENS]
        self.engine = Engine(more + tokens, [12] * len(more) + WEIGHTS)

    def blocks(self, task, reply):
        names = "|".join(re.escape(MARK + name) for name in self.controls) or MARK
        pieces = [piece for piece in re.split(f"({names})", reply) if piece]
        return self.chat.exchange(task | {"reply": pieces})

    def replies(self, seed, **task):
        grammar = self.chat.exchange(task)
        # Free text may be any bytes, which the detokenizer mends.
        options = {"notation": grammar.get("notation"), "errors": "replace"}
        for reply in self.engine.sample(grammar["reply"], 8, seed, 400, **options):
            yield reply, [block for block in self.blocks(task, reply) if block[0] != REASONING]


@pytest.fixture(params=FORMATS)
def model(request):
    made = Model(request.param)
    with made.chat, made.engine:
        yield made


def tool(name, schema):
    return {"function": {"name": name, "parameters": schema, "strict": True}}


def draw_parameters(rng):
    properties = {key: draw_schema(rng, 1, may_refer=False) for key in rng.sample("aBc", 2)}
    properties["s"] = rng.choice([{"type": "string"}, {"type": ["string", "null"], "minLength": 1}])
    properties["t"] = {"anyOf": [{"type": "string"}, {"type": "integer", "minimum": 200}]}
    schema = {"type": "object", "properties": properties, "required": ["s"]}
    return schema | {"additionalProperties": rng.choice([False, True, {"type": "string"}])}


def test_replies_mean_what_their_grammar_promised(model):
    counts = Counter()
    for seed in range(DRAWS):
        rng = random.Random(seed)
        schemas = {"f": draw_parameters(rng), "f.2": {}}
        tools = [tool(name, schema) for name, schema in schemas.items()]
        options = rng.choice([{"must_call": True}, {}, {"constraint": {"regex": "\\s?a.{3}\\s?"}}])
        try:
            replies = list(model.replies(seed, tools=tools, **options))
        except Refused:
            continue
        for reply, blocks in replies:
            assert blocks or not options, reply
            for kind, name, text, is_incomplete in blocks:
                counts[kind] += 1
                if kind == CALL:
                    assert not is_incomplete, reply
                    assert validator_of(schemas[name]).is_valid(parse(text)), (schemas, reply, text)
                elif options:
                    assert "constraint" in options and len(blocks) == 1, reply
                    assert re.fullmatch("(?s).?a....?", text) and reply.endswith(text), reply
    assert counts[CALL] > 10 and counts[TEXT] > 3


def call_in(format_name, schema, reply):
    """The arguments, or None if the grammar does not allow the reply."""
    model, task = Model(format_name), {"tools": [tool("f", schema)], "must_call": True}
    with model.chat, model.engine:
        grammar = model.chat.exchange(task)
        (allowed,) = model.engine.allows(
            grammar["reply"], [reply], notation=grammar.get("notation")
        )
        return json.loads(model.blocks(task, reply)[0][2]) if allowed else None


def test_gemma_writes_arguments_in_the_order_of_its_template():
    schema = {"properties": {"to": {"type": "integer"}, "Body": {"type": "string"}, "a": {}}}
    call, body = "\1<|tool_call>call:f{%s}\1<tool_call|>", 'Body:\1<|"|>"C:\\\n\1<|"|>'
    assert call_in("gemma", schema, call % f"a:1,{body},to:2") == {
        "a": 1,
        "Body": '"C:\\\n',
        "to": 2,
    }
    assert call_in("gemma", schema, call % f"to:2,{body}") is None


def test_a_bare_value_has_the_type_of_its_schema():
    schema = {"properties": {"zip": {"type": "string"}, "n": {"type": "integer"}}}
    number = "<parameter=%s>\n" + "9" * 20 + "\n</parameter>\n"
    reply = (
        f"\1<tool_call>\n<function=f>\n{number % 'zip'}{number % 'n'}</function>\n\1</tool_call>"
    )
    assert call_in("qwen coder", schema, reply) == {"zip": "9" * 20, "n": int("9" * 20)}


@pytest.mark.parametrize("value", [True, False, None])
def test_a_bare_value_may_be_spelled_as_the_template_spells_it(value):
    """Qwen's and Nemotron's templates write it with Jinja's `string`."""
    reply = f"\1<tool_call>\n<function=f>\n<parameter=a>\n{value}\n</parameter>\n</function>\n"

    def call(schema):
        return call_in("qwen coder", {"properties": {"a": schema}}, reply + "\1</tool_call>")

    assert call({"type": ["boolean", "null"]}) == call({"const": value}) == {"a": value}
    assert call({"type": "string"}) == {"a": str(value)}
    assert call({"enum": [each for each in (True, False, None) if each is not value]}) is None


def test_a_newline_after_a_call_does_not_force_another():
    assert (
        call_in("qwen coder", {}, "\1<tool_call>\n<function=f>\n</function>\n\1</tool_call>\n")
        == {}
    )


@pytest.mark.parametrize("between", ["", "\n"])
def test_deepseek_3_may_start_a_line_between_calls(between):
    call = "\1<｜tool▁call▁begin｜>function\1<｜tool▁sep｜>f\n```json\n{}\n```\1<｜tool▁call▁end｜>"
    reply = f"\1<｜tool▁calls▁begin｜>{call}{between}{call}\1<｜tool▁calls▁end｜>"
    assert call_in("deepseek 3", {"type": "object"}, reply) == {}


def test_a_bare_value_finds_its_type_through_an_escaped_reference():
    schema = {"properties": {"zip": {"$ref": "#/$defs/a~1b%20c"}}}
    schema["$defs"] = {"a/b c": {"type": "string"}}
    reply = "\1<tool_call>\n<function=f>\n<parameter=zip>\n8001\n</parameter>\n</function>\n"
    assert call_in("qwen coder", schema, reply + "\1</tool_call>") == {"zip": "8001"}


@pytest.mark.parametrize("name", ["gemma", "gemma without tokens", "glm", "deepseek 3.2", "kimi"])
def test_a_set_holds_in_each_notation(name):
    items = {"enum": ["a", "a,", "", 1, 12]}
    schema = {"properties": {"u": {"type": "array", "items": items, "uniqueItems": True}}}
    model, sizes = Model(name), set()
    with model.chat, model.engine:
        for seed in range(6):
            tools = [tool("f", schema | {"required": ["u"]})]
            for reply, blocks in model.replies(seed, tools=tools, must_call=True):
                for *_, text, _ in blocks:
                    assert validator_of(schema).is_valid(parse(text)), reply
                    sizes.add(len(parse(text)["u"]))
    assert max(sizes) >= 3


def test_granite_may_open_a_call_with_plain_text():
    reply = '<tool_call>[{"name": "f", "arguments": {"a": 1}}]'
    assert call_in("granite", {"type": "object"}, reply) == {"a": 1}

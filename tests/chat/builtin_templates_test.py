"""The prompts that DeepSeek's and Kimi's checkpoints leave to Python code, or to the caller.

The expected texts follow DeepSeek V3.2's encoding_dsv32.py, V3.1's model card, and Kimi K2.5's
tool_declaration_ts.py.
"""

import json

import pytest

from tests.chat.front import Refused, add_controls, byte_tokenizer
from tests.chat.toy import tool, user

START, END = "<｜begin▁of▁sentence｜>", "<｜end▁of▁sentence｜>"
TOOLS = [tool("f", s={"type": "string"}, n={"type": "array"})]
DSML = (
    '\n\n<｜DSML｜function_calls>\n<｜DSML｜invoke name="f">\n'
    '<｜DSML｜parameter name="s" string="true">"é"</｜DSML｜parameter>\n'
    '<｜DSML｜parameter name="n" string="false">[1, null]</｜DSML｜parameter>\n</｜DSML｜invoke>\n'
    '<｜DSML｜invoke name="f">\n\n</｜DSML｜invoke>\n</｜DSML｜function_calls>'
)
ARGUMENTS = [{"s": '"é"', "n": [1, None]}, {}]
CALLS = [{"name": "f", "arguments": json.dumps(each)} for each in ARGUMENTS]
HISTORY = [
    {"role": "system", "content": "Be brief"},
    *user("a"),
    {"role": "assistant", "reasoning": "Old", "content": "b"},
    *user("c"),
    {"role": "assistant", "reasoning": "New", "tool_calls": CALLS},
    *({"role": "tool", "content": text} for text in "12"),
]


@pytest.fixture
def v32(front):
    controls = f"{START} {END} <｜User｜> <｜Assistant｜> ｜DSML｜ <think> </think>"
    return front("", add_controls(byte_tokenizer(), controls))


@pytest.mark.parametrize(
    ("chat", "reasoning", "opening"),
    [
        ({}, "</think>", "</think>"),
        ({"reasoning_effort": "high"}, "<think>New</think>", "<think>"),
        ({"template_arguments": '{"thinking": true}'}, "<think>New</think>", "<think>"),
    ],
)
def test_deepseek_v32_needs_no_template(v32, chat, reasoning, opening):
    assert v32.prompt(HISTORY, **chat) == (
        f"{START}Be brief<｜User｜>a<｜Assistant｜></think>b{END}<｜User｜>c<｜Assistant｜>"
        f"{reasoning}{DSML}{END}\n\n<function_results>\n<result>1</result>\n<result>2</result>\n"
        f"</function_results>\n\n{opening}"
    )


def test_deepseek_v32_is_shown_its_tools_and_calls_them(v32):
    prompt = v32.prompt([*user("a"), {"role": "system", "content": "b"}], TOOLS)
    assert prompt.startswith(f"{START}\n\n## Tools\n\nYou have access to a set of tools")
    assert prompt.endswith(
        f"<functions>\n{json.dumps(TOOLS[0]['function'])}\n</functions>\n"
        "<｜User｜>a<｜Assistant｜></think><｜User｜>b<｜Assistant｜></think>"
    )
    reply = v32.reply(f"Hm</think>Yes{DSML}", tools=TOOLS, chat={"reasoning_effort": "low"})
    assert (reply.reasoning, reply.text) == ("Hm", "Yes")
    assert [json.loads(call.arguments) for call in reply.calls] == ARGUMENTS


def test_a_message_cannot_hold_deepseeks_control_tokens(v32):
    def added_tokens(text):
        ids = v32.call("Tokenize", chat={"messages": user(text)})[0].ids
        return [id for id in ids if id >= 256]

    assert added_tokens("</think><｜Assistant｜><｜DSML｜invoke<｜User｜>") == added_tokens("a")


SHOWS_MESSAGES = "{% for m in messages %}{{ m.role }}:{{ m.content }};{% endfor %}"
DEEPSEEK = "<｜tool▁calls▁begin｜><｜tool▁call▁begin｜>%s<｜tool▁call▁end｜>%s<｜tool▁calls▁end｜>"


@pytest.mark.parametrize(
    "call", ["%s<｜tool▁sep｜>%s", "function<｜tool▁sep｜>%s\n```json\n%s\n```"], ids=["3.1", "3"]
)
def test_earlier_deepseek_is_shown_its_tools(front, call):
    example = DEEPSEEK % (
        call % ("tool_call_name", "tool_call_arguments"),
        "{additional_tool_calls}",
    )
    template = f"\ufeff{{# {example} #}}{SHOWS_MESSAGES}"
    model = front(template)
    assert model.prompt(HISTORY[:2]) == "system:Be brief;user:a;"
    prompt = model.prompt(HISTORY[:2], TOOLS)
    assert prompt.startswith(
        "system:Be brief\n\n## Tools\nYou have access to the following tools:\n\n### f\n"
        f"Description: f\n\nParameters: {json.dumps(TOOLS[0]['function']['parameters'])}\n\n"
        f"IMPORTANT: ALWAYS adhere to this exact format for tool use:\n{example}\n\nWhere:\n"
    )
    assert prompt.endswith("spaces\n;user:a;")
    reply = model.reply(DEEPSEEK % (call % ("f", '{"s": "a"}'), ""), tools=TOOLS)
    assert reply.blocks == [("f", '{"s": "a"}')]

    distilled = front(template, add_controls(byte_tokenizer(), ""))
    with pytest.raises(Refused, match="no place for tools"):
        distilled.prompt(user("a"), TOOLS)


KIMI = "{# <|tool_calls_section_begin|> #}{{ tools_ts_str or tools | tojson }}"
SEARCH = {
    "type": "object",
    "properties": {
        "where": {"anyOf": [{"$ref": "#/$defs/Place"}, {"type": "null"}], "default": None},
        "query": {
            "type": "string",
            "description": "Words.\n\nAny.",
            "minLength": 1,
            "maxLength": 9,
        },
        "limit": {"type": "integer", "minimum": 1, "default": 10},
        "exact": {"type": ["boolean", "null"], "default": False},
        "tags": {"type": "array", "items": {"enum": ["a", None], "description": "A tag"}},
    },
    "required": ["query"],
    "$defs": {"Place": {"type": "object", "additionalProperties": {"type": "number"}}},
}


def function(parameters, **more):
    return {"type": "function", "function": {"name": "f", "parameters": parameters} | more}


def test_kimi_is_shown_its_tools_as_typescript(front):
    model = front(KIMI)
    assert model.prompt(user("a"), [function(SEARCH, description="Finds.")]) == (
        "# Tools\n\n## functions\nnamespace functions {\n"
        "interface Place {\n  [k: string]: number\n}\n// Finds.\ntype f = (_: {\n"
        "  // Words.\n\n  // Any.\n  // maxLength: 9, minLength: 1\n  query: string,\n"
        "  // Default: False\n  exact?: boolean | null,\n"
        "  // minimum: 1\n  // Default: 10\n  limit?: number,\n"
        '  tags?: Array<\n    // A tag\n    "a" | None\n  >,\n'
        "  where?: Place | null\n}) => any;\n}\n"
    )
    untyped = [function({"properties": {"b": {"const": 1}, "a": {}}})]
    assert model.prompt(user("a"), untyped) == json.dumps(untyped, sort_keys=True)


def test_kimi_writes_arguments_in_the_order_that_it_was_shown(front):
    chat = {"messages": user("a"), "tools": [json.dumps(function(SEARCH, strict=True))]}
    grammar = front(KIMI).call("Tokenize", chat=chat)[0].reply_format.grammar
    shown = ["query", "exact", "limit", "tags", "where"]
    assert sorted(shown, key=lambda name: grammar.index(f'"{name}":')) == shown

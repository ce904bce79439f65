"""What each API's requests mean, and how bad ones are refused."""

import json
import random

import pytest

from tests.agents.scripted import FUZZ_ROUNDS, call
from tests.agents.streams_test import BODIES, CHAT, COMPLETIONS, MESSAGES, RESPONSES, USER

COUNT = "/v1/messages/count_tokens"
SCHEMA = {"type": "object", "properties": {"city": {"type": "string"}}}
TOOL = {"name": "f", "description": "Finds"}
CALLS = {"c1": {"city": "Rome"}, "c2": {}}


def text(words, kind="text"):
    return {"type": kind, "text": words}


# One history, as each API's clients write it.
HISTORIES = {
    CHAT: {
        "tools": [{"type": "function", "function": TOOL | {"parameters": SCHEMA}}],
        "tool_choice": {
            "type": "allowed_tools",
            "allowed_tools": {"mode": "auto", "tools": [{"function": TOOL}]},
        },
        "response_format": {"type": "text"},
        "messages": [
            {"role": "system", "content": "Be brief."},
            {"role": "user", "content": [text("a"), text("b")]},
            {
                "role": "assistant",
                "reasoning": "Hm",
                "content": "Wait",
                "tool_calls": [
                    {"id": id, "function": {"name": "f", "arguments": json.dumps(arguments)}}
                    for id, arguments in CALLS.items()
                ],
            },
            *({"role": "tool", "tool_call_id": id, "content": "Sun"} for id in CALLS),
            {"role": "user", "content": "And?"},
        ],
    },
    RESPONSES: {
        "tools": [{"type": "function", "parameters": SCHEMA} | TOOL, {"type": "web_search"}],
        "tool_choice": {"type": "allowed_tools", "mode": "auto", "tools": [TOOL]},
        "text": {"format": {"type": "text"}},
        "instructions": "Be brief.",
        "input": [
            {"role": "user", "content": [text("a", "input_text"), text("b", "input_text")]},
            {"type": "reasoning", "summary": [], "content": [text("Hm", "reasoning_text")]},
            {"type": "message", "role": "assistant", "content": [text("Wait", "output_text")]},
            *(
                {"type": "function_call", "call_id": id, "name": "f", "arguments": json.dumps(each)}
                for id, each in CALLS.items()
            ),
            *({"type": "function_call_output", "call_id": id, "output": "Sun"} for id in CALLS),
            {"role": "user", "content": "And?"},
        ],
    },
    MESSAGES: {
        "tools": [{"input_schema": SCHEMA} | TOOL, {"type": "web_search_20250305", "name": "w"}],
        "tool_choice": {"type": "auto"},
        "thinking": {"type": "enabled", "budget_tokens": 1024},
        "system": [text("x-anthropic-billing-header: cch=1a2b3;"), text("Be brief.")],
        "messages": [
            {"role": "user", "content": [text("a"), text("b") | {"cache_control": {}}]},
            {
                "role": "assistant",
                "content": [
                    {"type": "thinking", "thinking": "Hm", "signature": "s"},
                    text("Wait"),
                    *(
                        {"type": "tool_use", "id": id, "name": "f", "input": CALLS[id]}
                        for id in CALLS
                    ),
                ],
            },
            {
                "role": "user",
                "content": [
                    {"type": "tool_result", "tool_use_id": "c1", "content": "Sun"},
                    {"type": "tool_result", "tool_use_id": "c2", "content": [text("Sun")]},
                    text("And?"),
                ],
            },
        ],
    },
}


def prompt_of(server, body):
    ids = server.whole(CHAT, body | {"return_token_ids": True})["prompt_token_ids"]
    return server.tokenizer.decode(ids, skip_special_tokens=False)


def test_a_history_renders_the_same_through_each_api(server):
    server.say("Hi")
    salt = {"cache_salt": "history"}
    first = server.whole(CHAT, HISTORIES[CHAT] | salt)["usage"]
    length = first["prompt_tokens"]
    whole_pages = (length - 1) // 32 * 32
    assert first["prompt_tokens_details"]["cached_tokens"] == 0
    usage = server.whole(RESPONSES, HISTORIES[RESPONSES] | salt)["usage"]
    assert usage["input_tokens"] == length
    assert usage["input_tokens_details"]["cached_tokens"] == whole_pages
    usage = server.whole(MESSAGES, HISTORIES[MESSAGES] | salt)["usage"]
    assert usage["cache_read_input_tokens"] == whole_pages == length - usage["input_tokens"]
    assert server.whole(COUNT, HISTORIES[MESSAGES]) == {"input_tokens": length}
    other = server.whole(CHAT, HISTORIES[CHAT] | {"cache_salt": "other"})["usage"]
    assert other["prompt_tokens_details"]["cached_tokens"] == 0


def test_custom_tools_and_namespaces_go_out_and_come_back(server):
    patch = 'line "1"\nline 2'
    server.say(call("patch", input=patch) + call("files.list"), "Done")
    tools = [
        {"type": "custom", "name": "patch"},
        {"type": "namespace", "name": "files", "tools": [{"type": "function", "name": "list"}]},
    ]
    events = server.events(RESPONSES, {"input": USER, "tools": tools})
    custom, function = events[-1]["response"]["output"]
    assert (custom["type"], custom["input"]) == ("custom_tool_call", patch)
    assert "".join(e["delta"] for e in events if e["type"].endswith("input.delta")) == patch
    assert (function["namespace"], function["name"]) == ("files", "list")

    result = {"type": "custom_tool_call_output", "call_id": custom["call_id"], "output": "ok"}
    answer = server.whole(RESPONSES, {"input": [*USER, custom, function, result], "tools": tools})
    assert answer["output"][0]["content"][0]["text"] == "Done"

    chat = {"messages": USER, "tools": [{"type": "custom", "custom": {"name": "patch"}}]}
    message = server.whole(CHAT, chat)["choices"][0]["message"]
    assert message["tool_calls"][0]["custom"] == {"name": "patch", "input": patch}
    assert call("patch", input=patch) in prompt_of(server, chat | {"messages": [*USER, message]})


def test_reasoning_can_be_hidden_or_turned_off(server):
    server.say("<think>Hm</think>Hi")
    hidden = server.whole(CHAT, {"messages": USER, "include_reasoning": False})
    assert hidden["choices"][0]["message"] == {"role": "assistant", "content": "Hi"}
    assert "Hm" not in str(server.events(CHAT, {"messages": USER, "include_reasoning": False}))
    count = server.whole(COUNT, {"messages": USER})["input_tokens"]
    off = {"messages": USER, "thinking": {"type": "disabled"}}
    assert server.whole(COUNT, off)["input_tokens"] == count + len(["<think>", "</think>"])


def test_a_last_message_is_continued(server):
    server.say("ris")
    messages = [*USER, {"role": "assistant", "content": "Pa"}]
    prompt = prompt_of(server, {"messages": messages, "continue_final_message": True})
    assert prompt.endswith("assistant\nPa")
    message = server.whole(MESSAGES, {"messages": messages})
    assert message["content"] == [text("ris")]
    assert message["usage"]["input_tokens"] == len(server.tokenizer.encode(prompt).ids)


def test_token_ids_come_with_the_text(server):
    server.say("Hi")
    expected = server.tokenizer.encode("Hi<|im_end|>").ids
    asked = {"return_token_ids": True, "n": 2}
    chunks = server.events(CHAT, {"messages": USER} | asked)
    assert chunks[0]["prompt_token_ids"] == server.whole("/tokenize", {"messages": USER})["tokens"]
    choices = [chunk["choices"][0] for chunk in chunks]
    assert [id for c in choices if c["index"] == 1 for id in c["token_ids"]] == expected
    for choice in server.whole(COMPLETIONS, {"prompt": "ab"} | asked)["choices"]:
        assert choice["prompt_token_ids"] == server.tokenizer.encode("ab").ids
        assert choice["token_ids"] == expected


@pytest.mark.parametrize(
    "sloppy",
    [
        {"top_p": 0},
        {"messages": [USER[0] | {"images": [], "audio": None, "function_call": {}}]},
        {"messages": [{"role": "user", "content": ["Go"]}]},
        {"max_tokens": 100.0, "n": "1", "temperature": "0.5"},
        {"max_tokens": -1},
        {"skip_special_tokens": True, "include_stop_str_in_output": False},
        {"stop": ""},
        {"stop": ["", None]},
        {"tools": [], "tool_choice": "", "functions": [], "response_format": {}},
        {"verbosity": "low", "prediction": {"type": "content", "content": "Hi"}},
        {"repeat_penalty": 1.1, "priority": -3, "thinking_token_budget": 9},
    ],
    ids=str,
)
def test_harmless_fields_are_taken_for_what_they_mean(server, sloppy):
    server.say("Hi")
    assert (
        server.whole(CHAT, {"messages": USER} | sloppy)["choices"][0]["message"]["content"] == "Hi"
    )


def test_a_result_that_is_not_text_is_shown_as_json(server):
    result = {"role": "tool", "tool_call_id": "c", "content": {"degrees": 21}}
    assert '{"degrees":21}' in prompt_of(server, {"messages": [*USER, result]})


def test_unknown_fields_and_hosted_tools_are_logged_once(server):
    server.say("Hi")
    for _ in range(2):
        server.whole(RESPONSES, {"input": "Go", "next_month": 1, "tools": [{"type": "new_tool"}]})
        server.whole(MESSAGES, {"messages": USER, "next_year": {"a": 1}, "A secret\n": 1})
    log = server.log()
    assert [log.count(name) for name in ("next_month", "new_tool", "next_year")] == [1, 1, 1]
    assert "secret" not in log


IMAGE = [{"role": "user", "content": [{"type": "image", "source": {"type": "url", "url": "a"}}]}]


@pytest.mark.parametrize(
    ("path", "body", "words"),
    [
        (RESPONSES, {"previous_response_id": "resp_1"}, "previous_response_id is not supported"),
        (RESPONSES, {"input": [{"type": "item_reference", "id": "a"}]}, "stores nothing"),
        (RESPONSES, {"input": []}, "at least one item"),
        (RESPONSES, {"input": IMAGE}, "fetches no URL"),
        (RESPONSES, {"text": {"format": {"type": "json_schema"}}}, "with a schema"),
        (RESPONSES, {"tool_choice": {"type": "function", "name": "h"}}, "no such tool"),
        (RESPONSES, {"input": "a" * 20000}, "maximum context length"),
        (MESSAGES, {"messages": IMAGE}, "fetches no URL"),
        (MESSAGES, {"messages": [{"role": "tool", "content": "a"}]}, "role must be"),
        (MESSAGES, {"system": "a" * 20000}, "prompt is too long"),
        (CHAT, {"messages": [{"role": "user", "content": "a" * 20000}]}, "maximum context length"),
        (CHAT, {"structured_outputs": {"grammar": "root"}}, "json, regex or choice"),
        (CHAT, {"structured_outputs": {"regex": "a", "choice": ["a"]}}, "only one"),
        (COMPLETIONS, {"prompt": "a" * 20000, "n": 2}, "maximum context length"),
    ],
    ids=lambda value: str(value)[:30],
)
def test_a_bad_request_is_told_why(server, path, body, words):
    reply = server.post(path, BODIES[path] | body | {"stream": True})
    assert reply.status_code == 400 and words in reply.json()["error"]["message"]
    assert reply.json()["error"]["type"] == "invalid_request_error"
    assert (reply.json().get("type") == "error") == (path == MESSAGES)


def values_within(value):
    yield value
    if isinstance(value, dict | list):
        for each in value.values() if isinstance(value, dict) else value:
            yield from values_within(each)


EXTRAS = {
    "stream": True,
    "n": 2,
    "stop": ["x"],
    "stop_token_ids": [5],
    "return_token_ids": True,
    "structured_outputs": {"choice": ["Hi"]},
    "output_config": {"effort": "low", "format": {"type": "json_schema", "schema": SCHEMA}},
    "reasoning": {"effort": "none"},
    "chat_template_kwargs": {"a": 1},
    "tools": [
        {"type": "namespace", "name": "n", "tools": [{"type": "custom", "name": "c", "format": {}}]}
    ],
}
PARTS = [*values_within([HISTORIES, EXTRAS]), None, -1, 1e300, "", "\0é", [], {}, [[]], False]
KEYS = sorted({key for part in PARTS if isinstance(part, dict) for key in part})


def damage(value, chance):
    """Replaces, adds or drops one value, with what any API has anywhere."""
    holder = chance.choice([v for v in values_within(value) if v and isinstance(v, dict | list)])
    key = chance.choice(list(holder) if isinstance(holder, dict) else range(len(holder)))
    action = chance.randrange(4)
    if action == 0:
        del holder[key]
    else:
        key = chance.choice(KEYS) if action == 1 and isinstance(holder, dict) else key
        holder[key] = json.loads(json.dumps(chance.choice(PARTS)))


@pytest.mark.parametrize("path", [CHAT, RESPONSES, MESSAGES, COUNT])
def test_a_damaged_request_gets_an_answer(server, path):
    server.say([server.tokenizer.encode("Hi<|im_end|>").ids])
    codes = set()
    for seed in range(FUZZ_ROUNDS):
        chance = random.Random(seed)
        body = HISTORIES.get(path, HISTORIES[MESSAGES]) | dict([chance.choice([*EXTRAS.items()])])
        body = json.loads(json.dumps(body))
        for _ in range(chance.randint(1, 3)):
            damage(body, chance)
        reply = server.post(path, body)
        codes.add(reply.status_code)
        for line in reply.text.split("\n"):
            if line.startswith(("{", "data: {")):
                json.loads(line.removeprefix("data: "))
    assert codes == {200, 400}

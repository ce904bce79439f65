"""However a reply is cut into tokens, each API's events add up to its whole form."""

import json
import random
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.agents.scripted import END, MARKERS, call, read_events, segments

CHAT, COMPLETIONS = "/v1/chat/completions", "/v1/completions"
RESPONSES, MESSAGES = "/v1/responses", "/v1/messages"

THOUGHT, TEXT, AFTER = 'Zürich \\ "東京"?', "Two\tlookups 🙂:", "Done, {so} far."
ARGUMENTS = [{"city": 'a "é"\n', "days": [1, 2.5]}, {}]
REPLY = f"<think>{THOUGHT}</think>{TEXT}{call('f', **ARGUMENTS[0])}{call('g')}{AFTER}"
LONGEST = 6
PIECES = {
    part[start : start + size]
    for part in segments(REPLY)
    if part not in MARKERS
    for start in range(len(part))
    for size in range(1, LONGEST + 1)
}
SCHEMA = {"type": "object"}
USER = [{"role": "user", "content": "Go"}]
BODIES = {
    CHAT: {
        "messages": USER,
        "tools": [
            {"type": "function", "function": {"name": n, "parameters": SCHEMA}} for n in "fg"
        ],
        "stream_options": {"include_usage": True},
    },
    RESPONSES: {
        "input": "Go",
        "tools": [{"type": "function", "name": n, "parameters": SCHEMA} for n in "fg"],
    },
    MESSAGES: {"messages": USER, "tools": [{"name": n, "input_schema": SCHEMA} for n in "fg"]},
    COMPLETIONS: {"prompt": "Go", "max_tokens": 999, "stream_options": {"include_usage": True}},
}


def cut(server, chance):
    """REPLY in random tokens, which may split a character, a few to a message."""
    tokens = []
    for part in segments(REPLY):
        while part:
            size = len(part) if part in MARKERS else chance.randint(1, LONGEST)
            tokens.append(server.tokenizer.token_to_id(part[:size]))
            part = part[size:]
    tokens.append(server.tokenizer.token_to_id(END))
    steps, most = [], chance.choice([1, 3, 40])
    while tokens:
        size = chance.randint(1, most)
        steps.append(tokens[:size])
        tokens = tokens[size:]
    return steps


def add_up(total, delta):
    for key, value in delta.items():
        if key == "tool_calls":
            for each in value:
                calls = total.setdefault(key, [])
                index = each.pop("index")
                calls += [{}] * (index == len(calls))
                add_up(calls[index], each)
        elif isinstance(value, dict):
            add_up(total.setdefault(key, {}), value)
        elif value is not None:
            total[key] = total.get(key, "") + value


def sum_of_chunks(chunks):
    *chunks, last = chunks
    choices = [chunk["choices"][0] for chunk in chunks]
    assert not any(choice["finish_reason"] for choice in choices[:-1])
    total = choices[-1].copy()
    if total.pop("delta", None) is None:
        total["text"] = "".join(choice["text"] for choice in choices)
    else:
        for choice in choices:
            add_up(total.setdefault("message", {}), choice["delta"])
        if "tool_calls" in total["message"]:
            total["message"]["content"] = total["message"]["content"] or None
    return last | {"choices": [total], "object": last["object"].removesuffix(".chunk")}


def sum_of_responses_events(events):
    assert [event["sequence_number"] for event in events] == list(range(len(events)))
    assert events[0]["type"] == "response.created"
    output = []
    for event in events[2:-1]:
        kind = event["type"].removeprefix("response.")
        if kind == "output_item.added":
            output.append(event["item"])
        item = output[-1]
        assert event["output_index"] == len(output) - 1
        assert event.get("item_id", item["id"]) == item["id"]
        if kind == "content_part.added":
            item["content"].append(event["part"])
        holder, key = (item["content"][0], "text") if item.get("content") else (item, "arguments")
        if kind.endswith(".delta"):
            holder[key] += event["delta"]
        elif kind == "output_item.done":
            item["status"] = event["item"]["status"]
            assert event["item"] == item
        elif kind == "content_part.done":
            assert event["part"] == holder
        elif kind.endswith(".done"):
            assert event[key] == holder[key]
    assert events[-1]["type"] == f"response.{events[-1]['response']['status']}"
    assert events[-1]["response"]["output"] == output
    return events[-1]["response"]


def sum_of_messages_events(events):
    start, *middle, delta, stop = events
    assert stop == {"type": "message_stop"}
    message = start["message"] | delta["delta"] | {"usage": delta["usage"]}
    blocks = message["content"]
    for event in middle:
        if event["type"] == "content_block_start":
            blocks.append(event["content_block"])
        assert event["index"] == len(blocks) - 1
        if event["type"] == "content_block_delta":
            add_up(blocks[-1], event["delta"] | {"type": None})
        elif event["type"] == "content_block_stop" and "partial_json" in blocks[-1]:
            written = blocks[-1].pop("partial_json")
            try:
                blocks[-1]["input"] = json.loads(written)
            except ValueError:
                assert message["stop_reason"] == "max_tokens"
    return message


SUMS = {
    CHAT: sum_of_chunks,
    COMPLETIONS: sum_of_chunks,
    RESPONSES: sum_of_responses_events,
    MESSAGES: sum_of_messages_events,
}


def without_ids(value):
    if isinstance(value, list):
        return list(map(without_ids, value))
    if not isinstance(value, dict):
        return value
    varying = {"id", "call_id", "signature", "created", "created_at"}
    return {key: key in varying or without_ids(each) for key, each in value.items()}


@pytest.mark.parametrize("path", BODIES)
def test_events_add_up_to_the_whole(server, path):
    server.whole(path, BODIES[path])  # so that both forms find the prompt in the cache
    for seed in range(40):
        chance = random.Random(seed)
        steps = cut(server, chance)
        server.say(steps)
        limit = "max_output_tokens" if path == RESPONSES else "max_tokens"
        stop = "stop_sequences" if path == MESSAGES else "stop"
        ending = [{}, {limit: chance.randint(1, sum(map(len, steps)))}, {stop: ["kups"]}][seed % 3]
        body = BODIES[path] | ending
        whole, streamed = server.whole(path, body), SUMS[path](server.events(path, body))
        assert without_ids(streamed) == without_ids(whole), seed


def test_each_api_has_the_blocks_in_its_own_form(server):
    server.say(REPLY)
    reasoning_tokens = len(THOUGHT.encode()) + 2

    chat = server.whole(CHAT, BODIES[CHAT])
    message = chat["choices"][0]["message"]
    assert (message["reasoning"], message["content"]) == (THOUGHT, TEXT + AFTER)
    assert [
        json.loads(each["function"]["arguments"]) for each in message["tool_calls"]
    ] == ARGUMENTS
    assert chat["usage"]["completion_tokens_details"] == {"reasoning_tokens": reasoning_tokens}

    response = server.whole(RESPONSES, BODIES[RESPONSES])
    assert [
        (item["type"], item["content"][0]["text"] if "content" in item else item["name"])
        for item in response["output"]
    ] == [
        ("reasoning", THOUGHT),
        ("message", TEXT),
        ("function_call", "f"),
        ("function_call", "g"),
        ("message", AFTER),
    ]
    assert response["usage"]["output_tokens_details"] == {"reasoning_tokens": reasoning_tokens}

    message = server.whole(MESSAGES, BODIES[MESSAGES])
    said = [block.get(block["type"], block.get("input")) for block in message["content"]]
    assert said == [THOUGHT, TEXT, *ARGUMENTS, AFTER] and message["stop_reason"] == "tool_use"
    stopped = server.whole(MESSAGES, BODIES[MESSAGES] | {"stop_sequences": ["x", "kups"]})
    assert (stopped["stop_reason"], stopped["stop_sequence"]) == ("stop_sequence", "kups")
    assert stopped["content"][-1]["text"] == "Two\tloo"


def test_a_call_streams_as_it_is_written(server):
    server.say([*server.steps('<tool_call>{"name": "f", "arguments": {"city": "Ro'), "lost"])
    for path in CHAT, RESPONSES, MESSAGES:
        *events, last = server.events(path, BODIES[path])
        assert '"name": "f"' in json.dumps(events) and '"o"' in json.dumps(events[-1])
        assert last.get("response", last)["error"]["message"] == "lost"


def test_a_silent_stream_is_kept_alive(server):
    server.say([5.2, *server.steps("a" + END)])

    def stream(path):
        return server.post(path, BODIES[path] | {"stream": True}).text

    with ThreadPoolExecutor() as pool:
        chat, responses, messages, completions = pool.map(stream, BODIES)
    assert chat.startswith(": keep-alive\n\n") and completions.startswith(": keep-alive\n\n")
    assert messages.startswith("event: ping\n")
    assert sum_of_chunks(read_events(chat))["choices"][0]["message"]["content"] == "a"
    assert read_events(responses)[1]["type"] == "response.in_progress"
    assert read_events(responses)[-1]["response"]["output"][0]["content"][0]["text"] == "a"


@pytest.mark.parametrize("together", [1, 7, 1000])
def test_each_text_of_a_response_has_the_logprobs_of_its_own_tokens(server, together):
    texts = [TEXT, AFTER + " <tool_call> <think" * 40]
    said = f"<think>{THOUGHT}</think>\n\n{texts[0]}\n{call('g')}{texts[1]}{END}"
    ids = server.tokenizer.encode(said).ids
    server.say([ids[at : at + together] for at in range(0, len(ids), together)])
    body = BODIES[RESPONSES] | {"include": ["message.output_text.logprobs"]}
    output = server.whole(RESPONSES, body)["output"]
    whole = [item["content"][0]["logprobs"] for item in output if item["type"] == "message"]
    for entries, text in zip(whole, texts, strict=True):
        assert [-entry["logprob"] for entry in entries] == server.tokenizer.encode(text).ids
        assert bytes(byte for entry in entries for byte in entry["bytes"]).decode() == text
    deltas = [e for e in server.events(RESPONSES, body) if e["type"].endswith("output_text.delta")]
    assert [entry for delta in deltas for entry in delta["logprobs"]] == whole[0] + whole[1]

"""Stock clients, with their default settings, run a two-step tool loop against a scripted model."""

import asyncio
import json

import agents
import anthropic
import openai
import pydantic
import pydantic_ai
import pytest
from anthropic.types import Message, RawMessageStreamEvent
from openai.types.chat import ChatCompletion, ChatCompletionChunk
from openai.types.responses import Response, ResponseStreamEvent

from tests.agents.scripted import call
from tests.agents.streams_test import BODIES, CHAT, MESSAGES, REPLY, RESPONSES

QUESTION, ANSWER = "How warm is the capital of Italy?", "It is 21 °C in Rome."
USER = [{"role": "user", "content": QUESTION}]


def capital(country: str) -> str:
    """Names a country's capital."""
    return {"Italy": "Rome"}[country]


def temperature(city: str) -> str:
    """Gives a city's temperature."""
    return {"Rome": "21 °C"}[city]


FUNCTIONS = {"capital": capital, "temperature": temperature}
SCHEMAS = {
    name: {"type": "object", "properties": {key: {"type": "string"}}, "required": [key]}
    for name, key in [("capital", "country"), ("temperature", "city")]
}
streamed_or_not = pytest.mark.parametrize("stream", [False, True])


@pytest.fixture(autouse=True)
def scene(server, monkeypatch):
    """All that a user sets: the address, and a key, which this server doesn't look at."""
    monkeypatch.setenv("OPENAI_BASE_URL", f"{server.url}/v1")
    monkeypatch.setenv("ANTHROPIC_BASE_URL", server.url)
    monkeypatch.setenv("OPENAI_API_KEY", "unused")
    monkeypatch.setenv("ANTHROPIC_API_KEY", "unused")
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    server.say(
        f"<think>First the city.</think>{call('capital', country='Italy')}",
        f"<think>Now its weather.</think>One moment.{call('temperature', city='Rome')}",
        f"<think>That is all.</think>{ANSWER}",
    )


@streamed_or_not
def test_openai_chat(stream):
    chats = openai.OpenAI().chat.completions
    tools = [
        {"type": "function", "function": {"name": name, "parameters": schema, "strict": True}}
        for name, schema in SCHEMAS.items()
    ]

    def ask(**request):
        if not stream:
            return chats.create(**request)
        with chats.stream(**request) as events:
            return events.get_final_completion()

    messages = [*USER]
    while calls := (
        said := ask(model="scripted", messages=messages, tools=tools).choices[0].message
    ).tool_calls:
        result = FUNCTIONS[calls[0].function.name](**json.loads(calls[0].function.arguments))
        messages += [said, {"role": "tool", "tool_call_id": calls[0].id, "content": result}]
    assert said.content == ANSWER and len(messages) == 5


@streamed_or_not
def test_openai_responses(stream):
    responses = openai.OpenAI().responses
    tools = [{"type": "function", "name": n, "parameters": s} for n, s in SCHEMAS.items()]

    def ask(**request):
        if not stream:
            return responses.create(**request)
        with responses.stream(**request) as events:
            return events.get_final_response()

    items, results = [*USER], []
    while (last := (said := ask(model="scripted", input=items, tools=tools)).output[-1]).type == (
        "function_call"
    ):
        results.append(FUNCTIONS[last.name](**json.loads(last.arguments)))
        result = {"type": "function_call_output", "call_id": last.call_id, "output": results[-1]}
        items += [*said.output, result]
    assert said.output_text == ANSWER and results == ["Rome", "21 °C"]
    assert said.usage.input_tokens_details.cached_tokens > 0


@streamed_or_not
def test_anthropic(stream):
    client = anthropic.Anthropic()
    tools = [anthropic.beta_tool(function) for function in FUNCTIONS.values()]
    request = {"model": "scripted", "max_tokens": 1024, "messages": USER, "tools": tools}
    runner = client.beta.messages.tool_runner(**request, stream=stream)
    said = [each.get_final_message() if stream else each for each in runner]
    assert [message.stop_reason for message in said] == ["tool_use", "tool_use", "end_turn"]
    assert said[1].content[-1].input == {"city": "Rome"} and said[2].content[-1].text == ANSWER
    assert said[2].usage.cache_read_input_tokens > 0


def test_anthropic_counts_tokens_and_knows_errors():
    messages = anthropic.Anthropic().messages
    usage = messages.create(model="scripted", max_tokens=1, messages=USER).usage
    counted = messages.count_tokens(model="scripted", messages=USER).input_tokens
    assert counted == usage.input_tokens + usage.cache_read_input_tokens
    with pytest.raises(anthropic.NotFoundError, match="not_found_error"):
        messages.create(model="other", max_tokens=1, messages=USER)


@streamed_or_not
def test_openai_agents(stream):
    agents.set_tracing_disabled(True)  # or it sends traces to OpenAI
    tools = [agents.function_tool(function) for function in FUNCTIONS.values()]
    agent = agents.Agent(name="Guide", instructions="Be brief.", model="scripted", tools=tools)

    async def run():
        agents.set_default_openai_client(openai.AsyncOpenAI())  # each test has its own event loop
        if not stream:
            return await agents.Runner.run(agent, QUESTION)
        result = agents.Runner.run_streamed(agent, QUESTION)
        assert len([event async for event in result.stream_events()]) > len(ANSWER)
        return result

    result = asyncio.run(run())
    outputs = [item.output for item in result.new_items if item.type == "tool_call_output_item"]
    assert result.final_output == ANSWER and outputs == ["Rome", "21 °C"]


@streamed_or_not
@pytest.mark.parametrize("provider", ["openai", "openai-chat", "anthropic"])
def test_pydantic_ai(provider, stream):
    agent = pydantic_ai.Agent(f"{provider}:scripted", tools=list(FUNCTIONS.values()))

    seen = []

    async def take_events(_, events):
        seen.extend([event async for event in events])

    result = asyncio.run(agent.run(QUESTION, event_stream_handler=take_events if stream else None))
    parts = [part for message in result.all_messages() for part in message.parts]
    assert [part.content for part in parts if part.part_kind == "tool-return"] == ["Rome", "21 °C"]
    assert result.output == ANSWER and bool(seen) == stream


@pytest.mark.parametrize(
    ("path", "whole_type", "event_type"),
    [
        (CHAT, ChatCompletion, ChatCompletionChunk),
        (RESPONSES, Response, ResponseStreamEvent),
        (MESSAGES, Message, RawMessageStreamEvent),
    ],
)
def test_the_clients_own_types_accept_every_event(server, path, whole_type, event_type):
    """The clients themselves build their objects without checking them."""
    adapter = pydantic.TypeAdapter(event_type)
    body = BODIES[path] | {"model": "scripted"}
    cases = [body, body | {"max_output_tokens" if path == RESPONSES else "max_tokens": 70}]
    if path == RESPONSES:
        cases.append(body | {"tools": [{"type": "custom", "name": "h"}]})
    server.say(REPLY + call("h", input="free text"))
    for case in cases:
        whole_type.model_validate(server.whole(path, case), strict=True)
        for event in server.events(path, case):
            adapter.validate_python(event, strict=True)
    if path == RESPONSES:
        server.say([*server.steps("a"), "lost"])
        assert adapter.validate_python(server.events(path, body)[-1]).type == "response.failed"

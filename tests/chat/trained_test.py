"""A trained MoE runs a tool for the stock client, with its own template. It needs 8 GB."""

import json

import huggingface_hub
import pytest

from tests.chat.toy import client_of, tool, user
from tests.e2e.harness import Server

MODEL = "ibm-granite/granite-3.1-1b-a400m-instruct"


@pytest.fixture(scope="module")
def granite():
    folder = huggingface_hub.snapshot_download(MODEL, allow_patterns=["*.json", "*.safetensors"])
    with Server(folder, "--name", "granite", "--context", 1024) as server:
        yield client_of(server).chat.completions


@pytest.mark.parametrize(("streams", "strict"), [(False, False), (True, True)])
def test_granite_runs_a_tool(granite, streams, strict):
    weather = tool(
        "get_temperature", strict, city={"type": "string", "description": "The city's name"}
    )
    weather["function"]["description"] = "Gets the current temperature in a city"
    messages = user("What is the temperature in Oslo?")

    def ask():
        request = {"model": "granite", "messages": messages, "tools": [weather]}
        request |= {"temperature": 0, "max_tokens": 60}
        if not streams:
            return granite.create(**request).choices[0]
        with granite.stream(**request) as stream:
            for _ in stream:
                pass
            return stream.current_completion_snapshot.choices[0]

    first = ask()
    (call,) = first.message.tool_calls
    assert first.finish_reason == "tool_calls" and not first.message.content
    assert call.function.name == "get_temperature"
    assert json.loads(call.function.arguments) == {"city": "Oslo"}
    messages += [first.message, {"role": "tool", "tool_call_id": call.id, "content": "-7 C"}]
    assert "-7" in ask().message.content

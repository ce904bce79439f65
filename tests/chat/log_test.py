"""No text from a request reaches a log, whichever field it is in."""

import itertools

import grpc
import httpx
import pytest

from tests.chat.toy import TAGGED, user
from tests.e2e.harness import PATIENCE, Server, ids, wait_for

SECRET = "Top Secret"
TEXT = f"(?<={SECRET})"  # which is refused as a pattern, and so is quoted
SCHEMA = {"properties": {"a": {"pattern": "b", "format": "date"}}}
CALL = {"id": "1", "function": {"name": "f", "arguments": "{}"}}
BODIES = {
    "/v1/chat/completions": {
        "messages": [{"role": "assistant", "tool_calls": [CALL]}, *user("a")],
        "response_format": {"type": "json_schema", "json_schema": {"name": "a", "schema": SCHEMA}},
        "chat_template_kwargs": {"a": "b"},
    },
    "/v1/completions": {"prompt": "a", "echo": True, "structured_outputs": {"regex": "a"}},
    "/v1/responses": {
        "input": [{"role": "user", "content": [{"type": "input_text", "text": "a"}]}],
        "tools": [{"type": "function", "name": "f", "strict": True, "parameters": SCHEMA}],
    },
    "/v1/messages": {"messages": user("a"), "stop_sequences": ["b"], "metadata": {"user_id": "c"}},
}


def with_text_in_each_place(value):
    if isinstance(value, dict):
        for key, member in value.items():
            yield {TEXT if each == key else each: value[each] for each in value}
            yield from (value | {key: each} for each in with_text_in_each_place(member))
    elif isinstance(value, list):
        for at, member in enumerate(value):
            for each in with_text_in_each_place(member):
                yield [*value[:at], each, *value[at + 1 :]]
    else:
        yield TEXT


def test_no_field_path_or_header_is_logged(toy):
    options = ["--drain-delay", 0, "--log-format", "json"]
    with (
        Server(toy, "--chat-template", TAGGED, "--context", 1024, command="worker") as worker,
        Server(None, "--workers", worker.address, *options, command="coordinator") as front,
        httpx.Client(base_url=f"http://{front.http}", trust_env=False, timeout=PATIENCE) as client,
    ):
        wait_for(lambda: client.get("/health").is_success)
        codes, quotes = set(), 0
        for path, body in BODIES.items():
            length = {"max_output_tokens" if "responses" in path else "max_tokens": 1}
            for each in with_text_in_each_place(body | {"model": "toy"}):
                reply = client.post(path, json=each | length)
                codes.add(reply.status_code)
                quotes += SECRET in reply.text
            client.post(path, content=SECRET)
            client.get(f"{path}/{SECRET}?{SECRET}", headers={"user-agent": SECRET})
        for server, field in itertools.product([front, worker], ["model", "session_id"]):
            with pytest.raises(grpc.RpcError):
                server.decode(**{field: SECRET}, prompt=ids([2]))
        assert codes == {200, 400, 404} and quotes > 10
        for server in worker, front:
            assert "Decode" in server.log() and "request failed" in server.log()
            assert "Secret" not in server.log()

"""A question about images, in the form of each API. Its parts are strings and files' bytes."""

import base64

import httpx

from tests.e2e.harness import PATIENCE
from tests.images.files import saved
from tests.oracle.multimodal import random_image

CHAT, RESPONSES, MESSAGES = "/v1/chat/completions", "/v1/responses", "/v1/messages"


def picture(seed, width=200, height=120, kind="PNG"):
    return saved(random_image(width, height, seed), kind)


def data_url(data):
    return "data:image/png;base64," + base64.b64encode(data).decode()


def grpc_part(part):
    return {"text": part} if isinstance(part, str) else {"image": part}


def chat_part(part):
    if isinstance(part, str):
        return {"type": "text", "text": part}
    return {"type": "image_url", "image_url": {"url": data_url(part), "detail": "auto"}}


def responses_part(part):
    if isinstance(part, str):
        return {"type": "input_text", "text": part}
    return {"type": "input_image", "image_url": data_url(part)}


def messages_part(part):
    if isinstance(part, str):
        return {"type": "text", "text": part}
    data = base64.b64encode(part).decode()
    return {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": data}}


PART_OF = {CHAT: chat_part, RESPONSES: responses_part, MESSAGES: messages_part}


def chat(*parts):
    """A gRPC prompt."""
    return {"chat": {"messages": [{"role": "user", "parts": list(map(grpc_part, parts))}]}}


def question(path, *parts):
    """A part may also be given in the API's own form."""
    content = [part if isinstance(part, dict) else PART_OF[path](part) for part in parts]
    return {"input" if path == RESPONSES else "messages": [{"role": "user", "content": content}]}


def tool_result(path, *parts):
    content = list(map(PART_OF[path], parts))
    opening = {"role": "user", "content": "Look"}
    if path == RESPONSES:
        call = {"type": "function_call", "call_id": "1", "name": "see", "arguments": "{}"}
        result = {"type": "function_call_output", "call_id": "1", "output": content}
        return {"input": [opening, call, result]}
    if path == CHAT:
        call = {"id": "1", "type": "function", "function": {"name": "see", "arguments": "{}"}}
        turn = {"role": "assistant", "tool_calls": [call]}
        result = {"role": "tool", "tool_call_id": "1", "content": content}
    else:
        call = {"type": "tool_use", "id": "1", "name": "see", "input": {}}
        turn = {"role": "assistant", "content": [call]}
        block = {"type": "tool_result", "tool_use_id": "1", "content": content}
        result = {"role": "user", "content": [block]}
    return {"messages": [opening, turn, result]}


def post(server, path, body, **options):
    url = f"http://{server.http}{path}"
    return httpx.post(url, json=body, timeout=PATIENCE, trust_env=False, **options)


def ask(server, path, body, count=8):
    """Greedily."""
    budget = {"max_output_tokens" if path == RESPONSES else "max_tokens": count}
    return post(server, path, body | budget | {"temperature": 0})


def answer_of(path, response):
    """Its text, and the length of its prompt."""
    assert response.status_code == 200, response.text
    body = response.json()
    usage = body["usage"]
    if path == CHAT:
        return body["choices"][0]["message"]["content"], usage["prompt_tokens"]
    if path == RESPONSES:
        return body["output"][0]["content"][0]["text"], usage["input_tokens"]
    return body["content"][0]["text"], usage["input_tokens"] + usage["cache_read_input_tokens"]

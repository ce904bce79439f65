"""Each HTTP API's speed beside gRPC's, on a device that costs the host nothing.

Given a model and its options, it times the tokenizing of a long history for that model instead.
"""

import json
import selectors
import socket
import statistics
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from pathlib import Path

import httpx

from tests.agents.scripted import write_model
from tests.agents.streams_test import CHAT, COMPLETIONS, MESSAGES, RESPONSES, USER
from tests.e2e.harness import Server, sheaf
from tests.worker.host_benchmark import PARTS, counts

LOADS = {1: 1500, 64: 800, 1024: 150}  # streams, and the tokens of each
BODIES = {
    CHAT: ({"messages": USER}, "max_tokens"),
    COMPLETIONS: ({"prompt": "Go"}, "max_tokens"),
    RESPONSES: ({"input": "Go"}, "max_output_tokens"),
    MESSAGES: ({"messages": USER}, "max_tokens"),
}


def call_grpc(server, streams, length):
    load = ["--streams", streams, "--requests", streams, "--prompt-tokens", 24]
    sheaf("bench", "--server", server.address, *load, "--max-tokens", length)


def call_http(server, streams, length, path):
    """Reads the streams and parses nothing, since the client shares the server's cores."""
    prompt, limit = BODIES[path]
    body = json.dumps(prompt | {limit: length, "stream": True, "ignore_eos": True})
    head = f"POST {path} HTTP/1.1\r\nConnection: close\r\nContent-Length: {len(body)}\r\n\r\n"
    host, port = server.http.rsplit(":", 1)
    with selectors.DefaultSelector() as waiting, ExitStack() as stack:
        for _ in range(streams):
            connection = stack.enter_context(socket.create_connection((host, port)))
            connection.sendall((head + body).encode())
            waiting.register(connection, selectors.EVENT_READ)
        while waiting.get_map():
            for key, _ in waiting.select():
                if not key.fileobj.recv(1 << 16):
                    waiting.unregister(key.fileobj)


def measure(server, call, streams, length, *path):
    """Over the middle of the run, in which every stream decodes."""

    def await_share(share):
        while server.metric("generated_tokens_total") < start + share * streams * length:
            time.sleep(0.05)
        return counts(server)

    start = server.metric("generated_tokens_total")
    with ThreadPoolExecutor(1) as pool:
        run = pool.submit(call, server, streams, length, *path)
        before = await_share(0.3)
        spent = await_share(0.8) - before
        run.result()
    busy = sum(spent[part] for part in PARTS if part != "engine")
    print(
        f"{streams:7} {path[0] if path else 'gRPC':21} {spent['tokens'] / spent['seconds']:9.0f}",
        f"{1e6 * busy / spent['tokens']:9.1f}",
        flush=True,
    )


def long_history():
    """100 tools and 500 messages, in which every other one is a call or its result."""
    words = Path(__file__).read_text()
    schema = {
        "type": "object",
        "properties": {name: {"type": "string", "description": words[:80]} for name in "abcd"},
    }
    tools = [
        {"name": f"t{i}", "description": words[i : i + 300], "input_schema": schema}
        for i in range(100)
    ]
    messages = []
    for i in range(125):
        said = words[i * 7 : i * 7 + 400]
        call = {"type": "tool_use", "id": f"c{i}", "name": "t1", "input": {"a": said}}
        result = {"type": "tool_result", "tool_use_id": f"c{i}", "content": said}
        turns = zip(["user", "assistant"] * 2, [said, [call], [result], said], strict=True)
        messages += [{"role": role, "content": content} for role, content in turns]
    return json.dumps({"tools": tools, "messages": [*messages[:-1], *USER]})


def time_tokenizing(server):
    body, seconds = long_history(), []
    with httpx.Client(base_url=f"http://{server.http}", trust_env=False) as client:
        before = counts(server)
        for _ in range(21):
            started = time.perf_counter()
            count = client.post(f"{MESSAGES}/count_tokens", content=body).json()["input_tokens"]
            seconds.append(time.perf_counter() - started)
    spent = counts(server) - before
    print(
        f"{len(body)} bytes, {count} tokens: {1e3 * statistics.median(seconds):.1f} ms,",
        f"{1e3 * sum(spent[part] for part in PARTS) / len(seconds):.1f} ms of CPU time",
    )


def main():
    if len(sys.argv) > 1:
        with Server(*sys.argv[1:], "--context", 64) as server:
            time_tokenizing(server)
        return
    with tempfile.TemporaryDirectory() as folder:
        write_model(Path(folder), [f"word{i}" for i in range(30000)])
        with Server(folder, "--max-streams", max(LOADS)) as server:
            print("streams API                    tokens/s  us/token, outside the engine")
            for streams, length in LOADS.items():
                measure(server, call_grpc, streams, length)
                for path in BODIES:
                    measure(server, call_http, streams, length, path)


if __name__ == "__main__":
    main()

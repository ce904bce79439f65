"""The HTTP port: web pages, shared memory, framing, and what operators see."""

import json
import random
import re
import socket
from contextlib import ExitStack, suppress
from pathlib import Path

import httpx
import pytest

from tests.agents.scripted import FUZZ_ROUNDS, Scripted, write_model
from tests.agents.streams_test import BODIES, CHAT, COMPLETIONS, MESSAGES, RESPONSES, USER
from tests.e2e.harness import PATIENCE, Server, wait_for

KEYS = {"ann": "a" * 16, "bob": "b" * 16}
HELLO = {"messages": USER}
AS_BOB = {"x-api-key": KEYS["bob"]}
LONG_TOKEN = "x" * 65536


def connect(server):
    host, port = server.http.rsplit(":", 1)
    return socket.create_connection((host, port), timeout=PATIENCE)


def head(length, *lines):
    framing = f"Content-Length: {length}" if length else "Transfer-Encoding: chunked"
    return "\r\n".join([f"POST {CHAT} HTTP/1.1", framing, *lines, "\r\n"]).encode()


@pytest.mark.parametrize(
    ("headers", "code"),
    [
        ({"Host": "page.example"}, 403),
        ({"Host": "localhost.page.example:8000"}, 403),
        ({"Host": "127.0.0.1.page.example"}, 403),
        ({"Origin": "http://page.example:8000"}, 403),
        ({"Origin": "null"}, 403),
        ({"Host": "localhost:8000"}, 200),
        ({"Host": "10.1.2.3:9090"}, 200),
        ({"Host": "[::1]:8000"}, 200),
        ({"Host": "host.docker.internal:8000"}, 200),
        ({"Host": "Sheaf.Example:443"}, 200),
        ({"Origin": "vscode-file://vscode-app"}, 200),
    ],
    ids=str,
)
def test_keyless_ports_keep_strangers_pages_out(server, headers, code):
    server.say("Hi")
    assert server.post(CHAT, HELLO, headers=headers).status_code == code
    admin = f"http://{server.admin}"
    assert server.client.get(f"{admin}/metrics", headers=headers).status_code == code
    for probe in "/health", f"{admin}/readyz":
        assert server.client.get(probe, headers=headers).status_code == 200


def test_only_a_listed_origin_gets_cors(server):
    def preflight(origin):
        headers = {"Origin": origin, "Access-Control-Request-Headers": "x-api-key"}
        return server.client.options(MESSAGES, headers=headers)

    allowed = preflight("https://app.example")
    assert allowed.status_code == 204
    assert allowed.headers["access-control-allow-headers"] == "x-api-key"
    refusal = server.post(CHAT, {}, headers={"Origin": "https://app.example"})
    for reply in allowed, refusal:
        assert reply.headers["access-control-allow-origin"] == "https://app.example"
    for origin in "https://app.example.org", "http://app.example", "http://localhost:3000":
        assert "access-control-allow-origin" not in preflight(origin).headers


def test_requests_may_be_pipelined_chunked_or_announced(server):
    server.say("Hi")
    body = json.dumps(HELLO | {"stream": True}).encode()
    chunked = head(None) + f"{len(body):x}\r\n".encode()
    with connect(server) as connection:
        connection.sendall(head(len(body), "Expect: 100-continue"))
        assert connection.recv(99).startswith(b"HTTP/1.1 100")
        connection.sendall(body + chunked + body + b"\r\n0\r\n\r\nHEAD /health HTTP/1.1\r\n\r\n")
        connection.sendall(head(len(body), "Connection: close") + body)
        replies = connection.makefile("rb").read()
    assert replies.count(b"HTTP/1.1 200") == 4 and replies.count(b"[DONE]") == 3
    assert b'"ok"' not in replies


@pytest.mark.parametrize("seed", range(8))
def test_chunks_of_any_size_may_arrive_in_any_pieces(server, seed):
    chance = random.Random(seed)
    text = "".join(chance.choices("abc", k=chance.choice([9, 70_000])))
    body = json.dumps({"prompt": text}).encode()
    request = b"POST /tokenize HTTP/1.1\r\ntransfer-encoding: Chunked\r\n\r\n"
    while True:
        size = min(len(body), chance.choice([1, 15, 4096, 40_000]))
        request += b"%X%s\r\n" % (size, chance.choice([b"", b" ", b";name=value"]))
        if not size:
            break
        request, body = request + body[:size] + b"\r\n", body[size:]
    sent = (request + b"A-Trailer: b\r\n\r\n") * 2 + b"GET /health HTTP/1.0\r\n\r\n"
    with connect(server) as connection:
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        while sent:
            sent = sent[connection.send(sent[: chance.choice([1, 7, 60, 9000])]) :]
        replies = connection.makefile("rb").read()
    found = [json.loads(each) for each in re.findall(rb'"tokens": ?(\[.*?\])', replies)]
    assert found == [server.whole("/tokenize", {"prompt": text})["tokens"]] * 2


@pytest.mark.parametrize(
    "line", [b"-2\r\n", b"0x2\r\n", b"2 x\r\n", b"f" * 16 + b"\n", b"0" * 2000]
)
def test_a_bad_chunk_size_is_refused(server, line):
    with connect(server) as connection:
        connection.sendall(head(None) + b"1\r\n{\r\n" + line)
        reply = connection.recv(999)
    assert reply.startswith(b"HTTP/1.1 400") and b"no valid size" in reply


def test_damaged_requests_and_clients_that_leave_harm_nothing(server):
    server.say("Hi")
    for seed in range(FUZZ_ROUNDS):
        chance = random.Random(seed)
        body = json.dumps(HELLO | {"stream": bool(seed % 2)}) + " " * chance.choice([0, 40000])
        start = bytearray(head(len(body), "Host: localhost", "Origin: https://app.example"))
        for _ in range(chance.randrange(3)):
            at = chance.randrange(len(start))
            start[at : at + chance.randrange(9)] = chance.choices(b"\r\n :%9\0\xff", k=seed % 4)
        with connect(server) as connection, suppress(OSError):
            sent = (start + body.encode()) * 2
            connection.sendall(sent[: chance.choice([len(sent), chance.randrange(len(sent))])])
            connection.shutdown(socket.SHUT_WR)
            connection.recv(chance.randrange(99))
    assert server.post(CHAT, HELLO).status_code == 200
    server.wait_until_idle()


@pytest.fixture(scope="module")
def keyed(tmp_path_factory):
    folder = tmp_path_factory.mktemp("keyed")
    (folder / "keys").write_text("".join(f"{name} {key}\n" for name, key in KEYS.items()))
    options = ["--api-keys", folder / "keys", "--tenant-sessions", 1, "--stall-timeout", 2]
    with Scripted(folder, *options, pieces=[LONG_TOKEN]) as running:
        running.client.headers["Connection"] = "close"  # an idle one might close as it is reused
        yield running


def test_either_header_takes_a_key(keyed):
    assert keyed.post(MESSAGES, HELLO, headers={"x-api-key": KEYS["ann"]}).status_code == 200
    headers = {"Authorization": f"Bearer {KEYS['ann']}", "Host": "any.example"}
    assert keyed.post(MESSAGES, HELLO, headers=headers).status_code == 200
    for body in HELLO, HELLO | {"system": "a" * 10**6}:
        refused = keyed.post(MESSAGES, body, headers={"x-api-key": "wrong"})
        assert refused.status_code == 401
        assert refused.json()["error"]["type"] == "authentication_error"


def test_the_tenant_with_the_most_uploads_gives_way(keyed):
    """Ann fills the 512 MiB with bodies that she never finishes."""
    size = 16 << 20
    with ExitStack() as stack:
        uploads = []
        for _ in range(33):
            uploads.append(stack.enter_context(connect(keyed)))
            uploads[-1].sendall(head(size, f"x-api-key: {KEYS['ann']}") + b" " * (size - 1))
        assert uploads[-1].recv(99).startswith(b"HTTP/1.1 429")
        body = json.dumps(HELLO) + " " * 10**7
        reply = keyed.client.post(CHAT, content=body, headers=AS_BOB)
        assert reply.status_code == 200
        assert uploads[-2].recv(99).startswith(b"HTTP/1.1 429")


def test_a_long_body_is_read_whole(keyed):
    """The server releases the pages of each piece that it has read."""
    body = json.dumps(HELLO).replace(" ", " " * 1_500_001)
    assert keyed.client.post(CHAT, content=body, headers=AS_BOB).status_code == 200
    pieces = (body[at : at + 700_001].encode() for at in range(0, len(body), 700_001))
    assert keyed.client.post(CHAT, content=pieces, headers=AS_BOB).status_code == 200


def megabytes(server, kind="VmRSS"):
    """0 under a sanitizer, which keeps freed memory."""
    process = Path(f"/proc/{server.process.pid}")
    if re.search("lib[at]san", (process / "maps").read_text()):
        return 0
    return int(re.search(rf"{kind}:\s*(\d+)", (process / "status").read_text())[1]) >> 10


def test_refused_chunks_are_freed_while_their_connections_last(keyed):
    """Each body has 64 MiB. The last one or two may not have been freed yet."""
    before = megabytes(keyed)
    too_long = head(None, f"x-api-key: {KEYS['ann']}") + b"2000\r\n%8192s\r\n" % b"" * 8192
    with ExitStack() as stack:
        for _ in range(6):
            upload = stack.enter_context(connect(keyed))
            upload.sendall(too_long)
            assert upload.recv(99).startswith(b"HTTP/1.1 413")
        assert megabytes(keyed) < before + 3 * 64


def test_a_request_has_a_cap_on_memory_and_gives_it_back(keyed):
    wait_for(lambda: megabytes(keyed) < 200)
    Path(f"/proc/{keyed.process.pid}/clear_refs").write_text("5")  # resets the peak
    keyed.say("Hi")
    many = HELLO | {"n": 256, "chat_template_kwargs": {"unused": "a" * 4_000_000}}
    assert len(keyed.post(CHAT, many, headers=AS_BOB).json()["choices"]) == 256
    assert megabytes(keyed, "VmHWM") < 300
    keyed.say([[keyed.tokenizer.token_to_id(LONG_TOKEN)]] * 9)
    refused = keyed.post(CHAT, many, headers=AS_BOB)
    keyed.say("Hi")
    assert refused.status_code == 400 and "may take 256 MiB" in refused.text
    wait_for(lambda: megabytes(keyed) < 200)


def test_a_stream_that_is_not_read_is_ended(keyed):
    keyed.say([*[[keyed.tokenizer.token_to_id(LONG_TOKEN)]] * 300, 1] * 50)
    body = json.dumps(HELLO | {"stream": True}).encode()
    with connect(keyed) as connection:
        connection.sendall(head(len(body), f"x-api-key: {KEYS['bob']}") + body)
        wait_for(lambda: re.search('api="chat".*status="CANCELLED"', keyed.get("/metrics")[1]))
    keyed.say("Hi")


def test_an_echo_makes_no_session(keyed):
    """Bob has the one that he may keep."""
    as_bob = [("authorization", f"Bearer {KEYS['bob']}")]
    keyed.api.Prefill(prompt={"text": "a"}, metadata=as_bob)
    body = {"prompt": "abc", "echo": True, "logprobs": 1, "max_tokens": 0}
    (choice,) = keyed.post(COMPLETIONS, body, headers=AS_BOB).json()["choices"]
    assert choice["logprobs"]["tokens"] == [*"abc"] and keyed.metric("sessions") == 1


def test_an_echo_with_too_many_scores_is_not_blamed_on_the_context(tmp_path):
    body = {"prompt": [2] * 25_576, "echo": True, "logprobs": 20, "max_tokens": 0}
    with Scripted(tmp_path, context=32768) as server:
        error = server.post(COMPLETIONS, body).json()["error"]
    assert "at most 25575 tokens" in error["message"]
    assert error["code"] != "context_length_exceeded"


def test_requests_are_counted_and_refusals_logged(keyed):
    def count(labels):
        found = re.search(
            rf"^sheaf_requests_total{{{labels}}} (\d+)", keyed.get("/metrics")[1], re.M
        )
        return int(found[1]) if found else 0

    trace = "00-0af7651916cd43dd8448eb211c80319c-b7ad6b7169203331-01"
    headers = AS_BOB | {"traceparent": trace}
    body = BODIES[RESPONSES] | {"model": "scripted"}
    for each in body, body | {"stream": True}, body | {"model": "a secret"}:
        keyed.post(RESPONSES, each, headers=headers)
    assert count('api="responses",model="scripted",status="OK"') == 2
    assert count('api="responses",model="[a-z]*",status="NOT_FOUND"') == 1
    assert re.search("responses.*404", keyed.log()) and "secret" not in keyed.log()
    assert trace[3:35] in keyed.log()


def test_health_follows_the_workers(tmp_path):
    def health():
        return httpx.get(f"http://{coordinator.http}/health", trust_env=False).status_code

    write_model(tmp_path)
    with ExitStack() as stack:
        with Server(tmp_path, command="worker") as worker:
            options = ["--workers", worker.address, "--drain-delay", 0]
            coordinator = stack.enter_context(Server(None, *options, command="coordinator"))
            wait_for(lambda: health() == 200)
        wait_for(lambda: health() == 503)
        assert coordinator.get("/readyz")[0] == 200

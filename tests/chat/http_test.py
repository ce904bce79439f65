"""The HTTP port: choices, refusals, clients that misbehave, keys and TLS."""

import json
import re
import signal
import socket
import ssl
import subprocess
from contextlib import ExitStack
from pathlib import Path

import httpx
import openai
import pytest

from tests.chat.toy import TOKENS, client_of, post, tool, user
from tests.e2e.harness import PATIENCE, Server, assert_same_tokens, wait_for

CHAT = "/v1/chat/completions"
HELLO = {"messages": user("Hello"), "max_tokens": 2}
ENDLESS = {"prompt": [2, 3], "max_tokens": 16000, "ignore_eos": True, "logprobs": 20}


def connect(server):
    host, port = server.http.rsplit(":", 1)
    return socket.create_connection((host, port), timeout=PATIENCE)


def send_request(connection, body, length=None):
    text = json.dumps(body)
    head = f"POST /v1/completions HTTP/1.1\r\nContent-Length: {length or len(text)}\r\n"
    connection.sendall(f"{head}\r\n{text}".encode())


def test_each_choice_has_its_own_seed(server):
    def texts(**options):
        reply = client_of(server).completions.create(model="toy", temperature=4, **options)
        assert [choice.index for choice in reply.choices] == list(range(len(reply.choices)))
        assert reply.usage.prompt_tokens == sum(map(len, options["prompt"]))
        return [choice.text for choice in reply.choices]

    alone = [texts(prompt=[p], seed=seed)[0] for p in ("ab", "c") for seed in (7, 8)]
    assert_same_tokens(texts(prompt=["ab", "c"], n=2, seed=7), alone)
    assert len(set(alone)) == 4


def test_a_bias_steers_and_a_stream_echoes(server):
    chunks = client_of(server).completions.create(
        model="toy",
        prompt="é",
        echo=True,
        stream=True,
        max_tokens=3,
        temperature=0,
        logit_bias={TOKENS.index("z"): 100},
    )
    assert "".join(chunk.choices[0].text for chunk in chunks) == "ézzz"


def test_the_fields_of_vllm_reach_the_sampler(server):
    def tokens(**fields):
        body = {"prompt": [2, 3], "max_tokens": 6, "seed": 1, "return_token_ids": True} | fields
        return post(server, "/v1/completions", body).json()["choices"][0]["token_ids"]

    end, z = TOKENS.index("<eos>"), TOKENS.index("z")
    assert tokens(logit_bias={end: 100}, min_tokens=3)[3:] == [end]
    assert tokens(logit_bias={z: 100}, stop_token_ids=[z]) == [z]
    assert_same_tokens(tokens(top_p=0, temperature=9), tokens(temperature=0))
    assert_same_tokens(tokens(repeat_penalty=0.01), tokens(repetition_penalty=0.01))
    assert tokens(repeat_penalty=0.01) != tokens()


@pytest.mark.parametrize(
    ("asked", "pattern"),
    [
        ({"regex": "[0-9]{3}-x"}, "[0-9]{3}-x"),
        ({"choice": ["yes", "no"]}, "yes|no"),
        ({"json": {"const": True}}, "true"),
        ({"json": '{"const": true}'}, "true"),
    ],
)
def test_structured_outputs(server, asked, pattern):
    body = {"structured_outputs": asked, "n": 2, "max_tokens": 999, "seed": 1}
    body["logit_bias"] = {TOKENS.index("<think>"): -100}
    for choice in post(server, CHAT, HELLO | body).json()["choices"]:
        assert re.fullmatch(pattern, choice["message"]["content"].strip())
    for choice in post(server, "/v1/completions", body | {"prompt": "a"}).json()["choices"]:
        assert re.fullmatch(pattern, choice["text"].strip())


def test_the_longest_echo_of_scores(server):
    body = {"prompt": [2] * 1500, "echo": True, "logprobs": 20, "max_tokens": 0}
    scores = post(server, "/v1/completions", body).json()["choices"][0]["logprobs"]
    assert len(scores["token_logprobs"]) == len(scores["top_logprobs"]) == 1500
    assert "at most 2097152" in post(server, "/v1/completions", body | {"n": 99}).text


def schema(**keywords):
    return {"response_format": {"type": "json_schema", "json_schema": {"schema": keywords}}}


@pytest.mark.parametrize(
    ("body", "words"),
    [
        (b"", "messages must"),
        (b'{"messages": ', "invalid JSON"),
        (b'{"\xff": 1}', "invalid JSON"),
        (b"[1]", "must be an object"),
        pytest.param(b"[" * 10**6, "deeper than 64", id="deep"),
        pytest.param(b"[" + b"{}," * 10**6 + b"1]", "lists and objects", id="wide"),
        ({"guided_regex": "a"}, '"guided_regex" is not supported'),
        ({"messages": user([{"type": "input_audio", "input_audio": {}}])}, "takes only text"),
        ({"messages": [{"role": "user<", "content": ""}]}, "the role must be"),
        ({"messages": [1]}, "must be an object"),
        ({"temperature": "hot"}, "temperature must be a number"),
        ({"top_p": 2}, "top_p is 2"),
        ({"n": 0}, "n must be an integer from 1"),
        ({"top_logprobs": 2}, "needs logprobs"),
        ({"logit_bias": {"9999": 1}}, "in the vocabulary"),
        ({"stop": [1]}, "stop must be a string"),
        ({"tool_choice": "required"}, "no such tool"),
        ({"tools": [tool('a"b')]}, "function.name"),
        ({"tools": [tool("f", True, a={"contains": {}})]}, '"contains" is not supported'),
        (schema(type="array", uniqueItems=True), '"uniqueItems"'),
        (schema(type="colour"), "type"),
        (schema(type="null") | {"ignore_eos": True}, "ignore_eos"),
    ],
)
def test_a_bad_request_is_told_why(server, body, words):
    reply = post(server, CHAT, HELLO | body if isinstance(body, dict) else body)
    error = reply.json()["error"]
    assert reply.status_code == 400 and error["type"] == "invalid_request_error"
    assert words in error["message"]


def test_any_value_in_any_field_gets_an_answer(server):
    call = {"id": "1", "function": {"name": "f", "arguments": "{}"}}
    chat = schema(type="null") | {"tools": [tool("f", a={"type": "null"})], "stop": ["a"]}
    chat["messages"] = [{"role": "assistant", "content": [{"text": "a"}], "tool_calls": [call]}]
    chat["tool_choice"] = {"type": "function", "function": {"name": "f"}}
    completion = {"prompt": [[2], "a"], "echo": True, "logprobs": 1, "logit_bias": {"2": 1}}

    def damaged(value):
        yield from (None, -1, "\0", [], {})
        if isinstance(value, dict):
            yield from (value | {key: each} for key in value for each in damaged(value[key]))
        elif isinstance(value, list):
            yield from ([each] for each in damaged(value[0]))

    with httpx.Client(
        base_url=f"http://{server.http}", trust_env=False, timeout=PATIENCE
    ) as client:
        for path, body in (CHAT, chat), ("/v1/completions", completion):
            bodies = [
                each | {"max_tokens": 2} if isinstance(each, dict) else each
                for each in damaged(body)
            ]
            codes = {client.post(path, json=each).status_code for each in bodies}
            assert codes == {200, 400}


def test_paths_and_verbs(server):
    with httpx.Client(base_url=f"http://{server.http}", trust_env=False) as client:
        paths = ["/health", "/v1/models/none", "/v2", CHAT]
        assert [client.get(path).status_code for path in paths] == [200, 404, 404, 405]
        assert client.post(CHAT, content="{}", headers={"Origin": "null"}).status_code == 403
        named = client.get("/v1/models", headers={"X-Request-Id": "mine"})
        assert named.headers["x-request-id"] == "mine"


def test_a_burst_of_connections_waits_for_a_busy_server(server):
    """A connection that the queue has no room for is dropped, and tried again a second later."""
    count = min(500, int(Path("/proc/sys/net/core/somaxconn").read_text()))
    with ExitStack() as stack:
        server.process.send_signal(signal.SIGSTOP)
        try:
            *_, last = (stack.enter_context(connect(server)) for _ in range(count))
        finally:
            server.process.send_signal(signal.SIGCONT)
        send_request(last, {"prompt": [2], "max_tokens": 1})
        assert last.recv(12) == b"HTTP/1.1 200"


def test_long_and_slow_bodies_are_refused_while_others_go_on(server):
    with connect(server) as slow, connect(server) as silent, connect(server) as long:
        send_request(slow, {}, length=1000)
        send_request(long, {}, length=100_000_000)
        assert long.recv(99).startswith(b"HTTP/1.1 413")
        assert post(server, CHAT, HELLO).status_code == 200
        with pytest.raises(httpx.TransportError):  # or the 413, if it can be read in time
            assert post(server, CHAT, (b" " * 10**6 for _ in range(100))).status_code == 413
            raise httpx.WriteError("")
        slow.sendall(b" ")
        assert slow.recv(99).startswith(b"HTTP/1.1 408") and not silent.recv(99)


@pytest.mark.parametrize("stream", [False, True])
def test_a_dropped_connection_cancels_its_work(server, stream):
    before = server.metric("generated_tokens_total")
    with connect(server) as connection:
        send_request(connection, ENDLESS | {"stream": stream, "n": 2})
        wait_for(lambda: server.metric("requests_running") == 2)
    server.wait_until_idle()
    assert server.metric("generated_tokens_total") - before < 16000


def test_a_stream_that_outlives_the_server_ends_with_an_error(toy):
    with Server(toy, "--drain-timeout", 0) as server:
        stream = client_of(server).completions.create(
            model="toy", prompt="a", max_tokens=16000, stream=True, extra_body={"ignore_eos": True}
        )
        next(stream)
        server.process.terminate()
        with pytest.raises(openai.APIError, match="stopping"):
            list(stream)
        server.process.wait(PATIENCE)


class SecureServer(Server):
    def connect(self):
        """Its gRPC port is not called."""


def certify(folder, name):
    certificate, key = folder / f"{name}.pem", folder / f"{name}.key"
    command = [
        "openssl",
        "req",
        "-x509",
        "-newkey",
        "ec",
        "-pkeyopt",
        "ec_paramgen_curve:P-256",
        "-nodes",
    ]
    subject = ["-subj", f"/CN={name}", "-addext", "subjectAltName=IP:127.0.0.1"]
    subprocess.run([*command, *subject, "-out", certificate, "-keyout", key], check=True)
    return certificate, key


def test_keys_and_certificates(toy, tmp_path):
    (tmp_path / "keys").write_text("ann 0123456789abcdef0123456789abcdef\n")
    certificate, key = certify(tmp_path, "server")

    def models(server, api_key="wrong", identity=None):
        context = ssl.create_default_context(cafile=certificate)
        if identity:
            context.load_cert_chain(*identity)
        return client_of(server, api_key, "https", verify=context).models.list().data

    tls = ["--tls-cert", certificate, "--tls-key", key, "--context", 64]
    with SecureServer(toy, *tls, "--api-keys", tmp_path / "keys") as server:
        with pytest.raises(openai.AuthenticationError):
            models(server)
        certify(tmp_path, "server")

        def is_renewed():
            try:
                return models(server, "0123456789abcdef" * 2)
            except openai.APIConnectionError:
                return False

        wait_for(is_renewed)

        # Each short stream ends, on one connection.
        context = ssl.create_default_context(cafile=certificate)
        create = client_of(
            server, "0123456789abcdef" * 2, "https", verify=context
        ).completions.create
        for _ in range(30):
            assert list(create(model="toy", prompt=[2, 3], max_tokens=1, stream=True))

    known, stranger = certify(tmp_path, "bob"), certify(tmp_path, "eve")
    with SecureServer(toy, *tls, "--tls-client-ca", known[0]) as server:
        assert models(server, identity=known)
        for identity in None, stranger:
            with pytest.raises((openai.AuthenticationError, openai.APIConnectionError)):
                models(server, identity=identity)

        # A removed authority is worth nothing on a connection that is open.
        context = ssl.create_default_context(cafile=certificate)
        context.load_cert_chain(*known)
        with httpx.Client(verify=context, trust_env=False, timeout=PATIENCE) as client:
            url = f"https://{server.http}/v1/models"
            opened = client.get(url).raise_for_status().extensions["network_stream"]
            known[0].write_text(stranger[0].read_text())
            wait_for(lambda: client.get(url).status_code == 401)
            assert client.get(url).extensions["network_stream"] is opened

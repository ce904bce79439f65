"""Runs `sheaf`, and calls it with a stock grpcio client whose messages come from reflection.

Outside Bazel, from the repository's root:

    SHEAF_BINARY=bazel-bin/sheaf SHEAF_DEVICES=0 python3 -m pytest tests/e2e
"""

import contextlib
import os
import random
import re
import subprocess
import tempfile
import time
import urllib.error
import urllib.request
from pathlib import Path

import grpc
import pytest
from google.protobuf import descriptor_pool, empty_pb2, message_factory, unknown_fields

BINARY = Path(os.environ["SHEAF_BINARY"]).resolve()
DEVICE = os.environ.get("SHEAF_DEVICES", "cpu")
# Only the CPU's results ignore the batch and how a prompt was cut into steps.
EXACT = DEVICE == "cpu"
PATIENCE = 120
VOCABULARY = 512
CONTEXT = 16384
BEYOND_BUFFERS = 800  # more tokens than an unread stream can hold
END_TOKENS = {1, 50, 106}
GREEDY = {"temperature": 0}


def environment(**variables):
    clean = {key: value for key, value in os.environ.items() if not key.startswith("SHEAF_")}
    # Idle OpenMP threads would spin, and starve the other processes of a test.
    return {**clean, "SHEAF_DEVICES": DEVICE, "OMP_WAIT_POLICY": "passive", **variables}


def sheaf(*arguments, code=0, **variables):
    result = subprocess.run(
        [BINARY, *map(str, arguments)],
        env=environment(**variables),
        capture_output=True,
        text=True,
        timeout=PATIENCE,
    )
    assert result.returncode == code and "Sanitizer" not in result.stderr, result.stderr
    return result


def wait_for(condition):
    deadline = time.monotonic() + PATIENCE
    while not (result := condition()):
        assert time.monotonic() < deadline, "waited too long"
        time.sleep(0.01)
    return result


def random_ids(count, seed):
    return random.Random(seed).choices(range(VOCABULARY), k=count)


def ids(tokens):
    return {"tokens": {"ids": tokens}}


def assert_same_tokens(actual, expected):
    assert actual == expected if EXACT else len(actual) == len(expected)


@contextlib.contextmanager
def refused(code, words=""):
    with pytest.raises(grpc.RpcError) as caught:
        yield
    assert caught.value.code().name == code, caught.value
    assert words in caught.value.details()


def field(packed, number):
    fields = unknown_fields.UnknownFieldSet(empty_pb2.Empty.FromString(packed))
    return next(each.data for each in fields if each.field_number == number)


class Stub:
    """A service's methods, which take a request's fields as keywords."""

    def __init__(self, channel, name):
        ask = channel.stream_stream("/grpc.reflection.v1.ServerReflection/ServerReflectionInfo")
        file_containing_symbol = bytes([4 << 3 | 2, len(name)]) + name.encode()
        (reply,) = ask(iter([file_containing_symbol]), timeout=PATIENCE)
        pool = descriptor_pool.DescriptorPool()
        pool.AddSerializedFile(field(field(reply, 4), 1))
        for method in pool.FindServiceByName(name).methods:
            setattr(self, method.name, self._bind(channel, f"/{name}/{method.name}", method))

    @staticmethod
    def _bind(channel, path, method):
        request = message_factory.GetMessageClass(method.input_type)
        reply = message_factory.GetMessageClass(method.output_type)
        kind = channel.unary_stream if method.server_streaming else channel.unary_unary
        call = kind(path, request.SerializeToString, reply.FromString)
        return lambda timeout=PATIENCE, metadata=None, **fields: call(
            request(**fields), timeout=timeout, metadata=metadata
        )


class Completion:
    """A Decode's replies, joined."""

    def __init__(self, stream):
        self.replies = list(stream)
        self.tokens = [token for reply in self.replies for token in reply.tokens]
        self.logprobs = [logprob for reply in self.replies for logprob in reply.logprobs]
        self.text = "".join(reply.text for reply in self.replies)
        self.last = self.replies[-1]
        reasons = self.last.DESCRIPTOR.fields_by_name["finish_reason"].enum_type.values_by_number
        self.reason = reasons[self.last.finish_reason].name.removeprefix("FINISH_REASON_")


class Server:
    """A `sheaf serve`, `worker` or `coordinator` on free ports. Leaving it checks its exit code."""

    def __init__(self, model, *options, command="serve", ready=True, **variables):
        self._folder = tempfile.TemporaryDirectory()
        self._log = Path(self._folder.name, "log")
        self._channels = []
        self.expected_exit = 0
        ports = ["--listen", "127.0.0.1:0", "--admin", "127.0.0.1:0"]
        ports += ["--http", "127.0.0.1:0"] if command != "worker" else []
        loading = [model, "--max-streams", "8"] if model else []
        with self._log.open("w") as log:
            self.process = subprocess.Popen(
                [BINARY, command, *loading, *ports, *map(str, options)],
                env=environment(**variables),
                stdout=log,
                stderr=log,
            )
        try:
            self.admin = self._await_log(r'admin port on (\S+?)["\n]')[1]
            self.address = self._await_log(r'gRPC port on (\S+?)["\n]')[1]
            if command != "worker":
                self.http = self._await_log(r'HTTP port on (\S+?)["\n]')[1]
            if ready:
                self._await_log("Ready")
            self.api = self.connect()
        except BaseException:
            self.process.kill()
            raise

    def __enter__(self):
        return self

    def __exit__(self, failure, *_):
        for channel in self._channels:
            channel.close()
        try:
            self.process.terminate()
            assert self.process.wait(PATIENCE) == self.expected_exit or failure, self.log()
        finally:
            self.process.kill()
            self._folder.cleanup()

    def _await_log(self, pattern):
        def search():
            assert self.process.poll() is None, self.log()
            return re.search(pattern, self.log())

        return wait_for(search)

    def log(self):
        return self._log.read_text()

    def connect(self, service="sheaf.v1.Inference", options=()):
        options = [("grpc.enable_http_proxy", 0), *options]
        self._channels.append(grpc.insecure_channel(self.address, options))
        return Stub(self._channels[-1], service)

    def health(self):
        return {1: "SERVING", 2: "NOT_SERVING"}[
            self.connect("grpc.health.v1.Health").Check().status
        ]

    def get(self, path):
        opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        try:
            with opener.open(f"http://{self.admin}{path}", timeout=PATIENCE) as reply:
                return reply.status, reply.read().decode()
        except urllib.error.HTTPError as error:
            return error.code, ""

    def metric(self, name):
        return float(re.search(rf"^sheaf_{name} (\S+)$", self.get("/metrics")[1], re.M)[1])

    def wait_until_idle(self):
        gauges = ["requests_running", "requests_waiting", "kv_usage_ratio"]
        wait_for(lambda: not any(map(self.metric, gauges)))

    def decode(self, **fields):
        """Greedy and past end tokens, unless told otherwise."""
        return Completion(self.api.Decode(**{"sampling": GREEDY, "ignore_eos": True, **fields}))

    def unread_stream(self, **fields):
        """A Decode that stays open until it is read: gRPC may buffer only a little of it."""
        narrow = [("grpc.http2.bdp_probe", 0), ("grpc.http2.lookahead_bytes", 1024)]
        usual = {"prompt": ids([2, 3]), "sampling": {"seed": 1}, "logprobs": True}
        return self.connect(options=narrow).Decode(**{**usual, "ignore_eos": True, **fields})

"""Runs `sheaf`, and calls it with a stock grpcio client.

Outside Bazel, from the repository's root:

    SHEAF_BINARY=bazel-bin/sheaf SHEAF_DEVICES=0 python3 -m pytest tests/e2e
"""

import contextlib
import os
import random
import subprocess
from pathlib import Path

import grpc
import pytest

from tools.measure import server
from tools.measure.server import wait_for as wait_for
from tools.measure.stub import PATIENCE, ids
from tools.measure.stub import Stub as Stub

BINARY = Path(os.environ["SHEAF_BINARY"]).resolve()
DEVICE = os.environ.get("SHEAF_DEVICES", "cpu")
# Only the CPU's results ignore the batch and how a prompt was cut into steps.
EXACT = DEVICE == "cpu"
VOCABULARY = 512
CONTEXT = 16384
BEYOND_BUFFERS = 800  # more tokens than an unread stream can hold
END_TOKENS = {1, 50, 106}
GREEDY = {"temperature": 0}
SEEDED = {"temperature": 0.8, "seed": 5}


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


def random_ids(count, seed):
    return random.Random(seed).choices(range(VOCABULARY), k=count)


def assert_same_tokens(actual, expected):
    assert actual == expected if EXACT else len(actual) == len(expected)


@contextlib.contextmanager
def refused(code, words=""):
    with pytest.raises(grpc.RpcError) as caught:
        yield
    assert caught.value.code().name == code, caught.value
    assert words in caught.value.details()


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


class Server(server.Server):
    def __init__(self, model, *options, command="serve", ready=True, **variables):
        loading = [model, "--max-streams", "8"] if model else []
        super().__init__(BINARY, command, [*loading, *options], environment(**variables), ready)

    def health(self):
        return {1: "SERVING", 2: "NOT_SERVING"}[
            self.connect("grpc.health.v1.Health").Check().status
        ]

    def decode(self, **fields):
        """Greedy and past end tokens, unless told otherwise."""
        return Completion(self.api.Decode(**{"sampling": GREEDY, "ignore_eos": True, **fields}))

    def sample(self, prompt, count, salt="", **fields):
        """`count` seeded tokens after these ids. Calls share a prefix only under one `salt`."""
        usual = {"prompt": ids(prompt), "max_tokens": count, "cache_salt": salt, "sampling": SEEDED}
        return self.decode(**usual | fields)

    def unread_stream(self, **fields):
        """A Decode that stays open until it is read: gRPC may buffer only a little of it."""
        narrow = [("grpc.http2.bdp_probe", 0), ("grpc.http2.lookahead_bytes", 1024)]
        usual = {"prompt": ids([2, 3]), "sampling": {"seed": 1}, "logprobs": True}
        return self.connect(options=narrow).Decode(**{**usual, "ignore_eos": True, **fields})

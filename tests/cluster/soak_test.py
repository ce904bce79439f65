"""Good, cancelled, malformed and unauthenticated calls, mixed. Meant for the sanitizers."""

import collections
import contextlib
import os
import random
import re
from pathlib import Path

import grpc

from tests.cluster.cluster import Coordinator, Valkey, Worker, in_parallel
from tests.e2e.harness import PATIENCE, ids, random_ids, wait_for
from tests.oracle.tiny import write_tiny_gemma4

CALLS = int(os.environ.get("CALLS", 1500))
ROUNDS, CLIENTS = 10, 8
LEAST_MODEL = {
    "num_hidden_layers": 1,
    "hidden_size": 32,
    "intermediate_size": 32,
    "top_k_experts": 1,
}
KEY = [("authorization", "Bearer key-of-ann-0123456789")]
# The sanitizer holds on to freed memory, which would look like growth.
SMALL_QUARANTINE = {"ASAN_OPTIONS": "quarantine_size_mb=8"}


class Client:
    def __init__(self, coordinator, seed):
        self.api = coordinator.api
        self.raw = grpc.insecure_channel(coordinator.address, [("grpc.enable_http_proxy", 0)])
        self.choices = random.Random(seed)

    def prompt(self):
        if self.choices.random() < 0.5:
            return {"text": "the rain " * self.choices.randint(1, 2)}
        return ids(random_ids(self.choices.choice([1, 2, 3, 35]), self.choices.randrange(20)))

    def decode(self, **fields):
        return self.api.Decode(prompt=self.prompt(), metadata=KEY, ignore_eos=True, **fields)

    def complete(self, _):
        assert sum(len(reply.tokens) for reply in self.decode(max_tokens=2)) == 2

    def cancel(self, key):
        stream = self.decode(**self.choices.choice([{}, {"session_id": key, "offset": 1}]))
        if self.choices.random() < 0.5:
            next(stream)
        stream.cancel()

    def edit(self, key):
        list(self.decode(session_id=key, offset=1, max_tokens=2, stop=["e"]))

    def hurry(self, key):
        list(self.decode(session_id=key, offset=1, timeout=self.choices.uniform(0, 0.01)))

    def renew(self, _):
        key = self.api.Prefill(prompt=self.prompt(), logprobs=True, metadata=KEY).session_id
        self.api.Release(session_id=key, metadata=KEY)

    def wrong_key(self, _):
        self.api.Prefill(metadata=[("authorization", f"Bearer {self.choices.random()}")])

    def bad_field(self, _):
        list(self.decode(**self.choices.choice([{"session_id": "x"}, {"sampling": {"top_p": 7}}])))

    def malformed(self, _):
        path = self.choices.choice(["Prefill", "Decode", "Release", "Tokenize", "Nothing"])
        noise = b"\xff" + self.choices.randbytes(self.choices.randrange(40))
        call = self.raw.unary_stream(f"/sheaf.v1.Inference/{path}")
        list(call(noise, metadata=KEY, timeout=PATIENCE))

    def run(self, count, shared_keys):
        endings = collections.Counter()
        for action in self.choices.choices(list(EXPECTED), k=count):
            try:
                action(self, self.choices.choice(shared_keys))
                code = "OK"
            except grpc.RpcError as error:
                code = error.code().name
            assert code in EXPECTED[action], (action, code)
            endings[code] += 1
        return endings


EXPECTED = {
    Client.complete: {"OK"},
    Client.cancel: {"OK", "ABORTED"},
    Client.edit: {"OK", "ABORTED"},
    Client.hurry: {"DEADLINE_EXCEEDED", "ABORTED", "CANCELLED"},
    Client.renew: {"OK"},
    Client.wrong_key: {"UNAUTHENTICATED"},
    Client.bad_field: {"NOT_FOUND", "INVALID_ARGUMENT"},
    Client.malformed: {"INVALID_ARGUMENT", "UNIMPLEMENTED", "OK"},
}


def resident_megabytes(server):
    status = Path(f"/proc/{server.process.pid}/status").read_text()
    return int(re.search(r"RssAnon:\s+(\d+)", status)[1]) / 1000


def test_nothing_crashes_grows_or_stays_held(tmp_path, capsys):
    model = write_tiny_gemma4(tmp_path / "model", **LEAST_MODEL)
    (tmp_path / "keys").write_text("ann key-of-ann-0123456789\n")
    with contextlib.ExitStack() as stack:
        valkey = stack.enter_context(Valkey(tmp_path, "--appendfsync", "no"))
        worker = stack.enter_context(Worker(model, "--kv-tokens", 1024, **SMALL_QUARANTINE))
        fronts = [
            stack.enter_context(
                Coordinator([worker], "--api-keys", tmp_path / "keys", *store, **SMALL_QUARANTINE)
            )
            for store in ([], ["--store", valkey.url])
        ]
        keys = [
            [front.api.Prefill(prompt=ids([2]), metadata=KEY).session_id for _ in range(4)]
            for front in fronts
        ]
        clients = [(Client(fronts[n % 2], n), keys[n % 2]) for n in range(CLIENTS)]
        share = -(-CALLS // (ROUNDS * CLIENTS))
        endings, sizes = collections.Counter(), []
        for _ in range(ROUNDS):
            for counts in in_parallel(lambda each: each[0].run(share, each[1]), clients):
                endings += counts
            sizes.append([resident_megabytes(each) for each in (worker, *fronts)])

        worker.wait_until_idle()
        for front in fronts:
            wait_for(lambda front=front: front.metric("grpc_calls_open") == 0)
            assert front.metric("workers_lost_total") == 0
    with capsys.disabled():
        print(f"\n{endings.total()} calls: {dict(endings)}")
        for name, size in zip(
            ["worker", "memory store", "Valkey store"], zip(*sizes, strict=True), strict=True
        ):
            print(f"{name}: MB after each tenth:", *(f"{each:.1f}" for each in size))
    # The sanitizer's own allocator settles slowly. At exit it reports any lost block.
    if CALLS >= 100000:
        assert all(last < 1.05 * half for half, last in zip(sizes[4], sizes[-1], strict=True))

"""Good, cancelled, malformed and unauthenticated calls, mixed. Meant for the sanitizers."""

import collections
import contextlib
import itertools
import os
import random
import re
from pathlib import Path

import grpc
import pytest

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
SMALL_CACHES = ["--kv-tokens", 256, "--host-kv", "0.1MB"]  # Both tiers are soon full.
KEY = [("authorization", "Bearer key-of-ann-0123456789")]
# AddressSanitizer's quarantine and stack records would grow all through a run, and be most of the
# resident memory. These options keep them small.
SMALL_STORES = [
    "quarantine_size_mb=0",  # Blocks that leave it are scattered over every thread's cache.
    "thread_local_quarantine_size_kb=0",
    "max_uar_stack_size_log=16",  # Each thread touches its spare stack frames in rotation.
    "malloc_context_size=2",  # gRPC has no frame pointers, so longer call stacks are ever new.
]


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


def resident_kilobytes(server):
    status = Path(f"/proc/{server.process.pid}/status").read_text()
    return int(re.search(r"RssAnon:\s+(\d+)", status)[1])


def live_kilobytes(server):
    return int(server.metric("heap_bytes")) // 1024


def await_idle(worker, fronts):
    worker.wait_until_idle()
    for front in fronts:
        wait_for(lambda front=front: front.metric("grpc_calls_open") == 0)


# The sanitizer sees most with its usual stores, so a long soak is run both ways.
LONG_RUNS = {
    "usual": ([], [live_kilobytes]),
    "small": (SMALL_STORES, [live_kilobytes, resident_kilobytes]),
}
RUNS = LONG_RUNS if CALLS >= 100000 else {"short": ([], [])}


@pytest.mark.parametrize(("options", "measures"), RUNS.values(), ids=RUNS)
def test_nothing_crashes_grows_or_stays_held(options, measures, tmp_path, capsys):
    sanitizer = {"ASAN_OPTIONS": ":".join(options)}
    model = write_tiny_gemma4(tmp_path / "model", **LEAST_MODEL)
    (tmp_path / "keys").write_text("ann key-of-ann-0123456789\n")
    with contextlib.ExitStack() as stack:
        valkey = stack.enter_context(Valkey(tmp_path, "--appendfsync", "no"))
        worker = stack.enter_context(Worker(model, *SMALL_CACHES, **sanitizer))
        fronts = [
            stack.enter_context(
                Coordinator([worker], "--api-keys", tmp_path / "keys", *store, **sanitizer)
            )
            for store in ([], ["--store", valkey.url])
        ]
        keys = [
            [front.api.Prefill(prompt=ids([2]), metadata=KEY).session_id for _ in range(4)]
            for front in fronts
        ]
        clients = [(Client(fronts[n % 2], n), keys[n % 2]) for n in range(CLIENTS)]
        share = -(-CALLS // (ROUNDS * CLIENTS))
        servers = dict(zip(["worker", "in memory", "with Valkey"], [worker, *fronts], strict=True))
        endings, sizes = collections.Counter(), collections.defaultdict(list)
        for _ in range(ROUNDS):
            for counts in in_parallel(lambda each: each[0].run(share, each[1]), clients):
                endings += counts
            await_idle(worker, fronts)
            for measure, name in itertools.product(measures, servers):
                sizes[f"{name}, {measure.__name__}"].append(measure(servers[name]))
        assert not any(front.metric("workers_lost_total") for front in fronts)
    with capsys.disabled():
        print(f"\n{endings.total()} calls: {dict(endings)}")
        for name, each in sizes.items():
            print(f"{name}, after each tenth:", *each)
    assert all(each[-1] < 1.05 * each[ROUNDS // 2 - 1] for each in sizes.values())

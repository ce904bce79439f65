"""Two coordinators that share their sessions through Valkey."""

import contextlib
import re
import struct
from pathlib import Path

import grpc
import pytest

from tests.cluster.cluster import (
    Coordinator,
    Valkey,
    Worker,
    code_of,
    fake_dns,
    free_address,
    in_parallel,
)
from tests.e2e.harness import Completion, ids, random_ids, refused, wait_for


@pytest.fixture(scope="module")
def workers(model):
    with contextlib.ExitStack() as stack:
        yield in_parallel(lambda _: stack.enter_context(Worker(model)), range(2))


@pytest.fixture(scope="module")
def valkey(tmp_path_factory):
    with Valkey(tmp_path_factory.mktemp("valkey")) as running:
        yield running


@pytest.fixture(scope="module")
def replicas(workers, valkey):
    with contextlib.ExitStack() as stack:
        yield in_parallel(
            lambda _: stack.enter_context(Coordinator(workers, "--store", valkey.url)), range(2)
        )


def record(key, tenant=""):
    return f"sheaf:{{{tenant}}}:{key}"


def stored(valkey, key, tenant=""):
    packed = valkey.ask("HGET", record(key, tenant), "tokens")
    return list(struct.unpack(f"<{len(packed) // 4}i", packed))


def test_any_replica_serves_a_session_where_its_pages_are(replicas, valkey):
    for seed in range(3):
        prompt = random_ids(100, seed)
        key = replicas[0].api.Prefill(prompt=ids(prompt)).session_id
        made = replicas[1].decode(session_id=key, max_tokens=5)
        assert made.last.usage.cached_tokens == 96
        assert stored(valkey, key) == prompt + made.tokens
    assert valkey.ask("HGET", record(key), "version") == b"1"
    assert 3000 < int(valkey.ask("TTL", record(key))) <= 3600
    replicas[1].api.Release(session_id=key)
    with refused("NOT_FOUND"):
        replicas[0].decode(session_id=key)


@pytest.mark.parametrize("newer", [0, 1])
def test_a_newer_call_on_any_replica_ends_the_running_one(replicas, valkey, newer):
    key = replicas[0].api.Prefill(prompt=ids([2, 3])).session_id
    older = replicas[0].api.Decode(session_id=key, ignore_eos=True)
    next(older)
    replicas[newer].api.Prefill(session_id=key, offset=2, prompt=ids([4]))
    with refused("ABORTED", "call"):
        list(older)
    assert stored(valkey, key) == [2, 3, 4]


def test_a_paused_replica_cannot_overwrite_a_newer_call(replicas, valkey, workers):
    key = replicas[0].api.Prefill(prompt=ids([2, 3])).session_id
    older = replicas[0].api.Decode(session_id=key, max_tokens=1000, ignore_eos=True)
    next(older)
    replicas[0].pause()
    try:
        made = replicas[1].decode(session_id=key, offset=2, prompt=ids([4]), max_tokens=5)
        for worker in workers:
            worker.wait_until_idle()
    finally:
        replicas[0].resume()
    with refused("ABORTED"):
        list(older)
    assert stored(valkey, key) == [2, 3, 4, *made.tokens]


def test_a_killed_replica_loses_no_finished_call(replicas, valkey, workers, quiet):
    with Coordinator(workers, "--store", valkey.url) as doomed:
        key = doomed.api.Prefill(prompt=ids([2, 3])).session_id
        first = doomed.decode(session_id=key, max_tokens=5).tokens
        broken = doomed.api.Decode(session_id=key, sampling={"temperature": 0}, ignore_eos=True)
        second = list(next(broken).tokens)
        doomed.kill()
    third = replicas[0].decode(session_id=key, offset=7, prompt=ids(second), max_tokens=5).tokens
    made = first + second + third
    assert made == quiet.decode(prompt=ids([2, 3]), max_tokens=len(made)).tokens
    assert stored(valkey, key) == [2, 3, *made]


def test_a_killed_store_fails_only_session_calls_and_loses_none(replicas, valkey):
    front = replicas[0]
    keys = in_parallel(lambda n: front.api.Prefill(prompt=ids([2, n])).session_id, range(16))
    made = in_parallel(lambda key: front.decode(session_id=key, max_tokens=4).tokens, keys)
    unfinished = front.unread_stream(session_id=keys[0], max_tokens=1000)
    next(unfinished)
    valkey.kill()
    try:
        with refused("UNAVAILABLE", "store"):
            front.decode(session_id=keys[1])
        with refused("UNAVAILABLE", "store"):
            front.api.Prefill(prompt=ids([2]))
        with refused("UNAVAILABLE", "store"):
            Completion(unfinished)
        assert len(front.decode(prompt=ids([2]), max_tokens=3).tokens) == 3
        assert front.get("/livez")[0] == front.get("/readyz")[0] == 200
    finally:
        valkey.start()
    assert [stored(valkey, key) for key in keys] == [[2, n, *m] for n, m in enumerate(made)]
    assert front.api.Prefill(session_id=keys[1]).length == 6


def test_a_record_that_it_cannot_read_is_left_alone(replicas, valkey):
    key = replicas[0].api.Prefill(prompt=ids([2, 3])).session_id
    valkey.ask("HSET", record(key), "tokens", "odd")
    with refused("DATA_LOSS", "damaged"):
        replicas[0].decode(session_id=key)
    valkey.ask("HSET", record(key), "version", 3)
    with refused("FAILED_PRECONDITION", "version"):
        replicas[0].decode(session_id=key)


def test_a_full_store_refuses_calls(replicas, valkey):
    valkey.ask("CONFIG", "SET", "maxmemory", 1)
    try:
        with refused("RESOURCE_EXHAUSTED", "full"):
            replicas[0].api.Prefill(prompt=ids([2]))
    finally:
        valkey.ask("CONFIG", "SET", "maxmemory", 0)


def test_sessions_are_capped_until_they_expire(workers, valkey):
    with Coordinator(workers, "--store", valkey.url + "/1", "--tenant-sessions", 1) as capped:
        with refused("INVALID_ARGUMENT"):
            capped.api.Prefill(prompt=ids([-1]))
        key = capped.api.Prefill(prompt=ids([2])).session_id
        with refused("RESOURCE_EXHAUSTED", "1 sessions"):
            capped.api.Prefill(prompt=ids([2]))
        with Coordinator(workers, "--store", valkey.url + "/1", "--session-ttl", 0.05) as brief:
            brief.api.Prefill(session_id=key)
            wait_for(lambda: valkey.ask("-n", 1, "EXISTS", record(key)) == b"0")
        capped.api.Prefill(prompt=ids([2]))


def test_a_session_that_version_0_1_0_stored_resumes(replicas, valkey, quiet):
    """The file has the commands that recreate its keys. It must never be written again."""
    commands = Path("tests/cluster/session_0.1.0.txt").read_bytes()
    valkey.ask(given=commands)
    key = commands.split()[1].decode().removeprefix(record(""))
    tokens = [2, 300, 17, 511, 260, 78, 160, 441, 441]
    made = replicas[0].decode(session_id=key, max_tokens=8)
    assert made.last.usage.prompt_tokens == len(tokens)
    assert made.tokens == quiet.decode(prompt=ids(tokens), max_tokens=8).tokens
    assert stored(valkey, key) == tokens + made.tokens


def test_a_full_store_refuses_and_evicts_only_the_tenant_that_holds_most(workers, tmp_path):
    keys = tmp_path / "keys"
    keys.write_text("".join(f"{name} {name * 8}\n" for name in ["ann", "bob", "eve"]))
    with (
        Valkey(tmp_path, "--appendonly", "no") as own,
        Coordinator(workers, "--store", own.url, "--api-keys", keys) as front,
    ):

        def start(tenant, count):
            """Sessions of 32 kB, until there are `count` or one is refused."""
            started, metadata = [], [("authorization", f"Bearer {tenant * 8}")]
            with contextlib.suppress(grpc.RpcError):
                while len(started) < count:
                    key = front.api.Prefill(prompt=ids([2]), metadata=metadata).session_id
                    more = {"prompt": ids([3] * 8000), "max_tokens": 0, "metadata": metadata}
                    front.decode(session_id=key, **more)
                    started.append(key)
            return started

        def left(tenant, started):
            return [key for key in started if own.ask("EXISTS", record(key, tenant)) == b"1"]

        def used_bytes():
            return int(re.search(rb"used_memory:(\d+)", own.ask("INFO", "memory"))[1])

        anns = start("ann", 2)
        limit = used_bytes() + (1 << 20)
        own.ask("CONFIG", "SET", "maxmemory", limit)
        eves = start("eve", 100)
        assert 15 < len(eves) < 100 and not front.metric("sessions_evicted_total")
        bobs = start("bob", 6)
        assert len(bobs) == 6 and len(start("ann", 1)) == 1
        assert (left("ann", anns), left("bob", bobs)) == (anns, bobs)
        kept = left("eve", eves)
        assert kept == eves[-len(kept) :] and 4 <= len(eves) - len(kept) <= 14
        assert front.metric("sessions_evicted_total") == len(eves) - len(kept)
        bobs += start("bob", 100)
        assert abs(len(left("bob", bobs)) - len(left("eve", eves))) <= 3
        assert left("ann", anns) == anns and used_bytes() < limit + (256 << 10)


def test_a_new_primary_is_followed(workers, tmp_path_factory):
    records = tmp_path_factory.mktemp("names") / "records"
    with Valkey(tmp_path_factory.mktemp("old"), "--repl-diskless-sync-delay", 0) as old:
        records.write_text(old.host)
        following, url = ["--replicaof", old.host, old.port], f"valkey://workers.test:{old.port}"
        with (
            Valkey(tmp_path_factory.mktemp("new"), *following) as new,
            Coordinator(workers, "--store", url, **fake_dns(records)) as front,
        ):
            key = front.api.Prefill(prompt=ids([2, 3])).session_id
            wait_for(lambda: stored(new, key) == [2, 3])
            old.ask("REPLICAOF", *free_address().split(":"))
            with refused("UNAVAILABLE", "replica"):
                front.api.Prefill(session_id=key)
            new.ask("REPLICAOF", "NO", "ONE")
            records.write_text(f"{old.host} {new.host}")
            front.api.Prefill(session_id=key, prompt=ids([4]))
            assert stored(new, key) == [2, 3, 4]
            old.ask("REPLICAOF", "NO", "ONE")
            new.ask("REPLICAOF", *free_address().split(":"))
            records.write_text(old.host)
            assert front.api.Prefill(session_id=key).length == 2


def test_a_connection_that_fails_at_once_fails_only_its_calls(workers, tmp_path):
    records = tmp_path / "records"
    records.write_text("fe80::1")  # with no interface, so `connect` refuses it unsent
    with Coordinator(workers, "--store", "valkey://workers.test", **fake_dns(records)) as front:
        for _ in range(3):
            with refused("UNAVAILABLE", "out of reach"):
                front.api.Prefill(prompt=ids([2]))


def test_a_password_comes_from_a_file_that_may_change(workers, tmp_path):
    password = tmp_path / "password"
    password.write_text("the old one")
    with Valkey(tmp_path, "--requirepass", "p@ss: w\u00f6rd") as own:
        options = ["--store", own.url, "--store-password-file", password]
        with Coordinator(workers, *options) as front:
            with refused("UNAVAILABLE", "WRONGPASS"):
                front.api.Prefill(prompt=ids([2]))
            password.write_text('\ufeff# Valkey\r\n"p@ss: w\u00f6rd" \r\n', encoding="utf-8")
            wait_for(lambda: code_of(lambda: front.api.Prefill(prompt=ids([2]))) == "OK")

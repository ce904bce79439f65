"""Two coordinators that share their sessions through Valkey."""

import contextlib
import struct

import pytest

from tests.cluster.cluster import Coordinator, Valkey, Worker, in_parallel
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


def record(key):
    return "sheaf:{}:" + key


def stored(valkey, key):
    packed = valkey.ask("HGET", record(key), "tokens")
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
    valkey.ask("HSET", record(key), "version", 2)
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

"""A coordinator without faults: members, models, routing, limits, the drain, logs and status."""

import contextlib
import json
import signal
from types import SimpleNamespace

import grpc
import pytest

from tests.cluster.cluster import Coordinator, Worker, fake_dns, in_parallel
from tests.e2e.harness import (
    BEYOND_BUFFERS,
    Completion,
    ids,
    random_ids,
    refused,
    sheaf,
    wait_for,
)


@pytest.fixture(scope="module")
def pair(model):
    with contextlib.ExitStack() as stack:
        workers = in_parallel(lambda _: stack.enter_context(Worker(model)), range(2))
        yield workers, stack.enter_context(Coordinator(workers))


def line_of(server, request_id):
    return wait_for(lambda: [c for c in server.calls() if c["request_id"] == request_id])[0]


def test_it_answers_as_a_lone_server_does(pair, quiet):
    workers, coordinator = pair
    request = {"prompt": {"text": "the rain"}, "sampling": {"seed": 3}, "max_tokens": 20}
    made, expected = coordinator.decode(**request), quiet.decode(**request)
    assert (made.tokens, made.text, made.replies[0].seed) == (expected.tokens, expected.text, 3)
    for method, fields in ("Tokenize", {"text": "the rain"}), ("ListModels", {}):
        answers = [getattr(each.api, method)(**fields) for each in (coordinator, quiet)]
        assert answers[0].SerializeToString() == answers[1].SerializeToString()
    with refused("NOT_FOUND", "model"):
        coordinator.decode(model="other", prompt=ids([2]))
    with refused("NOT_FOUND", "session"):
        coordinator.decode(session_id="0" * 40)
    coordinator.api.Prefill(prompt=ids([2]))
    assert [worker.metric("sessions") for worker in workers] == [0, 0]


def test_sessions_and_prefixes_stay_with_their_pages(pair):
    _, coordinator = pair
    prompts = [random_ids(300, seed) for seed in range(3)]
    keys = [coordinator.api.Prefill(prompt=ids(prompt)).session_id for prompt in prompts]
    for key, prompt in zip(keys, prompts, strict=True):
        assert coordinator.decode(session_id=key, max_tokens=2).last.usage.cached_tokens == 288
        assert coordinator.decode(prompt=ids(prompt), max_tokens=2).last.usage.cached_tokens == 288


def test_a_client_can_resume_with_its_penalties(pair):
    _, coordinator = pair
    sampling = {"seed": 1, "presence_penalty": 2}
    whole = coordinator.decode(prompt=ids([2, 3]), sampling=sampling, max_tokens=100).tokens
    rest = {"prompt": ids([2, 3, *whole[:50]]), "sampling": sampling, "max_tokens": 50}
    assert coordinator.decode(**rest, generated_from=2).tokens == whole[50:]
    assert coordinator.decode(**rest).tokens != whole[50:]
    with refused("OUT_OF_RANGE", "generated_from"):
        coordinator.decode(**rest, generated_from=53)


def test_both_roles_log_and_count_a_call(pair):
    workers, coordinator = pair
    before = coordinator.metric("generated_tokens_total")
    count = 400  # A few could all come in the first reply, which leaves no time of decoding.
    request = {"prompt": {"text": "confidential"}, "max_tokens": count, "ignore_eos": True}
    stream = coordinator.api.Decode(**request, metadata=[("x-request-id", 'my"id')])
    Completion(stream)
    assert ("x-request-id", 'my"id') in stream.initial_metadata()
    relayed = line_of(coordinator, 'my"id')
    (worker,) = (each for each in workers if each.address == relayed["worker"])
    for line in relayed, line_of(worker, 'my"id'):
        assert (line["message"], line["status"]) == ("Decode", "OK")
        assert line["generated_tokens"] == count
        assert line["queue_ms"] >= 0 and line["prefill_ms"] > 0 and line["decode_ms"] > 0
    assert coordinator.metric("generated_tokens_total") == before + count
    assert coordinator.metric("first_token_seconds_count") > 0
    assert "confidential" not in coordinator.log() + worker.log()


def test_status_shows_workers_and_models_are_chosen_by_name(pair, model):
    (first, _), _ = pair
    with (
        Worker(model, "--name", "other", "--context", 64) as other,
        Coordinator([first, other]) as coordinator,
    ):
        listed = {each.name: each.context_length for each in coordinator.api.ListModels().models}
        assert listed.keys() == {"tiny", "other"} and listed["other"] == 64
        with refused("INVALID_ARGUMENT", "`model` must be set"):
            coordinator.decode(prompt=ids([2]))
        key = coordinator.api.Prefill(model="other", prompt=ids([2] * 60)).session_id
        assert len(coordinator.decode(session_id=key).tokens) == 4
        with refused("NOT_FOUND", "session"):
            coordinator.decode(model="tiny", session_id=key)
        for target in f"--server={coordinator.address}", f"--url=http://{coordinator.http}":
            bench = ["bench", target, "--prompt-tokens", 64, "--max-tokens", 1, "--model"]
            assert "tiny: 4 calls" in sheaf(*bench, "tiny").stdout
            assert "more than the context of 64" in sheaf(*bench, "other", code=1).stderr
        too_long = ["--server", coordinator.address, "--prompt-ids", ",".join("2" * 70), "--model"]
        for command in ["score"], ["generate", "--max-tokens", 1]:
            sheaf(*command, *too_long, "tiny")
            assert "64" in sheaf(*command, *too_long, "other", code=1).stderr

        other.kill()
        coordinator.await_workers(1)
        with refused("UNAVAILABLE", "no worker"):
            coordinator.decode(session_id=key, offset=1)
        shown = json.loads(sheaf("status", "--server", coordinator.address, "--json").stdout)
        states = [(each["address"], each["state"]) for each in shown["workers"]]
        assert states == [(first.address, "ready"), (other.address, "down")]
        assert "ready: 1 of 2" in sheaf("status", "--server", coordinator.address).stdout
    assert "tiny" in sheaf("status", "--server", first.address).stdout


def test_overload_is_refused_with_a_hint(model):
    with (
        Worker(model, "--max-streams", 1, "--max-queue", 1) as worker,
        Coordinator([worker]) as coordinator,
    ):
        streams = [coordinator.api.Decode(prompt=ids([2]), ignore_eos=True)]
        next(streams[0])  # or it could be the one that waits, with the second still on its way
        streams.append(coordinator.api.Decode(prompt=ids([2]), ignore_eos=True))
        wait_for(
            lambda: worker.metric("requests_running") == worker.metric("requests_waiting") == 1
        )
        wait_for(lambda: coordinator.metric("requests_waiting") == 1)
        with pytest.raises(grpc.RpcError, match="RESOURCE_EXHAUSTED") as caught:
            coordinator.api.Prefill(prompt=ids([2]))
        assert ("retry-after", "1") in caught.value.trailing_metadata()
        for stream in streams:
            stream.cancel()
        worker.wait_until_idle()


def test_a_lone_worker_finishes_its_streams_and_so_does_a_coordinator(model):
    with Worker(model) as worker, Coordinator([worker], "--drain-delay", 60) as coordinator:
        stream = coordinator.unread_stream(max_tokens=BEYOND_BUFFERS)
        first = next(stream)
        coordinator.process.terminate()
        wait_for(lambda: coordinator.get("/readyz")[0] == 503)
        assert len(coordinator.decode(prompt=ids([2]), max_tokens=3).tokens) == 3
        worker.process.terminate()
        assert len(Completion([first, *stream]).tokens) == BEYOND_BUFFERS
        assert worker.process.wait() == 0 and coordinator.metric("failovers_total") == 0
        coordinator.expected_exit = 128 + signal.SIGTERM


def test_a_name_is_resolved_again_as_workers_come_and_go(model, tmp_path):
    records = tmp_path / "records"
    with Worker(model, "--listen", "127.0.0.2:0") as first:
        port = first.address.split(":")[1]
        name = SimpleNamespace(address=f"workers.test:{port}")
        records.write_text("")
        with (
            Worker(model, "--listen", f"127.0.0.3:{port}") as second,
            Coordinator([name], ready=False, **fake_dns(records)) as coordinator,
        ):
            assert (coordinator.get("/livez")[0], coordinator.get("/readyz")[0]) == (200, 503)
            with refused("UNAVAILABLE"):
                coordinator.decode(prompt=ids([2]))
            records.write_text("127.0.0.2")
            coordinator.await_workers(1)
            stream = coordinator.api.Decode(prompt=ids([2]), ignore_eos=True)
            next(stream)
            records.write_text("127.0.0.3")
            wait_for(lambda: second.metric("requests_running") == 1)
            first.kill()
            wait_for(lambda: coordinator.metric("workers_known") == 1)
            stream.cancel()


def test_bad_usage_is_named():
    assert "--workers is missing" in sheaf("coordinator", code=2).stderr
    ports = {
        "SHEAF_LISTEN": "127.0.0.1:0",
        "SHEAF_ADMIN": "127.0.0.1:0",
        "SHEAF_HTTP": "127.0.0.1:0",
    }
    assert "HOST:PORT" in sheaf("coordinator", "--workers", "nowhere", code=1, **ports).stderr
    store = ["--store", "http://:sesame@127.0.0.1"]
    said = sheaf("coordinator", "--workers", "127.0.0.1:0", *store, code=1, **ports).stderr
    assert "valkey[s]://" in said and "sesame" not in said

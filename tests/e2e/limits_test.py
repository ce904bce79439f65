"""A server at its limits: full, short of pages, slowly read, starting and stopping."""

import signal
import socket

import pytest

from tests.e2e.harness import (
    BEYOND_BUFFERS,
    PATIENCE,
    Completion,
    Server,
    assert_same_tokens,
    ids,
    random_ids,
    refused,
    wait_for,
)


def calls_held(server):
    return server.metric("requests_running") + server.metric("requests_waiting")


def test_a_cancel_frees_its_pages(server):
    stream = server.unread_stream()
    next(stream)
    wait_for(lambda: server.metric("kv_usage_ratio") > 0)
    stream.cancel()
    server.wait_until_idle()


def test_a_deadline_frees_its_pages(server):
    stream = server.unread_stream(timeout=0.5)
    wait_for(stream.done)
    with refused("DEADLINE_EXCEEDED"):
        list(stream)
    server.wait_until_idle()


def test_a_full_queue_refuses_calls(model):
    with Server(model, "--max-streams", 1, "--max-queue", 1) as server:
        streams = [server.unread_stream(), server.unread_stream()]
        wait_for(lambda: calls_held(server) == 2)
        with refused("RESOURCE_EXHAUSTED", "retry"):
            server.api.Prefill(prompt=ids([2, 3]))
        streams[0].cancel()
        wait_for(lambda: calls_held(server) == 1)
        assert len(server.decode(prompt=ids([2, 3]), max_tokens=5).tokens) == 5


def test_a_slow_reader_holds_up_nobody_and_loses_nothing(model):
    with Server(model, "--max-streams", 1) as server:
        expected = Completion(server.unread_stream(max_tokens=BEYOND_BUFFERS))
        slow = server.unread_stream(max_tokens=BEYOND_BUFFERS)
        first = next(slow)
        assert len(server.decode(prompt=ids([4, 5]), max_tokens=5).tokens) == 5
        assert server.metric("preemptions_total") > 0
        assert_same_tokens(Completion([first, *slow]).tokens, expected.tokens)


def test_a_stalled_reader_and_an_idle_session_are_dropped(model):
    with Server(model, "--stall-timeout", 1, "--session-ttl", 0.2) as server:
        key = server.api.Prefill(prompt=ids([2, 3])).session_id
        stalled = server.unread_stream()
        wait_for(lambda: server.metric("grpc_stalls_total") == 1)
        server.wait_until_idle()
        stalled.cancel()
        wait_for(lambda: server.metric("sessions") == 0)
        with refused("NOT_FOUND", "expired"):
            server.decode(session_id=key)


def test_preempted_streams_give_the_same_tokens(model):
    requests = [
        {
            "prompt": ids(random_ids(40 + seed, seed)),
            "sampling": {"seed": seed, "frequency_penalty": 0.5, "repetition_penalty": 1.2},
            "max_tokens": 120,
            "ignore_eos": True,
        }
        for seed in range(4)
    ]
    with Server(model, "--kv-tokens", 256, "--step-tokens", 24) as server:
        alone = [server.decode(**request).tokens for request in requests]

        def run_together():
            streams = [server.api.Decode(**request) for request in requests]
            for stream, expected in zip(streams, alone, strict=True):
                assert_same_tokens(Completion(stream).tokens, expected)
            return server.metric("preemptions_total") > 0

        wait_for(run_together)
        server.wait_until_idle()


def test_batches_hits_and_cuts_give_the_same_tokens(model):
    """The window is 48 tokens: a cut to 390 is in mid-page, and one to 70 far beyond it."""
    prompt, lengths = random_ids(400, 7), [70, 96, 390, 400]
    rules = {"sampling": {"seed": 3, "repetition_penalty": 1.2}, "max_tokens": 24}
    alone = []
    for length in lengths:
        with Server(model) as fresh:
            alone.append(fresh.decode(prompt=ids(prompt[:length]), **rules).tokens)

    with Server(model, "--step-tokens", 50) as server:
        requests = [{"prompt": ids(prompt[:n]), "ignore_eos": True, **rules} for n in lengths]
        batched = [server.api.Decode(**request) for request in requests]
        for stream, expected in zip(batched, alone, strict=True):
            assert_same_tokens(Completion(stream).tokens, expected)
        key = server.api.Prefill(prompt=ids(prompt)).session_id
        for length, expected in reversed(list(zip(lengths, alone, strict=True))):
            cut = server.decode(session_id=key, offset=length, **rules)
            assert cut.last.usage.cached_tokens == (length - 1) // 32 * 32
            assert_same_tokens(cut.tokens, expected)


def test_sigterm_lets_streams_finish(model):
    with Server(model, "--drain-timeout", PATIENCE) as server:
        stream = server.unread_stream(max_tokens=BEYOND_BUFFERS)
        first = next(stream)
        server.process.terminate()
        wait_for(lambda: server.get("/readyz")[0] == 503)
        assert server.get("/livez")[0] == 200
        assert len(Completion([first, *stream]).tokens) == BEYOND_BUFFERS
        server.process.wait(PATIENCE)


def test_the_drain_has_a_time_limit(model):
    with Server(model, "--drain-timeout", 0.1) as server:
        stream = server.unread_stream()
        next(stream)
        server.process.terminate()
        server.process.wait(PATIENCE)
        with refused("UNAVAILABLE"):
            list(stream)


@pytest.fixture
def silent_hub():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        yield f"http://127.0.0.1:{listener.getsockname()[1]}"


def test_ports_answer_and_a_signal_exits_during_the_load(silent_hub, tmp_path):
    hub = {"HF_ENDPOINT": silent_hub, "HF_HUB_ETAG_TIMEOUT": "600", "HF_HUB_OFFLINE": "0"}
    local = {"HF_HOME": str(tmp_path), "HF_TOKEN": "", "no_proxy": "127.0.0.1"}
    with Server("some/model", ready=False, **hub, **local) as server:
        assert (server.get("/livez")[0], server.get("/readyz")[0]) == (200, 503)
        assert server.health() == "NOT_SERVING"
        with refused("UNAVAILABLE", "loading"):
            server.api.ListModels()
        server.expected_exit = 128 + signal.SIGTERM

"""Workers die, hang, drain and are cut off under load, and no client can tell."""

import contextlib
import itertools
import os
import random
import shutil

import grpc
import pytest
from tokenizers import Tokenizer

from tests.cluster.cluster import Coordinator, Slot, in_parallel
from tests.cluster.conversations import Conversation, Crowd, plan, where_resumed
from tests.drafters import planted
from tests.e2e.harness import CONTEXT, Completion, Server, ids, random_ids, refused, wait_for
from tests.oracle.tiny import write_tiny_gemma4
from tools.synthetic.folder import write_checkpoint
from tools.synthetic.qwen3_5 import Qwen35

FAULTS = int(os.environ.get("FAULTS", 5))
# Too few pages for a worker's streams, so some are parked in host memory when a fault comes.
CROWDED = ["--kv-tokens", 768 if FAULTS >= 100 else 384, "--host-kv", "20MB"]


@contextlib.contextmanager
def cluster(model, count, *options, poison=None, sizes=()):
    with contextlib.ExitStack() as stack:
        slots = in_parallel(
            lambda _: stack.enter_context(Slot(model, *sizes, poison=poison)), range(count)
        )
        yield slots, stack.enter_context(Coordinator(slots, *options))


def kill(slot, noticed):
    slot.worker.kill()
    noticed()
    slot.restart()


def drain(slot, noticed):
    slot.worker.process.terminate()
    noticed()
    slot.restart()


def pause(slot, noticed):
    slot.worker.pause()
    noticed()
    slot.worker.resume()


def silence(slot, noticed):
    slot.silence()
    noticed()
    slot.cut = False


def reset(slot, noticed):
    slot.cut = True
    slot.reset()
    noticed()
    slot.cut = False


def inflict_faults(slots, coordinator, crowd, count):
    """Goes on until so many faults have moved streams, and returns how many each moved."""
    choices = random.Random(5)
    hits = []
    faults = itertools.cycle([kill, pause, drain, silence, reset])
    fault = next(faults)
    while len(hits) < count:
        crowd.await_progress()
        before = coordinator.metric("failovers_total")
        fault(
            choices.choice(slots),
            lambda: wait_for(lambda: coordinator.metric("workers_ready") < len(slots)),
        )
        coordinator.await_workers(len(slots))
        if moved := coordinator.metric("failovers_total") - before:
            hits.append(moved)
            fault = next(faults)
    return hits


def test_faults_change_no_token_text_or_session(model, quiet, capsys):
    planned = plan(quiet, 60 if FAULTS >= 100 else 20)
    with (
        cluster(model, 3, "--worker-timeout", 1.5, sizes=CROWDED) as (slots, coordinator),
        Crowd(coordinator.api, planned) as crowd,
    ):
        hits = inflict_faults(slots, coordinator, crowd, FAULTS)
        lines = [line for slot in slots for line in slot.past_calls + slot.worker.calls()]
        wait_for(lambda: any(slot.worker.metric("host_kv_restores_total") for slot in slots))

    tokenizer = Tokenizer.from_file(str(model / "tokenizer.json"))
    places = [where_resumed(planned, line, tokenizer) for line in lines]
    in_character, in_stop = map(sum, zip(*places, strict=True))
    with capsys.disabled():
        print(
            f"\n{len(hits)} faults moved {sum(hits):.0f} streams: at least {in_character} inside a"
            f" character and {in_stop} inside a stop string"
        )
    assert FAULTS < 100 or (in_character and in_stop)


@pytest.mark.parametrize("family", ["gemma", "hybrid"])
def test_streams_move_between_drafters(tmp_path, capsys, family):
    """A CPU drafts only for a few streams, so there are about as many as workers."""
    if family == "hybrid":  # `auto` takes its MTP layer.
        target, drafters = planted.write_hybrid(tmp_path / "target"), ["auto", "auto"]
    else:
        target = planted.write_target(tmp_path / "target")
        drafters = [write(tmp_path / kind, target) for kind, write in planted.WRITERS.items()]
    with Server(target, "--draft", "none", OMP_NUM_THREADS="1") as plain:
        conversations = [Conversation(seed, 100, penalty=0.05) for seed in range(4)]
        planned = [(each, each.hold(plain.api)) for each in conversations]
    with contextlib.ExitStack() as stack:
        slots = in_parallel(
            lambda draft: stack.enter_context(Slot(target, "--draft", draft)), [*drafters, "lookup"]
        )
        coordinator = stack.enter_context(Coordinator(slots, "--worker-timeout", 1.5))
        with Crowd(coordinator.api, planned) as crowd:
            hits = inflict_faults(slots, coordinator, crowd, FAULTS if FAULTS >= 100 else 1)
            wait_for(
                lambda: any(slot.worker.metric("draft_accepted_tokens_total") for slot in slots)
            )
    with capsys.disabled():
        print(f"\n{len(hits)} faults moved {sum(hits):.0f} streams between drafters")


def long_request(seed):
    return {
        "prompt": ids(random_ids(20, seed)),
        "sampling": {"seed": seed, "frequency_penalty": 0.5},
        "max_tokens": 100,
        "ignore_eos": True,
    }


def start_streams(coordinator, seeds):
    """Each has had its first token."""
    streams = [coordinator.api.Decode(**long_request(seed)) for seed in seeds]
    return [itertools.chain([next(stream)], stream) for stream in streams]


def tokens_of(server, seeds):
    return in_parallel(lambda seed: server.decode(**long_request(seed)).tokens, seeds)


def test_a_failover_rebuilds_a_recurrent_state(tmp_path):
    write_checkpoint(tmp_path, Qwen35(max_position_embeddings=CONTEXT).tiny())
    with cluster(tmp_path, 2) as (slots, coordinator):
        expected = tokens_of(coordinator, range(4))
        while not coordinator.metric("failovers_total"):  # The streams may end before the kill.
            streams = start_streams(coordinator, range(4))
            busiest = max(slots, key=lambda slot: slot.worker.metric("requests_running"))
            busiest.worker.kill()
            assert [Completion(stream).tokens for stream in streams] == expected
            busiest.restart()
            coordinator.await_workers(2)


def test_a_poisonous_request_fails_alone(model, quiet):
    poison = list(range(100, 120))
    with cluster(model, 2, poison=bytes(poison)) as (slots, coordinator):
        neighbours = start_streams(coordinator, range(31))
        poisonous = coordinator.api.Decode(prompt=ids(poison))
        deaths = 0

        def restart_the_dead():
            nonlocal deaths
            ended = poisonous.done()
            for slot in slots:
                if slot.worker.expected_exit:  # Its sockets close before its process ends.
                    deaths += 1
                    slot.restart()
            return ended

        wait_for(restart_the_dead)
        with refused("INTERNAL", "three workers"):
            next(poisonous)
        assert deaths == 3
        assert [Completion(each).tokens for each in neighbours] == tokens_of(quiet, range(31))
        assert coordinator.metric("poisonous_calls_total") == 1


def test_new_weights_roll_in_under_load(model, quiet, tmp_path):
    newer = write_tiny_gemma4(tmp_path, seed=1, max_position_embeddings=CONTEXT)
    with Server(newer, "--kv-tokens", CONTEXT, OMP_NUM_THREADS="1") as reference:
        new_tokens = tokens_of(reference, range(8))
        new_fingerprint = reference.api.ListModels().models[0].fingerprint
        new_turn = reference.decode(prompt=ids([2, 3, 4]), max_tokens=8).tokens
    old_tokens = tokens_of(quiet, range(8))

    with cluster(model, 2) as (slots, coordinator):
        key = coordinator.api.Prefill(prompt=ids([2, 3, 4])).session_id
        waves = []
        for slot in slots:
            waves.append(start_streams(coordinator, range(8)))
            slot.worker.process.terminate()
            wait_for(lambda: coordinator.metric("workers_ready") == 1)
            waves.append(start_streams(coordinator, range(8)))
            slot.restart(newer)
            coordinator.await_workers(2)
        made = [[Completion(stream).tokens for stream in wave] for wave in waves]
        assert made[0] == made[1] == old_tokens
        assert all(one in pair for one, *pair in zip(made[2], old_tokens, new_tokens, strict=True))
        assert made[3] == new_tokens
        assert coordinator.decode(session_id=key, max_tokens=8).tokens == new_turn
        assert [each.fingerprint for each in coordinator.api.ListModels().models] == [
            new_fingerprint
        ]


def test_a_stream_waits_for_its_own_weights_and_not_for_ever(model, tmp_path):
    newer = write_tiny_gemma4(tmp_path, seed=1, max_position_embeddings=CONTEXT)
    with cluster(model, 1, "--failover-timeout", 1.5) as ((slot,), coordinator):
        stream = coordinator.api.Decode(prompt=ids([2, 3]), ignore_eos=True)
        next(stream)
        slot.worker.kill()
        coordinator.await_workers(0)
        with refused("UNAVAILABLE", "no worker"):
            coordinator.decode(prompt=ids([2, 3]))
        slot.restart(newer)
        with pytest.raises(grpc.RpcError, match="no worker took over"):
            list(stream)


def test_a_session_does_not_move_to_another_tokenizer(model, tmp_path):
    other = shutil.copytree(model, tmp_path / "other")
    tokenizer = other / "tokenizer.json"
    tokenizer.write_text(tokenizer.read_text().replace("<pad>", "<gap>"))
    with cluster(model, 1) as ((slot,), coordinator):
        key = coordinator.api.Prefill(prompt=ids([2, 3])).session_id
        slot.worker.kill()
        coordinator.await_workers(0)
        slot.restart(other)
        coordinator.await_workers(1)
        assert coordinator.api.Tokenize(text="<gap>").ids == [2, 0]

        def is_unknown():
            with pytest.raises(grpc.RpcError) as caught:
                coordinator.api.Prefill(session_id=key)
            return caught.value.code().name == "NOT_FOUND"

        wait_for(is_unknown)

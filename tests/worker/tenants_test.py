"""One caller takes all that it can, and another is served before it has finished anything."""

import contextlib
from functools import partial

import pytest

from tests.cluster.cluster import Coordinator, Worker
from tests.e2e.harness import ids, random_ids, refused, wait_for
from tests.oracle.tiny import write_tiny_gemma4

SLOTS, QUEUE, CONTEXT = 64, 192, 131072
TENANTS = ["hog", "other", "coordinator"]
ENDLESS = {"ignore_eos": True, "max_tokens": 30000}


def key_of(tenant):
    return f"key-of-{tenant}-0123456789"


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    folder = tmp_path_factory.mktemp("tenants")
    model = write_tiny_gemma4(folder, tokenizer=False, max_position_embeddings=CONTEXT)
    keys, own = folder / "keys", folder / "own"
    keys.write_text("".join(f"{tenant} {key_of(tenant)}\n" for tenant in TENANTS))
    own.write_text(key_of("coordinator"))
    sizes = ["--max-streams", SLOTS, "--max-queue", QUEUE, "--kv-tokens", CONTEXT]
    with (
        Worker(model, "--api-keys", keys, *sizes) as worker,
        Coordinator([worker], "--api-keys", keys, "--api-key-file", own) as coordinator,
    ):
        yield worker, coordinator


@pytest.fixture
def worker(cluster):
    yield cluster[0]
    cluster[0].wait_until_idle()


@pytest.fixture(params=["direct", "relayed"])
def decode(request, cluster):
    """Starts a Decode as a tenant. Those that are still open at the end are cancelled."""
    server = cluster[request.param == "relayed"]
    with contextlib.ExitStack() as open_calls:

        def start(tenant, **fields):
            metadata = [("authorization", f"Bearer {key_of(tenant)}")]
            stream = server.api.Decode(metadata=metadata, **fields)
            open_calls.callback(stream.cancel)
            return stream

        yield start


def short_chat(decode, tenant, seed):
    *_, last = decode(tenant, prompt=ids(random_ids(64, seed)), max_tokens=4, ignore_eos=True)
    assert last.usage.completion_tokens == 4


def calls_on(worker):
    return worker.metric("requests_running") + worker.metric("requests_waiting")


def test_choices_that_fill_every_slot_and_the_queue_shut_out_nobody(worker, decode):
    choice = partial(decode, "hog", prompt=ids([2, 3]), group_id=7, **ENDLESS)
    choices = [choice() for _ in range(SLOTS + QUEUE)]
    wait_for(lambda: calls_on(worker) == len(choices))
    with refused("RESOURCE_EXHAUSTED"):
        next(choice())
    for seed, tenant in enumerate(["other", "hog", "other"]):
        short_chat(decode, tenant, seed)
    wait_for(lambda: calls_on(worker) == len(choices))


def test_short_prompts_pass_one_of_100000_tokens(worker, decode):
    """Its first token ends it, so while it runs it is still being computed."""
    prompt = ids(random_ids(100_000, worker.metric("steps_total")))
    slow = decode("hog", prompt=prompt, max_tokens=1)
    wait_for(lambda: worker.metric("requests_running") == 1)
    for seed, tenant in enumerate(["other", "hog"]):
        short_chat(decode, tenant, seed)
    assert worker.metric("requests_running") > 0
    assert next(slow).usage.cached_tokens == 0


def test_a_prompt_that_is_held_already_needs_no_room(worker, decode):
    """Two copies would not fit."""
    prompt = ids(random_ids(CONTEXT * 5 // 8, 1))
    next(decode("hog", prompt=prompt, **ENDLESS))
    (reply,) = decode("hog", prompt=prompt, max_tokens=1)
    assert reply.usage.cached_tokens >= CONTEXT * 5 // 8 - 32
    short_chat(decode, "other", 1)
    assert calls_on(worker) > 0

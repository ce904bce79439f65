"""Upgrades and evictions, driven by Kubernetes' own controllers while streams run."""

import contextlib
import json
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.deploy.helm import helm
from tests.deploy.release import FROM_VOLUME, PRETEND_GPU, Client
from tests.e2e.harness import ids, wait_for

STREAMS, TOKENS = 4, 600
CHANGED = {"podAnnotations": {"revision": "2"}}


def generate(client, seed, tokens=TOKENS):
    """Over HTTP for an odd seed, and else in a session over gRPC."""
    if seed % 2:
        return client.stream(prompt=[2, seed], seed=seed, max_tokens=tokens)
    session = client.call("Prefill", prompt=ids([2, seed])).session_id
    fields = {"sampling": {"seed": seed}, "max_tokens": tokens, "ignore_eos": True}
    replies = client.call("Decode", session_id=session, **fields)
    return [token for reply in replies for token in reply.tokens]


@contextlib.contextmanager
def load(client):
    """Every call in the meantime must give what it gave before."""
    done = threading.Event()

    def repeat(seed, expected):
        count = 0
        while not done.is_set():
            assert generate(client, seed) == expected
            count += 1
        return count

    with ThreadPoolExecutor(STREAMS) as pool:
        quiet = list(pool.map(lambda seed: generate(client, seed), range(STREAMS)))
        runs = [pool.submit(repeat, *each) for each in enumerate(quiet)]
        try:
            yield
        finally:
            done.set()
        print("streams:", sum(each.result() for each in runs))


def moved_calls(release):
    logs = "".join(pod.log() for pod in release.pods("coordinator", ever=True))
    return sum(int(json.loads(line).get("failovers", 0)) for line in logs.splitlines())


def secrets_of(release):
    ours = release.kubectl("get", "secrets", "--selector=app.kubernetes.io/name=sheaf", "-ojson")
    return {each["metadata"]["name"]: each["data"] for each in json.loads(ours)["items"]}


@pytest.mark.parametrize(
    "shape", [{}, {"gpus": 0, "maxSurge": 1, "maxUnavailable": 0}], ids=["no surge", "surge"]
)
def test_an_upgrade_of_every_pod_drops_no_stream_and_keeps_the_keys(release, shape):
    worker = PRETEND_GPU | shape
    release.install(**FROM_VOLUME, worker=worker)
    old_pods, old_secrets = set(release.pods()), secrets_of(release)
    with load(Client(release)):
        release.install(**FROM_VOLUME, worker=worker | CHANGED, coordinator=CHANGED)
    assert [pod.role for pod in old_pods & set(release.pods())] == ["valkey"]
    print("moved:", moved_calls(release))
    assert moved_calls(release) > 0
    assert secrets_of(release) == old_secrets and len(old_secrets) == 4

    # As Argo CD would: rendered with no look at the cluster.
    blind = helm("template", "sheaf", "--show-only=templates/secrets.yaml", values=FROM_VOLUME)
    replace = ["apply", "--server-side", "--force-conflicts", "--filename=-"]
    assert "immutable" in release.kubectl(*replace, given=blind, fails=True)
    assert secrets_of(release) == old_secrets


def test_a_lone_worker_finishes_its_streams_before_it_is_replaced(release):
    worker = PRETEND_GPU | {"replicas": 1}
    release.install(**FROM_VOLUME, worker=worker)
    client, (old,) = Client(release), release.pods("worker")
    expected = generate(client, 1, 4000)
    with ThreadPoolExecutor(STREAMS) as pool:
        streams = [pool.submit(generate, client, 1, 4000) for _ in range(STREAMS)]
        wait_for(lambda: f"\nsheaf_requests_running {STREAMS}\n" in old.metrics())
        release.kubectl("rollout", "restart", "deployment/sheaf-worker")
        assert old.deleted.wait(60) and not any(each.done() for each in streams)
        assert [each.result() for each in streams] == [expected] * STREAMS
    release.settle()
    wait_for(
        lambda: all("\nsheaf_workers_ready 1\n" in p.metrics() for p in release.pods("coordinator"))
    )
    assert generate(client, 1, 4000) == expected


def test_a_drain_of_nodes_takes_one_pod_of_a_role_at_a_time(release):
    release.install(**FROM_VOLUME, worker=PRETEND_GPU)

    def evict(pod):
        path = f"/api/v1/namespaces/{release.namespace}/pods/{pod.name}/eviction"
        eviction = {"apiVersion": "policy/v1", "kind": "Eviction", "metadata": {"name": pod.name}}
        return release.node.api.http.post(path, json=eviction).status_code

    with load(Client(release)):
        for role in "worker", "coordinator":
            assert [evict(pod) for pod in release.pods(role)] == [201, 429]
        release.settle()

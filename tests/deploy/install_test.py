"""The chart and the plain manifests on a real API server, whose pods run as processes."""

import json
import os
import re

import grpc
import httpx
import pytest
import yaml

from tests.deploy.control_plane import HOST
from tests.deploy.helm import CPU_PROFILE, helm, run
from tests.deploy.release import FROM_VOLUME, NO_SPINNING, PRETEND_GPU, Client
from tests.e2e.harness import Stub, ids, refused, sheaf, wait_for
from tests.hub.mock_hub import REPO, MockHub

SHORT = {"prompt": "Once upon", "temperature": 0, "max_tokens": 16}
CHECK = ["apply", "--server-side", "--dry-run=server", "--validate=strict", "--filename"]
EVERYTHING = {
    "hub": {"token": "hf_x"},
    "image": {"pullSecrets": [{"name": "pull"}]},
    "tls": {"enabled": False},
    "podUser": {"runAsUser": None, "runAsGroup": None, "fsGroup": None},
    "service": {"type": "LoadBalancer", "annotations": {"a": "b"}},
    "cacheVolume": {"persistentVolumeClaim": {"claimName": "cache"}},
    "worker": {
        "gpus": 8,
        "maxSurge": "25%",
        "runtimeClassName": "nvidia",
        "podLabels": {"team": "ml"},
        "podAnnotations": {"a": "b"},
        "extraVolumes": [{"name": "template", "configMap": {"name": "template"}}],
        "extraVolumeMounts": [{"name": "template", "mountPath": "/template"}],
    },
    "valkey": {"storageClassName": "fast"},
    "networkPolicy": {"workerEgress": [{"ports": [{"port": 3128}]}]},
    "autoscaling": {"enabled": True},
    "monitoring": {"dashboard": True},
    "serviceAccount": {"create": True, "annotations": {"a": "b"}},
    "coordinator": {"initContainers": [{"name": "first", "image": "tool"}]},
    "ingress": {"enabled": True, "host": "llm.example", "className": "nginx"},
    "extraModels": {"b" * 10: {"model": "c/d"}},
}


@pytest.fixture(scope="module")
def expected(model):
    words = ["Once upon", "--temperature", 0, "--max-tokens", 16, "--ignore-eos", "--json"]
    return json.loads(sheaf("generate", model, *words).stdout)["text"]


@pytest.fixture
def hub(cluster, model):
    made = MockHub(HOST, HOST)
    files = {path.name: path.read_bytes() for path in model.iterdir()}
    made.publish({**files, "chat_template.jinja": b"{{ messages[0].content }}"})
    made.gate = "hf_secret"
    yield made
    made.close()


def test_the_server_accepts_each_shape_and_refuses_a_spoiled_one(release):
    for values in {}, EVERYTHING, FROM_VOLUME, {"valkey": {"external": {"host": "db"}}}:
        text = helm("template", "a" * 45, values={"model": "a/b", **values})
        assert "deployment.apps/" in release.kubectl(*CHECK, "-", given=text)
    for good, bad, cause in [
        ("runAsNonRoot: true", "runAsNonRoot: false", "PodSecurity"),
        ("minReadySeconds", "minReadySecond", "minReadySecond"),
    ]:
        assert cause in release.kubectl(*CHECK, "-", given=text.replace(good, bad), fails=True)


def define_leader_worker_sets():
    """SHEAF_LWS_CRD may name the project's own definition. Without it, any fields are taken."""
    anything = {"type": "object", "x-kubernetes-preserve-unknown-fields": True}
    version = {"name": "v1", "served": True, "storage": True}
    spec = {
        "group": "leaderworkerset.x-k8s.io",
        "scope": "Namespaced",
        "names": {"kind": "LeaderWorkerSet", "plural": "leaderworkersets"},
        "versions": [version | {"schema": {"openAPIV3Schema": anything}}],
    }
    definition = {
        "apiVersion": "apiextensions.k8s.io/v1",
        "kind": "CustomResourceDefinition",
        "metadata": {"name": f"leaderworkersets.{spec['group']}"},
        "spec": spec,
    }
    source = os.environ.get("SHEAF_LWS_CRD", "-")
    run("kubectl", "create", "--filename", source, given=json.dumps(definition))
    wait_for(lambda: spec["group"] in run("kubectl", "api-versions"))


def test_the_server_accepts_workers_on_several_nodes(release):
    """Their controller makes a StatefulSet of each template, and then the pods are checked."""
    define_leader_worker_sets()
    for values in {}, EVERYTHING | {"extraModels": {}}, FROM_VOLUME:
        worker = values.get("worker", {}) | {"nodes": 2}
        text = helm("template", "a" * 42, values={"model": "a/b", **values, "worker": worker})
        assert "leaderworkerset." in release.kubectl(*CHECK, "-", given=text)
        (group,) = (o for o in yaml.safe_load_all(text) if o and o["kind"] == "LeaderWorkerSet")
        for key in "leaderTemplate", "workerTemplate":
            pod = group["spec"]["leaderWorkerTemplate"][key]
            spec = {"selector": {"matchLabels": pod["metadata"]["labels"]}, "template": pod}
            head = {"apiVersion": "apps/v1", "kind": "StatefulSet", "metadata": group["metadata"]}
            made = json.dumps(head | {"spec": spec})
            assert "statefulset.apps/" in release.kubectl(*CHECK, "-", given=made)
    spoiled = made.replace('"runAsNonRoot": true', '"runAsNonRoot": false')
    assert "PodSecurity" in release.kubectl(*CHECK, "-", given=spoiled, fails=True)


def test_one_install_serves_a_gated_model_as_the_notes_say(release, hub, expected, tmp_path):
    variables = [*NO_SPINNING, {"name": "HF_ENDPOINT", "value": hub.url}]
    values = {"hub": {"token": hub.gate}, "worker": {"extraEnv": variables, "minReadySeconds": 0}}
    notes = release.install(*CPU_PROFILE, "--wait", model=REPO, **values)
    assert Client(release).stream(**SHORT) == expected
    assert list(release.pods("worker")[0].folder.glob("cache/hub/*/snapshots/*/config.json"))

    coordinator = release.pods("coordinator")[0]
    status = ["sheaf", "status", "--tls-ca=/etc/sheaf/tls/ca.crt"]
    status += ["--api-key-file=/etc/sheaf/api-keys/coordinator"]
    wait_for(lambda: "ready: 2 of 2" in coordinator.execute(status).stdout)

    # Forwarding a port takes a kubelet, so curl is told where the pod is.
    commands = re.sub(".*port-forward.*", "", notes.partition("To call it:")[2])
    commands = commands.replace("curl", f"curl --connect-to ::{coordinator.address}")
    assert '"role":"assistant"' in run("bash", "-ec", f"cd {tmp_path}\n{commands}")


def test_each_port_refuses_a_caller_without_proof(release):
    release.install(**FROM_VOLUME, worker=PRETEND_GPU | {"minReadySeconds": 0})
    client, worker, valkey = Client(release), release.pods("worker")[0], release.pods("valkey")[0]
    client.key = "not-one-of-the-keys"
    with refused("UNAUTHENTICATED"):
        client.call("ListModels")
    with pytest.raises(httpx.HTTPStatusError, match="401"):
        client.stream(**SHORT)
    authority = release.secret("sheaf-internal-tls", "ca.crt").encode()
    named = [("grpc.ssl_target_name_override", "sheaf-worker")]
    no_certificate = grpc.ssl_channel_credentials(authority)
    with refused("UNAVAILABLE"):
        Stub(grpc.secure_channel(f"{worker.address}:50051", no_certificate, named), "any")
    unasked = ["--tls", "--insecure", "-h", valkey.address, "ping"]
    assert "NOAUTH" in run("valkey-cli", *unasked)


def test_a_session_outlives_valkey_and_is_on_every_coordinator(release):
    release.install(**FROM_VOLUME, worker=PRETEND_GPU)
    client = Client(release)
    session = client.call("Prefill", prompt=ids([2, 3, 4])).session_id
    release.kubectl("delete", "pod", "sheaf-valkey-0")
    release.settle()

    def length_at(pod):
        try:
            return client.call("Prefill", pod.address, session_id=session, prompt=ids([5])).length
        except grpc.RpcError as error:
            assert error.code().name == "UNAVAILABLE"

    first, second = release.pods("coordinator")
    assert [wait_for(lambda: length_at(first)), wait_for(lambda: length_at(second))] == [4, 5]


def test_two_models_share_the_coordinators_with_no_valkey(release, expected):
    worker = PRETEND_GPU | {"replicas": 1, "minReadySeconds": 0}
    named = {"extraArgs": [*worker["extraArgs"], "--name=second"]}
    extra = {"extraModels": {"second": {"model": FROM_VOLUME["model"], "worker": named}}}
    others = {"valkey": {"enabled": False}, "serviceAccount": {"create": True}}
    release.install(**FROM_VOLUME, worker=worker, **extra, **others)
    client = Client(release)
    for pod in release.pods("coordinator"):
        wait_for(lambda at=pod.address: len(client.call("ListModels", at).models) == 2)
    assert [client.stream(model=name, **SHORT) for name in ["tiny", "second"]] == [expected] * 2
    assert client.call("Prefill", model="second", prompt=ids([2])).session_id
    assert not release.pods("valkey")


def test_the_plain_manifests_serve_and_lend_their_valkey(release, expected):
    run("deploy/make-secrets", "sheaf", release.namespace)
    assert "already exists" in run("deploy/make-secrets", "sheaf", release.namespace, fails=True)
    release.kubectl(*CHECK, "deploy/manifests.yaml")
    values = {"modelVolume": FROM_VOLUME["modelVolume"], "worker": {**PRETEND_GPU, "replicas": 1}}
    options = ["--set=model=/models/tiny", "--values=-"]
    manifests = run("deploy/render-manifests", *options, given=json.dumps(values))
    release.kubectl("apply", "--filename=-", given=manifests)
    release.settle()
    assert Client(release).stream(**SHORT) == expected

    external = {"host": "sheaf-valkey", "caSecret": "sheaf-internal-tls"}
    valkey = {"external": external, "existingSecret": "sheaf-valkey"}
    release.install(name="other", model="/models/tiny", **values, valkey=valkey)
    session = Client(release, "other").call("Prefill", prompt=ids([2])).session_id
    (store,) = release.pods("valkey")
    keys = store.execute(["valkey-cli", "--tls", "--insecure", "keys", "*"]).stdout
    assert f"sheaf:{{default}}:{session}" in keys

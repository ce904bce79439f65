"""What the chart renders. `kubernetes_test` runs it."""

import itertools
import re
from pathlib import Path

import pytest
import yaml

from tests.deploy.helm import CHART, CPU_PROFILE, MONITORING, helm, render, run
from tests.e2e.harness import sheaf

ROLES = ["coordinator", "worker", "valkey"]
PORTS = [443, 6379, 8000, 9090, 50051]
# Certificates take a while to generate.
GIVEN = {name: {"existingSecret": name.lower()} for name in ["apiKeys", "tls", "internalTls"]}


def pod_of(objects, role):
    if group := objects.get("LeaderWorkerSet/sheaf-ranks"):
        templates = group["spec"]["leaderWorkerTemplate"]
        if key := {"worker": "leaderTemplate", "ranks": "workerTemplate"}.get(role):
            return templates[key]
    kind = "StatefulSet" if role == "valkey" else "Deployment"
    return objects[f"{kind}/sheaf-{role}"]["spec"]["template"]


def container_of(objects, role):
    return pod_of(objects, role)["spec"]["containers"][0]


def selected(objects, name, roles):
    """The roles whose pods an object selects."""
    selector = objects[name]["spec"]["selector"]
    wanted = selector.get("matchLabels", selector).items()
    return {role for role in roles if wanted <= pod_of(objects, role)["metadata"]["labels"].items()}


def secrets_used(objects):
    return set(re.findall(r"'secret(?:Name'|KeyRef': \{'name'): '(.*?)'", str(objects)))


def test_the_chart_passes_lint_and_has_the_programs_version():
    helm("lint", "--strict", *CPU_PROFILE, values={**GIVEN, "monitoring": MONITORING})
    chart = yaml.safe_load((CHART / "Chart.yaml").read_text())
    assert chart["version"] == chart["appVersion"] == sheaf("--version").stdout.split()[1]


def test_the_plain_manifests_are_current():
    assert run("deploy/render-manifests") == Path("deploy/manifests.yaml").read_text()


def memory(kind, size):
    return {"resources": {"requests": {"memory": None}} | {kind: {"memory": size}}}


@pytest.mark.parametrize(
    ("worker", "size"),
    [
        ({}, "3072MiB"),
        (memory("requests", "1Ti") | {"gpus": 8, "nodes": 2}, f"{(1024 - 18) * 768}MiB"),
        (memory("requests", 2**36), f"{60 * 768}MiB"),
        (memory("limits", "100G"), "68453MiB"),
        (memory("requests", "3.5Gi"), "0"),
        ({"resources": None}, "0"),
        ({"gpus": 0}, "0"),
        ({"extraArgs": ["--expert-memory=20GB"]}, "0"),
        ({"hostKv": "1.5Gi", "gpus": 0}, "1.5GiB"),
        ({"hostKv": 0}, "0"),
        ({"hostKv": None}, "3072MiB"),  # as after `helm upgrade --reuse-values` from 0.1.0
    ],
)
def test_the_host_tier_follows_the_pods_memory(worker, size):
    objects = render(worker=worker, **GIVEN)
    for role in ["worker", "ranks"][: worker.get("nodes", 1)]:
        assert {"name": "SHEAF_HOST_KV", "value": size} in container_of(objects, role)["env"]


@pytest.mark.parametrize(
    ("name", "values", "cause"),
    [
        ("sheaf", {"model": ""}, "/model"),
        ("sheaf", {"worker": {"gpu": 2}}, "'gpu' not allowed"),
        ("sheaf", {"worker": {"gpus": -1}}, "/worker/gpus"),
        ("sheaf", {"podUser": {"runAsUser": 0}}, "/podUser/runAsUser"),
        ("sheaf", {"valkey": {"maxMemory": "1Gi"}}, "/valkey/maxMemory"),
        ("sheaf", {"valkey": {"external": {"host": "valkey://a:1"}}}, "/valkey/external/host"),
        ("sheaf", {"ingress": {"enabled": True}}, "ingress.host"),
        (
            "sheaf",
            {"extraModels": {"b": {"model": "c", "worker": {"gpu": 1}}}},
            "'gpu' not allowed",
        ),
        ("a" * 45, {"extraModels": {"b" * 11: {"model": "c"}}}, "longer than 63"),
        ("sheaf", {"worker": {"nodes": 2, "gpus": 0}}, "worker.gpus must be 1 or more"),
        ("sheaf", {"worker": {"nodes": 9, "gpus": 8}}, "at most 64"),
        ("a" * 43, {"worker": {"nodes": 2}}, "longer than 48"),
        ("a" * 46, {}, "longer than 45"),
    ],
)
def test_a_bad_value_is_named(name, values, cause):
    assert cause in helm("template", name, values={"model": "a/b", **values}, fails=True)


def test_each_secret_is_generated_or_given():
    generated = render(hub={"token": "hf_x"})
    made = {name.removeprefix("Secret/") for name in generated if name.startswith("Secret/")}
    assert made == secrets_used(generated) and len(made) == 5
    given = render(**GIVEN, hub={"existingSecret": "hub"}, valkey={"existingSecret": "valkey"})
    assert not any(name.startswith("Secret/") for name in given)
    assert secrets_used(given) == {"apikeys", "tls", "internaltls", "hub", "valkey"}


def test_sheaf_takes_the_arguments_and_has_time_to_drain():
    objects = render(**GIVEN, drainSeconds=2000000, coordinator={"drainDelaySeconds": 20})
    for role, seconds in ("worker", 2000000), ("coordinator", 2000020):
        arguments = container_of(objects, role)["args"]
        assert "cannot read /etc/sheaf/" in sheaf(*arguments, code=1).stderr
        assert sum(map(int, re.findall(r"--drain-\w+=(\d+)", str(arguments)))) == seconds
        assert pod_of(objects, role)["spec"]["terminationGracePeriodSeconds"] > seconds


def test_a_workers_values_reach_its_pod():
    placing = {
        "nodeSelector": {"card": "h200"},
        "tolerations": [{"key": "spot", "operator": "Exists"}],
        "runtimeClassName": "nvidia",
        "priorityClassName": "high",
    }
    awkward = ["--name", 'a: "b" #\n- {{c}}']
    worker = {**placing, "gpus": 4, "extraArgs": awkward, "sharedMemory": "8Gi"}
    claim = {"persistentVolumeClaim": {"claimName": "cache"}}
    image = {"registry": "ours", "tag": "7"}
    objects = render(**GIVEN, model="a/b: #c", worker=worker, cacheVolume=claim, image=image)
    spec, container = pod_of(objects, "worker")["spec"], container_of(objects, "worker")
    assert placing.items() <= spec.items()
    assert container["resources"]["limits"] == {"nvidia.com/gpu": 4}
    assert container["args"][1:3] == ["a/b: #c", "--devices=all"]
    assert container["args"][-2:] == awkward
    assert container["image"] == "ours/sheaf:7"
    assert container_of(objects, "coordinator")["image"] == "ours/sheaf-cpu:7"
    assert {"name": "cache", **claim} in spec["volumes"]
    assert {"medium": "Memory", "sizeLimit": "8Gi"} in [v.get("emptyDir") for v in spec["volumes"]]


def test_the_autoscaler_owns_the_count_of_workers():
    objects = render(**GIVEN, autoscaling={"enabled": True, "kvUsage": 0.57})
    assert "replicas" not in objects["Deployment/sheaf-worker"]["spec"]
    metrics = [
        each["pods"] for each in objects["HorizontalPodAutoscaler/sheaf-worker"]["spec"]["metrics"]
    ]
    targets = {each["metric"]["name"]: each["target"]["averageValue"] for each in metrics}
    assert targets == {"sheaf_kv_usage_ratio": "570m", "sheaf_requests_waiting": "4000m"}


def test_pods_take_a_service_account_and_init_containers():
    fetch = {
        "name": "fetch",
        "image": "tool",
        "volumeMounts": [{"name": "cache", "mountPath": "/c"}],
    }
    own = {"name": "own", "image": "tool", "securityContext": {"readOnlyRootFilesystem": False}}
    account = {"create": True, "annotations": {"role": "reader"}}
    objects = render(**GIVEN, serviceAccount=account, worker={"initContainers": [fetch, own]})
    assert objects["ServiceAccount/sheaf"]["metadata"]["annotations"] == account["annotations"]
    specs = [pod_of(objects, role)["spec"] for role in ROLES]
    assert [spec.get("serviceAccountName") for spec in specs] == ["sheaf", "sheaf", None]
    assert not any(spec["automountServiceAccountToken"] for spec in specs)
    restricted = {"securityContext": container_of(objects, "worker")["securityContext"]}
    assert specs[1]["initContainers"] == [fetch | restricted, own]
    objects = render(**GIVEN, serviceAccount={"name": "ours", "mountToken": True})
    spec = pod_of(objects, "worker")["spec"]
    assert (spec["serviceAccountName"], spec["automountServiceAccountToken"]) == ("ours", True)
    assert not any(name.startswith("ServiceAccount/") for name in objects)


def test_an_ingress_leads_to_the_http_port():
    limit = {"nginx.ingress.kubernetes.io/proxy-body-size": "2m"}
    ingress = {"enabled": True, "host": "llm.example", "tlsSecret": "llm", "annotations": limit}
    objects = render(**GIVEN, ingress=ingress)
    made = objects["Ingress/sheaf"]
    secure = {"nginx.ingress.kubernetes.io/backend-protocol": "HTTPS"}
    assert (limit | secure).items() <= made["metadata"]["annotations"].items()
    assert made["spec"]["tls"] == [{"hosts": ["llm.example"], "secretName": "llm"}]
    (path,) = made["spec"]["rules"][0]["http"]["paths"]
    assert path["backend"]["service"] == {"name": "sheaf", "port": {"number": 8000}}
    opened = open_paths(objects) - open_paths(render(**GIVEN))
    assert opened == {(who, "coordinator", 8000) for who in ["outsider", "scraper"]}


def test_an_ingress_passes_the_largest_body_that_the_server_takes():
    made = render(**GIVEN, ingress={"enabled": True, "host": "llm.example"})["Ingress/sheaf"]
    assert made["metadata"]["annotations"]["nginx.ingress.kubernetes.io/proxy-body-size"] == "64m"


def test_each_model_has_its_own_workers_behind_one_name():
    small = {"model": "/models/b", "modelVolume": {"emptyDir": {}}, "worker": {"gpus": 0}}
    extra = {"small": {**small, "autoscaling": {"enabled": True}}, "third": {"model": "c/d"}}
    objects = render(**GIVEN, worker={"replicas": 3, "extraArgs": ["--name=a"]}, extraModels=extra)
    roles = ["worker", "worker-small", "worker-third"]
    everyone = {*ROLES, *roles}
    assert selected(objects, "Service/sheaf-worker", everyone) == set(roles)
    for role, kind in itertools.product(roles, ["Deployment", "PodDisruptionBudget"]):
        assert selected(objects, f"{kind}/sheaf-{role}", everyone) == {role}
    arguments = [container_of(objects, role)["args"] for role in roles]
    assert [(each[1], each[2], "--name=a" in each) for each in arguments] == [
        ("owner/model", "--devices=all", True),
        ("/models/b", "--devices=cpu", False),
        ("c/d", "--devices=all", False),
    ]
    counts = [objects[f"Deployment/sheaf-{role}"]["spec"].get("replicas") for role in roles]
    assert counts == [3, None, 3]
    scaled = objects["HorizontalPodAutoscaler/sheaf-worker-small"]["spec"]["scaleTargetRef"]
    assert scaled["name"] == "sheaf-worker-small"
    paths = open_paths(objects, [*ROLES, *roles[1:]])
    assert {callee for _, callee, port in paths if port == 50051} == {"coordinator", *roles}
    assert {caller for caller, _, port in paths if port == 443} == {"worker", "worker-third"}


def test_without_valkey_nothing_refers_to_it():
    assert "valkey" not in str(render(**GIVEN, valkey={"enabled": False})).lower()
    outside = render(**GIVEN, valkey={"enabled": False, "external": {"host": "db"}})
    store = {"name": "SHEAF_STORE", "value": "valkeys://db:6379"}
    assert container_of(outside, "coordinator")["env"] == [store]


def test_values_that_are_newer_than_a_release_may_be_absent():
    absent = dict.fromkeys(["extraModels", "serviceAccount", "ingress", "rankToken", "draft"])
    older = render(
        **GIVEN, **absent, worker={"nodes": None}, valkey={"enabled": None, "existingSecret": "v"}
    )
    assert older == render(**GIVEN, valkey={"existingSecret": "v"})


def open_paths(objects, roles=ROLES):
    """Each (caller, callee, port) that the NetworkPolicies allow at both ends."""
    labels = {role: pod_of(objects, role)["metadata"]["labels"] for role in roles}
    namespaces = {"scraper": "monitoring", "outsider": "other"}

    def matches(peer, who):
        if (wanted := peer.get("namespaceSelector")) is not None:
            return not wanted or wanted["matchLabels"] == {
                "kubernetes.io/metadata.name": namespaces.get(who)
            }
        wanted = peer["podSelector"].get("matchLabels", {})
        return who not in namespaces and wanted.items() <= labels.get(who, {}).items()

    def allows(role, direction, other, port):
        if role not in roles:
            return True
        policy = objects[f"NetworkPolicy/sheaf-{role}"]["spec"]
        assert matches(policy, role) and direction.title() in policy["policyTypes"]
        for rule in policy.get(direction) or []:
            peers = rule.get("from") or rule.get("to")
            ports = [each["port"] for each in rule["ports"]] if "ports" in rule else PORTS
            if port in ports and (not peers or any(matches(peer, other) for peer in peers)):
                return True
        return False

    everyone = [*roles, *namespaces, "neighbour"]
    return {
        (caller, callee, port)
        for caller, callee, port in itertools.product(everyone, everyone, PORTS)
        if (caller in roles or callee in roles)
        and allows(caller, "egress", callee, port)
        and allows(callee, "ingress", caller, port)
    }


def test_the_network_is_closed():
    inner = {("coordinator", "worker", 50051), ("coordinator", "valkey", 6379)}
    clients = {("neighbour", "coordinator", port) for port in [8000, 50051]}
    scrapes = {("scraper", role, 9090) for role in ["coordinator", "worker"]}
    hub = {("worker", other, 443) for other in ["outsider", "scraper", "neighbour"]}
    assert open_paths(render(**GIVEN)) == inner | clients | scrapes | hub
    nobody = {"clients": [], "scrapers": []}
    sealed = render(**GIVEN, networkPolicy=nobody, modelVolume={"emptyDir": {}})
    assert open_paths(sealed) == inner


def test_a_workers_nodes_reach_each_other_and_nobody_else_reaches_them():
    def paths(nodes, roles):
        worker = {"nodes": nodes}
        return open_paths(render(**GIVEN, worker=worker, modelVolume={"emptyDir": {}}), roles)

    pairs = [("worker", "ranks"), ("ranks", "worker"), ("ranks", "ranks")]
    among_ranks = {(*pair, port) for pair in pairs for port in PORTS}
    assert paths(2, [*ROLES, "ranks"]) == paths(1, ROLES) | among_ranks


def test_a_worker_on_several_nodes_is_one_leader_worker_set():
    values = {"worker": {"nodes": 3, "gpus": 8}, "autoscaling": {"enabled": True}}
    small = {"small": {"model": "c/d", "worker": {"nodes": 1}}}
    objects = render(**GIVEN, **values, extraModels=small)
    assert "Deployment/sheaf-worker" not in objects and "Service/sheaf-ranks" not in objects
    assert objects["LeaderWorkerSet/sheaf-ranks"]["spec"]["leaderWorkerTemplate"]["size"] == 3
    assert "--ranks=24" in container_of(objects, "worker")["args"]
    assert container_of(objects, "ranks")["resources"]["limits"] == {"nvidia.com/gpu": 8}
    scaled = objects["HorizontalPodAutoscaler/sheaf-worker"]["spec"]["scaleTargetRef"]
    assert "{kind}/{name}".format(**scaled) == "LeaderWorkerSet/sheaf-ranks"

    roles = ["worker", "ranks", "worker-small"]
    assert selected(objects, "Service/sheaf-worker", roles) == {"worker", "worker-small"}
    assert selected(objects, "PodDisruptionBudget/sheaf-worker", roles) == {"worker", "ranks"}
    assert "Secret/sheaf-rank-token" in objects
    assert [secrets_used(pod_of(objects, role)) for role in roles] == [
        {"internaltls", "sheaf-rank-token"},
        {"sheaf-rank-token"},
        {"internaltls"},
    ]
    given = render(**GIVEN, **values, rankToken={"existingSecret": "ours"})
    assert secrets_used(pod_of(given, "ranks")) == {"ours"} and "Secret/ours" not in given


def test_every_rank_of_a_model_gets_its_drafter_and_no_other_model_does():
    single = {"model": "c/d", "worker": {"nodes": 1}}
    extra = {"b": single, "c": {**single, "draft": "none"}}
    objects = render(**GIVEN, draft="a/b", worker={"nodes": 2}, extraModels=extra)
    roles = ["worker", "ranks", "worker-b", "worker-c"]
    given = [container_of(objects, role)["args"][3] for role in roles]
    assert given == [f"--draft={name}" for name in ["a/b", "a/b", "auto", "none"]]


def test_every_rank_gets_the_settings_for_images():
    def given(role, **values):
        extra = {"b": {"model": "c/d", "worker": {"nodes": 1}}}
        objects = render(**GIVEN, **values, worker={"nodes": 2}, extraModels=extra)
        return [each for each in container_of(objects, role)["args"] if "image" in each]

    assert given("worker") == given("worker-b", imageTokens=560) == []
    assert (
        given("worker", imageTokens=560)
        == given("ranks", imageTokens=560)
        == ["--image-tokens=560"]
    )
    assert given("worker", noImages=True) == given("ranks", noImages=True) == ["--no-images"]

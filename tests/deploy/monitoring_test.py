"""The PodMonitor, the alerts and the dashboard, in a real Prometheus that scrapes the pods."""

import contextlib
import json
import re

import httpx
import yaml

from tests.deploy.helm import MONITORING, render
from tests.deploy.release import FROM_VOLUME, PRETEND_GPU, Client
from tests.e2e.harness import wait_for

ADDRESS = "127.0.0.1:9999"
POD = "__meta_kubernetes_pod"


def scrape_job(monitor, release):
    """What the Prometheus Operator makes of a PodMonitor."""
    (endpoint,) = monitor["spec"]["podMetricsEndpoints"]
    wanted = {f"{POD}_container_port_name": endpoint["port"]}
    for key, value in monitor["spec"]["selector"]["matchLabels"].items():
        wanted[f"{POD}_label_" + re.sub(r"\W", "_", key)] = value
    rules = [{"action": "keep", "source_labels": [key], "regex": wanted[key]} for key in wanted]
    rules += [
        {"source_labels": ["__meta_kubernetes_namespace"], "target_label": "namespace"},
        {"source_labels": [f"{POD}_name"], "target_label": "pod"},
    ]
    for rule in endpoint["relabelings"]:
        rules.append({re.sub("L", "_l", key): value for key, value in rule.items()})
    discovery = {"role": "pod", "kubeconfig_file": str(release.node.api.config)}
    return {"job_name": "pods", "kubernetes_sd_configs": [discovery], "relabel_configs": rules}


def ask(path, **parameters):
    with contextlib.suppress(httpx.TransportError):
        reply = httpx.get(f"http://{ADDRESS}/api/v1/{path}", params=parameters)
        return reply.status_code != 503 and reply.raise_for_status().json()["data"]


def values_of(query):
    found = ask("query", query=query.replace("$__rate_interval", "1m")) or {"result": []}
    return [each["value"][1] for each in found["result"] if each["value"][1] != "NaN"]


def alerts():
    return {each["labels"]["alertname"] for each in ask("alerts")["alerts"]}


def test_each_query_finds_data_and_a_loss_of_workers_raises_an_alert(release, tmp_path):
    release.install(**FROM_VOLUME, worker=PRETEND_GPU)
    objects = render("--namespace", release.namespace, monitoring=MONITORING)
    rules = objects["PrometheusRule/sheaf"]["spec"]
    config = {
        "global": {"scrape_interval": "1s", "evaluation_interval": "1s"},
        "rule_files": ["rules.yaml"],
        "scrape_configs": [scrape_job(objects["PodMonitor/sheaf"], release)],
    }
    (tmp_path / "rules.yaml").write_text(yaml.dump(rules))
    (tmp_path / "config.yaml").write_text(yaml.dump(config))
    options = [f"--config.file={tmp_path}/config.yaml", f"--web.listen-address={ADDRESS}"]
    release.node.api.start("prometheus", *options)
    wait_for(lambda: values_of("up") == ["1"] * 4)
    client = Client(release)

    def have_data(queries):
        client.stream(prompt="Once upon", max_tokens=64)  # a rate needs a series that grows
        return all(map(values_of, queries))

    (dashboard,) = objects["ConfigMap/sheaf"]["data"].values()
    panels = json.loads(dashboard)["panels"]
    queries = [target["expr"] for panel in panels for target in panel["targets"]]
    alerting = " ".join(rule["expr"] for rule in rules["groups"][0]["rules"])
    queries += re.findall(r"sheaf_\w+\{.*?\}", re.sub(",status=~'.*?'", "", alerting))
    assert len(queries) > 20
    wait_for(lambda: have_data(queries))
    wait_for(lambda: alerts() == set())
    release.kubectl("scale", "deployment/sheaf-worker", "--replicas=0")
    wait_for(lambda: alerts() == {"SheafHasNoWorker"})
    assert {rule["health"] for rule in ask("rules")["groups"][0]["rules"]} == {"ok"}

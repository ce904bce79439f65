"""A release called `sheaf` on the test cluster, and a client of its Service."""

import base64
import json
import random
import secrets
import ssl

import grpc
import httpx

from tests.deploy.helm import helm, run
from tests.deploy.node import DNS_SECONDS
from tests.e2e.harness import PATIENCE, Stub, wait_for

NO_SPINNING = [{"name": "OMP_WAIT_POLICY", "value": "passive"}]
FROM_VOLUME = {
    "model": "/models/tiny",
    "modelVolume": {"persistentVolumeClaim": {"claimName": "models"}},
}
# The scheduler counts each worker's GPU, but the model runs on the CPU.
PRETEND_GPU = {
    "extraArgs": ["--devices=cpu", "--max-streams=16", "--kv-tokens=32768"],
    "extraEnv": NO_SPINNING,
    "minReadySeconds": DNS_SECONDS + 5,
}


class Release:
    def __init__(self, node, model):
        self.node = node
        self.namespace = f"test-{secrets.token_hex(3)}"
        levels = {
            f"pod-security.kubernetes.io/{mode}": "restricted" for mode in ["enforce", "warn"]
        }
        node.api.create("/api/v1/namespaces", self.namespace, levels)
        (node.folder / self.namespace).mkdir()
        self._add_volume("data-sheaf-valkey-0", node.folder / self.namespace)
        claims = f"/api/v1/namespaces/{self.namespace}/persistentvolumeclaims"
        volume = self._add_volume("models", model.parent)
        wanted = {"accessModes": ["ReadWriteOnce"], "resources": {"requests": {"storage": "1Gi"}}}
        node.api.create(claims, "models", spec={**wanted, "volumeName": volume})

    def __enter__(self):
        return self

    def __exit__(self, *_):
        """Each pod must have passed its probes, and must exit with 0 in its grace period."""
        self.kubectl("delete", "deployments,statefulsets,services", "--all")
        try:
            wait_for(lambda: not any(pod.is_alive() for pod in self.pods(ever=True)))
        finally:
            for pod in self.pods(ever=True):
                print(pod.name, pod.address, *pod.log().splitlines()[-12:], sep="\n  ")
        assert [pod.fault for pod in self.pods(ever=True) if pod.fault] == []

    def _add_volume(self, claim, folder):
        spec = {
            "capacity": {"storage": "9Gi"},
            "accessModes": ["ReadWriteOnce"],
            "hostPath": {"path": str(folder)},
            "claimRef": {"namespace": self.namespace, "name": claim},
        }
        name = f"{self.namespace}-{claim}"
        self.node.api.create("/api/v1/persistentvolumes", name, spec=spec)
        return name

    def kubectl(self, *words, **keywords):
        return run(
            "kubectl", "--namespace", self.namespace, "--warnings-as-errors", *words, **keywords
        )

    def install(self, *options, name="sheaf", **values):
        """Installs or upgrades. Returns Helm's notes, once every pod is new and can be reached."""
        words = ["upgrade", "--install", f"--timeout={PATIENCE}s"]
        words += ["--namespace", self.namespace, name]
        notes = helm(*words, *options, values=values)
        self.settle(name)
        return notes

    def settle(self, name="sheaf"):
        selector = f"--selector=app.kubernetes.io/instance={name}"
        self.kubectl(
            "rollout", "status", "deployments,statefulsets", selector, f"--timeout={PATIENCE}s"
        )
        wait_for(lambda: not any(p.deleted.is_set() and p.is_alive() for p in self.pods(ever=True)))
        for service in name, f"{name}-valkey":
            current = {pod.address for pod in self.pods()}
            wait_for(lambda: set(self.node.services.get(service, [])) <= current)  # noqa: B023
        wait_for(lambda: self.node.services[name])

    def pods(self, role=None, ever=False):
        ours = [pod for pod in self.node.pods.values() if pod.namespace == self.namespace]
        return [
            pod for pod in ours if role in (None, pod.role) and (ever or not pod.deleted.is_set())
        ]

    def secret(self, name, key):
        path = f"/api/v1/namespaces/{self.namespace}/secrets/{name}"
        return base64.b64decode(self.node.api.get(path)["data"][key]).decode()


class Client:
    """Reads the key and the authority once. Each call goes to any address of the Service."""

    def __init__(self, release, name="sheaf"):
        self._node, self._name = release.node, name
        self._host = f"{name}.{release.namespace}.svc"
        self._authority = release.secret(f"{name}-tls", "ca.crt")
        self.key = release.secret(f"{name}-api-keys", "default")

    def _address(self):
        return random.choice(self._node.services[self._name])

    def call(self, method, address=None, **fields):
        credentials = grpc.ssl_channel_credentials(self._authority.encode())
        options = [("grpc.ssl_target_name_override", self._host)]
        target = f"{address or self._address()}:50051"
        with grpc.secure_channel(target, credentials, options) as channel:
            bound = getattr(Stub(channel, "sheaf.v1.Inference"), method)
            reply = bound(metadata=[("authorization", f"Bearer {self.key}")], **fields)
            return list(reply) if method == "Decode" else reply

    def stream(self, **fields):
        """The text of a completion over HTTP, which must end well."""
        trust = ssl.create_default_context(cadata=self._authority)
        trust.verify_flags |= ssl.VERIFY_X509_STRICT
        with httpx.Client(verify=trust, timeout=PATIENCE) as http:
            reply = http.post(
                f"https://{self._address()}:8000/v1/completions",
                json={"stream": True, "ignore_eos": True, **fields},
                headers={"Authorization": f"Bearer {self.key}"},
                extensions={"sni_hostname": self._host},
            )
        *events, last = reply.raise_for_status().text.removesuffix("\n\n").split("\n\n")
        assert last == "data: [DONE]"
        return "".join(json.loads(each[6:])["choices"][0]["text"] for each in events)

"""A real etcd, API server, controller manager and scheduler, on a bridge that pods can join."""

import contextlib
import json
import os
import secrets
import subprocess

import httpx

from tests.deploy.helm import run
from tests.e2e.harness import wait_for

BRIDGE, SUBNET = "pods", "10.244.0"
HOST = f"{SUBNET}.1"
SERVER = f"https://{HOST}:6443"


class ControlPlane:
    """Its KUBECONFIG is in force for the commands of this process."""

    def __init__(self, folder):
        self._folder = folder
        self._processes = []
        token = secrets.token_hex()
        (folder / "tokens").write_text(f"{token},admin,admin,system:masters\n")
        run("openssl", "genrsa", "-out", folder / "accounts.key")
        self.config = folder / "kubeconfig"
        config = {
            "clusters": [
                {"name": "a", "cluster": {"server": SERVER, "insecure-skip-tls-verify": True}}
            ],
            "users": [{"name": "a", "user": {"token": token}}],
            "contexts": [{"name": "a", "context": {"cluster": "a", "user": "a"}}],
            "current-context": "a",
        }
        self.config.write_text(json.dumps(config))
        os.environ.update(KUBECONFIG=str(self.config), HOME=str(folder), no_proxy="*", NO_PROXY="*")
        headers = {"Authorization": f"Bearer {token}"}
        self.http = httpx.Client(base_url=SERVER, headers=headers, verify=False, timeout=60)

    def __enter__(self):
        run("ip", "link", "set", "lo", "up")
        run("ip", "link", "add", BRIDGE, "up", "type", "bridge")
        run("ip", "link", "set", BRIDGE, "address", "02:00:00:00:00:01")
        run("ip", "address", "add", f"{HOST}/24", "dev", BRIDGE)
        self.start("etcd", "--data-dir=etcd")
        self.start(
            "kube-apiserver",
            "--etcd-servers=http://localhost:2379",
            f"--advertise-address={HOST}",
            "--cert-dir=.",
            "--token-auth-file=tokens",
            "--authorization-mode=RBAC",
            "--service-cluster-ip-range=10.96.0.0/24",
            "--service-account-issuer=test",
            "--service-account-key-file=accounts.key",
            "--service-account-signing-key-file=accounts.key",
            "--enable-admission-plugins=PodSecurity",
            "--disable-admission-plugins=TaintNodesByCondition",
        )
        wait_for(self._is_ready)
        usual = [f"--kubeconfig={self.config}", "--leader-elect=false", "--secure-port=0"]
        self.start("kube-controller-manager", *usual, "--controllers=*,-node-lifecycle-controller")
        self.start("kube-scheduler", *usual)
        return self

    def __exit__(self, *_):
        for process in reversed(self._processes):
            process.kill()

    def start(self, program, *options):
        with (self._folder / f"{program}.log").open("w") as log:
            process = subprocess.Popen([program, *options], cwd=self._folder, stderr=log)
        self._processes.append(process)
        return process

    def _is_ready(self):
        for process in self._processes:
            assert process.poll() is None, (self._folder / f"{process.args[0]}.log").read_text()
        with contextlib.suppress(httpx.TransportError):
            return self.http.get("/readyz").is_success

    def get(self, path):
        return self.http.get(path).raise_for_status().json()

    def create(self, path, name, labels=None, **fields):
        metadata = {"name": name, "labels": labels}
        reply = self.http.post(path, json={"metadata": metadata, **fields})
        assert reply.is_success, reply.text

"""What a kubelet does for a pod: its container's own command, environment, volumes and probes.

The container is a process in a sandbox, with an address of its own. It is never restarted.
"""

import base64
import contextlib
import json
import os
import re
import signal
import subprocess
import sys
import threading
import time
from datetime import UTC, datetime
from pathlib import Path

import httpx

from tests.deploy.control_plane import BRIDGE
from tests.deploy.helm import run
from tests.deploy.image import instruction, sandbox


def expand(text, variables):
    return re.sub(r"\$\((\w+)\)", lambda found: variables.get(found[1], found[0]), text)


class Pod(threading.Thread):
    def __init__(self, node, manifest, address):
        super().__init__(daemon=True)
        self.name, self.namespace = (manifest["metadata"][key] for key in ["name", "namespace"])
        self.address = address
        self.deleted = threading.Event()
        self.ready = self._has_started = False
        self.fault = None
        (self._container,) = manifest["spec"]["containers"]
        self.role = self._container["name"]
        self._node, self._spec = node, manifest["spec"]
        self._api = f"/api/v1/namespaces/{self.namespace}"
        self.folder = node.folder / manifest["metadata"]["uid"]
        self.folder.mkdir()
        self._probed_at, self._failures = {}, {}

    def log(self):
        return (self.folder / "log").read_text()

    def metrics(self):
        return httpx.get(f"http://{self.address}:9090/metrics", verify=False).text

    def run(self):
        try:
            self._start()
            while not self.deleted.wait(0.1):
                assert self._process.poll() is None, "it has exited"
                self._probe()
            os.kill(self._pid, signal.SIGTERM)
            assert self._process.wait(self._spec["terminationGracePeriodSeconds"]) == 0
        except Exception as error:
            self.fault = f"{self.name}: {error!r}"
            self.deleted.wait()
        self._node.api.http.delete(f"{self._api}/pods/{self.name}?gracePeriodSeconds=0")

    def execute(self, command):
        """As `kubectl exec` would."""
        words = ["nsenter", "--target", str(self._pid), "--net", *self._sandbox, *command]
        return subprocess.run(words, capture_output=True, text=True)

    def _secret(self, name):
        data = self._node.api.get(f"{self._api}/secrets/{name}")["data"]
        return {key: base64.b64decode(text).decode() for key, text in data.items()}

    def _variables(self):
        variables = dict(each.split("=") for each in instruction("ENV"))
        if self.role == "valkey":
            variables = {"PATH": f"{sys.prefix}/bin"}
        for each in self._container.get("env", []):
            if "value" in each:
                variables[each["name"]] = expand(each["value"], variables)
            else:
                source = each["valueFrom"]["secretKeyRef"]
                variables[each["name"]] = self._secret(source["name"])[source["key"]]
        return variables

    def _folder_of(self, volume):
        if claim := volume.get("persistentVolumeClaim"):
            bound = self._node.api.get(f"{self._api}/persistentvolumeclaims/{claim['claimName']}")
            source = self._node.api.get(f"/api/v1/persistentvolumes/{bound['spec']['volumeName']}")
            return Path(source["spec"]["hostPath"]["path"])
        folder = self.folder / volume["name"]
        folder.mkdir()
        if "emptyDir" not in volume:
            for name, text in self._secret(volume["secret"]["secretName"]).items():
                (folder / name).write_text(text)
        return folder

    def _sandbox_for(self, variables):
        image = (
            {sys.prefix: sys.prefix} if self.role == "valkey" else {"/opt/sheaf": self._node.sheaf}
        )
        volumes = {each["name"]: self._folder_of(each) for each in self._spec["volumes"]}
        mounts = {each["mountPath"]: each for each in self._container["volumeMounts"]}
        writable = [path for path, each in mounts.items() if not each.get("readOnly")]
        sources = {path: volumes[each["name"]] for path, each in mounts.items()}
        return sandbox(image | self._node.resolver_files | sources, variables, writable)

    def _start(self):
        variables = self._variables()
        self._sandbox = self._sandbox_for(variables)
        command = self._container.get("command") or instruction("ENTRYPOINT")
        command = [expand(word, variables) for word in [*command, *self._container["args"]]]
        info, info_end = os.pipe()
        waiting = ["--unshare-net", "--info-fd", str(info_end), "--block-fd", "0"]
        with (self.folder / "log").open("w") as log:
            ends = {"stdin": subprocess.PIPE, "stdout": log, "stderr": log, "pass_fds": [info_end]}
            self._process = subprocess.Popen([*self._sandbox, *waiting, *command], **ends)
        os.close(info_end)
        with open(info) as told:
            self._pid = json.load(told)["child-pid"]
        self._join_bridge()
        self._process.stdin.close()
        self._report()

    def _join_bridge(self):
        link, inside = f"pod{self._pid}", ["nsenter", "--target", self._pid, "--net", "ip"]
        run("ip", "link", "add", link, "type", "veth", "peer", "name", "eth0", "netns", self._pid)
        run("ip", "link", "set", link, "master", BRIDGE, "up")
        run(*inside, "address", "add", f"{self.address}/24", "dev", "eth0")
        run(*inside, "link", "set", "eth0", "up")

    def _passes(self, probe):
        if "exec" in probe:
            return self.execute(probe["exec"]["command"]).returncode == 0
        ports = {each["name"]: each["containerPort"] for each in self._container["ports"]}
        url = f"http://{self.address}:{ports[probe['httpGet']['port']]}{probe['httpGet']['path']}"
        with contextlib.suppress(httpx.TransportError):
            return httpx.get(url, timeout=probe["timeoutSeconds"], verify=False).is_success
        return False

    def _verdict(self, kind):
        """True if the probe is due and passes, False once it has failed too often, else None."""
        probe = self._container[kind]
        if time.monotonic() < self._probed_at.get(kind, 0) + probe["periodSeconds"]:
            return None
        self._probed_at[kind] = time.monotonic()
        passed = self._passes(probe)
        self._failures[kind] = 0 if passed else self._failures.get(kind, 0) + 1
        return passed if passed or self._failures[kind] >= probe["failureThreshold"] else None

    def _probe(self):
        verdict = self._verdict("livenessProbe" if self._has_started else "startupProbe")
        assert verdict is not False, "a kubelet would kill it"
        self._has_started |= bool(verdict)
        if self._has_started and self._verdict("readinessProbe") == (not self.ready):
            self.ready = not self.ready
            self._report()

    def _report(self):
        now = datetime.now(UTC).strftime("%FT%TZ")
        condition = {"type": "Ready", "status": str(self.ready), "lastTransitionTime": now}
        status = {"phase": "Running", "podIP": self.address, "conditions": [condition]}
        self._node.api.http.patch(
            f"{self._api}/pods/{self.name}/status",
            json={"status": status},
            headers={"Content-Type": "application/strategic-merge-patch+json"},
        ).raise_for_status()

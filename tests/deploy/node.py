"""A node with two make-believe GPUs, which runs the pods bound to it and stands in for the DNS."""

import itertools
import threading
import time
from collections import defaultdict

from tests.deploy.control_plane import SUBNET
from tests.deploy.pod import Pod

DNS_SECONDS = 2  # how stale a record may be
HOSTS_BYTES = 4000


class Node:
    def __init__(self, api, folder, sheaf):
        self.api, self.folder, self.sheaf = api, folder, sheaf
        self.pods = {}  # all that it has ever run, by uid
        self.services = {}  # the ready addresses, by the Service's name
        self.resolver_files = {f"/etc/{name}": folder / name for name in ["hosts", "host.conf"]}
        (folder / "hosts").touch()
        (folder / "host.conf").write_text("multi on\n")
        self._addresses = (f"{SUBNET}.{number}" for number in itertools.count(2))
        self._stopping = threading.Event()
        self._thread = threading.Thread(target=self._watch)

    def __enter__(self):
        capacity = {"cpu": "64", "memory": "256Gi", "pods": "99", "nvidia.com/gpu": "2"}
        status = {"capacity": capacity, "conditions": [{"type": "Ready", "status": "True"}]}
        self.api.create("/api/v1/nodes", "node", status=status)
        self._thread.start()
        return self

    def __exit__(self, *_):
        self._stopping.set()
        self._thread.join()

    def _watch(self):
        resolved_at = 0
        while not self._stopping.wait(0.2):
            self._follow_pods()
            if time.monotonic() > resolved_at + DNS_SECONDS:
                resolved_at = time.monotonic()
                self._follow_services()

    def _follow_pods(self):
        for manifest in self.api.get("/api/v1/pods?fieldSelector=spec.nodeName=node")["items"]:
            uid = manifest["metadata"]["uid"]
            if uid not in self.pods:
                self.pods = {**self.pods, uid: Pod(self, manifest, next(self._addresses))}
                self.pods[uid].start()
            if "deletionTimestamp" in manifest["metadata"]:
                self.pods[uid].deleted.set()

    def _follow_services(self):
        services = defaultdict(list)
        for part in self.api.get("/apis/discovery.k8s.io/v1/endpointslices")["items"]:
            name = part["metadata"]["labels"]["kubernetes.io/service-name"]
            ready = [each for each in part["endpoints"] or [] if each["conditions"]["ready"]]
            services[name] += [each["addresses"][0] for each in ready]
        self.services = services
        lines = [f"{address} {name}\n" for name in services for address in services[name]]
        # Pods have this very file mounted, so it is overwritten in place, in one write.
        with (self.folder / "hosts").open("r+") as hosts:
            hosts.write("".join(lines).ljust(HOSTS_BYTES))

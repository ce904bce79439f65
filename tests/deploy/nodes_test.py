"""The commands of a worker on several nodes, as the chart renders them, run as local processes.

CPU ranks must see each other's processes, so these can't run in pods as `kubernetes_test` has them.
"""

import base64
import contextlib
import json
import re
import subprocess

import grpc

from tests.deploy.helm import render
from tests.e2e.harness import BINARY, PATIENCE, Server, Stub, environment, ids, sheaf, wait_for

NODES, GPUS = 3, 2
PROMPT = [2, 3, 4]


def local_arguments(template, objects, folder):
    """With the pod's Secrets in a folder, and CPUs for its GPUs."""
    (container,) = template["spec"]["containers"]
    volumes = {each["name"]: each for each in template["spec"]["volumes"]}
    for mount in container["volumeMounts"]:
        if secret := volumes[mount["name"]].get("secret"):
            place = folder / mount["mountPath"].lstrip("/")
            place.mkdir(parents=True)
            for name, text in objects[f"Secret/{secret['secretName']}"]["data"].items():
                (place / name).write_bytes(base64.b64decode(text))
    devices = ",".join(["cpu"] * container["resources"]["limits"]["nvidia.com/gpu"])
    return [
        word.replace("=/etc/", f"={folder}/etc/").replace("--devices=all", f"--devices={devices}")
        for word in container["args"]
    ]


class Leader(Server):
    def __init__(self, words, folder):
        self._certificates = folder / "etc/sheaf/internal-tls"
        super().__init__(None, *words[1:], command=words[0], ready=False)

    def connect(self):
        """As a coordinator does."""
        files = [self._certificates / name for name in ["ca.crt", "tls.key", "tls.crt"]]
        credentials = grpc.ssl_channel_credentials(*(file.read_bytes() for file in files))
        options = [("grpc.ssl_target_name_override", "sheaf-worker"), ("grpc.enable_http_proxy", 0)]
        self._channels.append(grpc.secure_channel(self.address, credentials, options))
        return Stub(self._channels[-1], "sheaf.v1.Inference")


def test_the_nodes_join_serve_and_drain_together(model, tmp_path):
    objects = render(
        model=str(model),
        worker={"nodes": NODES, "gpus": GPUS, "extraArgs": ["--rank-timeout=60"]},
        tls={"enabled": False},
    )
    group = objects["LeaderWorkerSet/sheaf-ranks"]["spec"]["leaderWorkerTemplate"]
    words = local_arguments(group["leaderTemplate"], objects, tmp_path / "0")
    (port,) = re.findall(r"--rank-listen=0.0.0.0:(\d+)", str(words))
    words = [re.sub(r"0\.0\.0\.0:\d+", "127.0.0.1:0", word) for word in words]
    with contextlib.ExitStack() as stack:
        leader = stack.enter_context(Leader(words, tmp_path / "0"))
        free_port = wait_for(lambda: re.search(r"ranks join on [\d.]+:(\d+)", leader.log()))[1]
        others = []
        for node in range(1, group["size"]):
            assert leader.get("/readyz")[0] == 503
            words = local_arguments(group["workerTemplate"], objects, tmp_path / str(node))
            address = f"$(LWS_LEADER_ADDRESS):{port}", f"127.0.0.1:{free_port}"
            words = [word.replace(*address) for word in words]
            others.append(subprocess.Popen([BINARY, *words], env=environment()))
            stack.callback(others[-1].kill)
        wait_for(lambda: leader.get("/readyz")[0] == 200)

        for other in others:  # The controller deletes all the pods of a group at once.
            other.terminate()
        stream = leader.api.Decode(
            prompt=ids(PROMPT), sampling={"temperature": 0}, max_tokens=24, ignore_eos=True
        )
        replies = [next(stream)]
        leader.process.terminate()
        tokens = [token for reply in [*replies, *stream] for token in reply.tokens]
        assert [each.wait(PATIENCE) for each in [leader.process, *others]] == [0] * NODES
    alone = ["--prompt-ids", ",".join(map(str, PROMPT)), "--temperature=0", "--max-tokens=24"]
    expected = sheaf("generate", model, *alone, "--ignore-eos", "--json").stdout
    assert tokens == json.loads(expected)["tokens"]

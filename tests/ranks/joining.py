"""Ranks that join a worker by address, on loopback."""

import contextlib
import re
import subprocess

from tests.e2e.harness import BINARY, Server, environment, wait_for


class Cluster(contextlib.ExitStack):
    """A worker that is rank 0, and waits for the others."""

    def __init__(self, model, folder, *options, ranks=2):
        super().__init__()
        self.token = folder / "token"
        self.token.write_text("a secret of some length\n")
        self._sharers = ["--sharers", str(ranks)]
        options += ("--ranks", ranks, *self._sharers, "--rank-listen", "127.0.0.1:0")
        options += ("--rank-token", self.token)
        self.server = self.enter_context(
            Server(model, *options, command="worker", ready=False, NCCL_SOCKET_IFNAME="lo")
        )
        self.address = wait_for(lambda: re.search(r"ranks join on (\S+)\n", self.server.log()))[1]

    def join(self, model, token=None, binary=BINARY, more=()):
        options = [*more, "--join", self.address, *self._sharers]
        options += ["--rank-token", token or self.token]
        rank = subprocess.Popen(
            [binary, "rank", model, *options],
            env=environment(NCCL_SOCKET_IFNAME="lo"),
            stderr=subprocess.PIPE,
            text=True,
        )
        self.callback(rank.kill)
        return rank

"""A `sheaf serve`, `worker` or `coordinator` on free loopback ports, for tools and tests."""

import json
import re
import subprocess
import tempfile
import time
import urllib.error
import urllib.request
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import Any, Self

import grpc

from tools.measure.stub import PATIENCE, Stub

DIRECT = urllib.request.build_opener(urllib.request.ProxyHandler({}))


def wait_for(condition: Callable[[], Any]) -> Any:
    deadline = time.monotonic() + PATIENCE
    while not (result := condition()):
        if time.monotonic() > deadline:
            raise TimeoutError("waited too long")
        time.sleep(0.01)
    return result


class Server:
    """A context manager, which on exit stops the server and checks its exit code."""

    def __init__(
        self,
        program: Path,
        command: str,
        arguments: Iterable[object],
        environment: Mapping[str, str] | None = None,
        ready: bool = True,
    ) -> None:
        self.program = program
        self.expected_exit = 0
        self._folder = tempfile.TemporaryDirectory()
        self._log = Path(self._folder.name, "log")
        self._channels: list[grpc.Channel] = []
        ports = ["--listen", "127.0.0.1:0", "--admin", "127.0.0.1:0"]
        ports += ["--http", "127.0.0.1:0"] if command != "worker" else []
        started_at = time.monotonic()
        with self._log.open("w") as log:
            self.process = subprocess.Popen(
                [program, command, *ports, *map(str, arguments)],
                env=environment,
                stdout=log,
                stderr=log,
            )
        try:
            self.admin = self._await_log(r'admin port on (\S+?)["\n]')[1]
            self.address = self._await_log(r'gRPC port on (\S+?)["\n]')[1]
            if command != "worker":
                self.http = self._await_log(r'HTTP port on (\S+?)["\n]')[1]
            if ready:
                self._await_log("Ready")
            self.start_seconds = time.monotonic() - started_at
            self.api = self.connect()
        except BaseException:
            self.process.kill()
            raise

    def __enter__(self) -> Self:
        return self

    def __exit__(self, failure: object, *_: object) -> None:
        for channel in self._channels:
            channel.close()
        try:
            self.process.terminate()
            if self.process.wait(PATIENCE) != self.expected_exit and not failure:
                raise self._ended()
        finally:
            self.process.kill()
            self._folder.cleanup()

    def _ended(self) -> ChildProcessError:
        return ChildProcessError(f"the server ended with {self.process.returncode}:\n{self.log()}")

    def _await_log(self, pattern: str) -> re.Match[str]:
        def search() -> re.Match[str] | None:
            if self.process.poll() is not None:
                raise self._ended()
            return re.search(pattern, self.log())

        return wait_for(search)

    def log(self) -> str:
        return self._log.read_text()

    def connect(
        self, service: str = "sheaf.v1.Inference", options: Iterable[tuple[str, int]] = ()
    ) -> Stub:
        options = [("grpc.enable_http_proxy", 0), *options]
        self._channels.append(grpc.insecure_channel(self.address, options))
        return Stub(self._channels[-1], service)

    def get(self, path: str) -> tuple[int, str]:
        try:
            with DIRECT.open(f"http://{self.admin}{path}", timeout=PATIENCE) as reply:
                return reply.status, reply.read().decode()
        except urllib.error.HTTPError as error:
            return error.code, ""

    def post(self, path: str, body: object) -> bytes:
        """Sends JSON to the HTTP port, and reads the whole reply."""
        url, headers = f"http://{self.http}{path}", {"Content-Type": "application/json"}
        request = urllib.request.Request(url, json.dumps(body).encode(), headers)
        with DIRECT.open(request, timeout=PATIENCE) as reply:
            return bytes(reply.read())

    def metric(self, name: str) -> float:
        (value,) = re.findall(rf"^sheaf_{name} (\S+)$", self.get("/metrics")[1], re.M)
        return float(value)

    def report(self) -> Any:
        """The report of its capacity and load that a coordinator would get."""
        return self.connect("sheaf.v1.Cluster").Status().members[0].report

    def wait_until_idle(self) -> None:
        gauges = ["requests_running", "requests_waiting", "kv_usage_ratio"]
        wait_for(lambda: not any(map(self.metric, gauges)))

"""Workers, coordinators and Valkey as real processes on loopback, and links that can be cut."""

import contextlib
import json
import os
import secrets
import signal
import socket
import subprocess
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import grpc

from tests.e2e.harness import CONTEXT, DEVICE, PATIENCE, Server, wait_for


class Process(Server):
    """A server that logs JSON, and that a test may kill or pause."""

    def __init__(self, model, *options, **keywords):
        threads = {"OMP_NUM_THREADS": "1"} if DEVICE == "cpu" else {}
        super().__init__(model, "--log-format", "json", *options, **threads, **keywords)

    def __exit__(self, *failure):
        self.resume()
        super().__exit__(*failure)

    def kill(self):
        self.expected_exit = -signal.SIGKILL
        self.process.kill()
        self.process.wait(PATIENCE)

    def pause(self):
        self.process.send_signal(signal.SIGSTOP)

    def resume(self):
        self.process.send_signal(signal.SIGCONT)

    def lines(self, **fields):
        """Its log's lines that have these fields."""
        lines = map(json.loads, self.log().split("\n")[:-1])
        return [line for line in lines if fields.items() <= line.items()]

    def calls(self, **fields):
        """Its log's lines for calls that have ended, and that have these fields."""
        return [line for line in self.lines(**fields) if "prompt_tokens" in line]


class Worker(Process):
    def __init__(self, model, *options, **keywords):
        sizes = ["--max-streams", 64, "--kv-tokens", 4 * CONTEXT, "--name", "tiny"]
        super().__init__(model, *sizes, *options, command="worker", **keywords)


class Coordinator(Process):
    """Waits until its workers, which are anything with an `address`, have joined."""

    def __init__(self, workers, *options, **keywords):
        listed = ",".join(worker.address for worker in workers)
        # A busy machine can look like a hung worker.
        usual = ["--workers", listed, "--drain-delay", 0, "--worker-timeout", PATIENCE]
        super().__init__(None, *usual, *options, command="coordinator", **keywords)
        if keywords.get("ready", True):
            self.await_workers(len(workers))

    def await_workers(self, count):
        wait_for(lambda: self.metric("workers_ready") == count)


def code_of(call):
    try:
        call()
    except grpc.RpcError as error:
        return error.code().name
    return "OK"


def fake_dns(records):
    """The environment in which the name `workers.test` has the addresses in that file."""
    return {
        "FAKE_DNS": str(records),
        "LD_PRELOAD": str(Path(os.environ["FAKE_DNS_LIBRARY"]).resolve()),
        "ASAN_OPTIONS": "verify_asan_link_order=0",
    }


def in_parallel(function, items):
    with ThreadPoolExecutor(32) as pool:
        return list(pool.map(function, items))


def listen():
    listener = socket.create_server(("127.0.0.1", 0))
    return listener, f"127.0.0.1:{listener.getsockname()[1]}"


def free_address():
    """A random loopback host. Other tests draw others, and outgoing connections use 127.0.0.1."""
    return f"127.1.{secrets.randbelow(256)}.{1 + secrets.randbelow(254)}:16379"


def hang_up(*sockets):
    for each in sockets:
        with contextlib.suppress(OSError):
            each.shutdown(socket.SHUT_RDWR)


class Slot:
    """A fixed address, behind which a worker can be replaced or cut off.

    If `poison` passes through it, the worker is killed before it can answer.
    """

    def __init__(self, model, *options, poison=None):
        self._arguments = (model, *options)
        self._poison = poison
        self._sockets = []
        self._silenced = set()
        self.cut = False
        self.past_calls = []
        self.worker = Worker(*self._arguments)
        self._listener, self.address = listen()
        threading.Thread(target=self._accept, daemon=True).start()

    def __enter__(self):
        return self

    def __exit__(self, *failure):
        hang_up(self._listener, *self._sockets)
        self._listener.close()
        self.worker.__exit__(*failure)

    def restart(self, model=None):
        """Waits for the worker, which must have been told to end, and starts another."""
        self.worker.process.wait(PATIENCE)
        self.past_calls += self.worker.calls()
        self.worker.__exit__(None)
        self.worker = Worker(model or self._arguments[0], *self._arguments[1:])

    def silence(self):
        """Its connections lose all that is sent, and new ones are refused while `cut` is set."""
        self.cut = True
        self._silenced.update(self._sockets)

    def reset(self):
        hang_up(*self._sockets)

    def _accept(self):
        with contextlib.suppress(OSError):
            while True:
                self._connect(self._listener.accept()[0])

    def _connect(self, near):
        host, port = self.worker.address.split(":")
        far = socket.socket()
        if self.cut or far.connect_ex((host, int(port))):
            near.close()
            far.close()
            return
        self._sockets += [near, far]
        for source, sink in (near, far), (far, near):
            sink.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            threading.Thread(target=self._pump, args=(source, sink), daemon=True).start()

    def _pump(self, source, sink):
        tail = b""
        with contextlib.suppress(OSError):
            while data := source.recv(1 << 16):
                if self._poison and self._poison in tail + data:
                    self.worker.kill()
                tail = data[-256:]
                if source not in self._silenced:
                    sink.sendall(data)
        hang_up(source, sink)
        self._sockets.remove(source)
        source.close()


class Valkey:
    def __init__(self, folder, *options, port_option="--port", address=None):
        self.address = address or free_address()
        self.host, self.port = self.address.split(":")
        self.url = f"valkey://{self.address}"
        self._log = folder / "valkey.log"
        self._command = ["valkey-server", "--bind", self.host, "--port", 0, port_option, self.port]
        self._command += ["--dir", folder, "--save", "", "--appendonly", "yes"]
        # Its log outlives a killed process without fsync, for which a busy disk may take seconds.
        self._command += ["--appendfsync", "no", *options]
        self.start()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.kill()

    def start(self):
        with self._log.open("w") as log:
            self.process = subprocess.Popen(list(map(str, self._command)), stdout=log, stderr=log)

        def is_up():
            assert self.process.poll() is None, self._log.read_text()
            return "Ready to accept" in self._log.read_text()

        wait_for(is_up)

    def kill(self):
        self.process.kill()
        self.process.wait(PATIENCE)

    def ask(self, *words, given=None):
        """With no words, it runs the lines that it is `given`."""
        command = ["valkey-cli", "-h", self.host, "-p", self.port, "--raw", *map(str, words)]
        done = subprocess.run(command, input=given, capture_output=True, check=True)
        return done.stdout.removesuffix(b"\n")

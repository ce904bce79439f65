"""Times one tenant's short chats while another sends each kind of costly request.

Each kind gives a line of JSON. The tool fails if a short chat is refused.
"""

import json
import multiprocessing
import random
import socket
import statistics
import sys
import tempfile
import time
from collections import Counter
from collections.abc import Callable
from concurrent.futures import Future, ProcessPoolExecutor, ThreadPoolExecutor
from contextlib import ExitStack, closing, suppress
from dataclasses import dataclass
from functools import partial
from http.client import HTTPConnection
from pathlib import Path

import grpc

sys.path.insert(0, str(Path(__file__).absolute().parents[1]))

from tools.arguments import served_model_parser
from tools.measure.chats import Chat
from tools.measure.features import object_of, text, tokens, word
from tools.measure.server import Server
from tools.measure.stub import PATIENCE, Stub, ids
from tools.synthetic.tensors import Json

KEYS = {"heavy": "key-of-the-heavy-tenant", "light": "key-of-the-light-tenant"}
CHAT = "/v1/chat/completions"


def post(connection: HTTPConnection, tenant: str, path: str, body: Json) -> int:
    connection.request("POST", path, json.dumps(body), {"x-api-key": KEYS[tenant]})
    with connection.getresponse() as reply:
        reply.read()
        return reply.status


@dataclass(frozen=True)
class HeavyTenant:
    """Runs in a process of its own. Each kind returns how its requests ended."""

    http: str
    address: str
    shrink: int

    def count(self, full: int) -> int:
        return -(-full // self.shrink)

    def send(self, bodies: list[Json], path: str = CHAT) -> list[object]:
        def one(body: Json) -> int:
            with closing(HTTPConnection(self.http, timeout=PATIENCE)) as connection:
                return post(connection, "heavy", path, body)

        with ThreadPoolExecutor(len(bodies)) as threads:
            return list(threads.map(one, bodies))

    def schemas(self, *schemas: Json) -> list[object]:
        """Eight of each at once, under names that no cache has."""
        chats = [
            Chat([word()], self.count(32), schema=object_of({text(12): schema}))
            for schema in schemas * self.count(8)
        ]
        return self.send([chat.completions() for chat in chats])

    def deep_schemas(self) -> list[object]:
        name = {"properties": {"a" * 20_000: {}}, "additionalProperties": True}
        chain = {str(i): {"$ref": f"#/$defs/{i + 1}"} for i in range(10_000)} | {"10000": {}}
        chat = Chat([word()], 1, schema={"$ref": "#/$defs/0", "$defs": chain})
        brackets = {"pattern": "(" * 40_000 + ")" * 40_000}
        return self.schemas(name, brackets) + self.send([chat.completions()] * self.count(8))

    def slow_masks(self) -> list[object]:
        patterns = r"^(\S+\s*){1,200}$", "^.{1,1000}$", r"^(\w+\s?){1,100}$"
        return self.schemas(*({"type": "string", "pattern": each} for each in patterns))

    def slow_compiles(self) -> list[object]:
        """The pattern's shortest text has 10^9 letters, so it takes all the work that it may."""
        pattern = "^(?=([ab]{997})*$)(?=([ab]{991})*$)(?=([ab]{983})*$)[ab]+$"
        names = [f"item {i}" for i in range(20_000)]
        return self.schemas({"enum": names}, {"type": "string", "pattern": pattern})

    def choices(self, max_tokens: int, **fields: object) -> list[object]:
        body = Chat([word()], self.count(max_tokens)).completions()
        return self.send([body | {"n": 256, "ignore_eos": True} | fields])

    def long_response(self) -> list[object]:
        return self.choices(512, logprobs=True, top_logprobs=20)

    def long_settings(self) -> list[object]:
        return self.choices(8, chat_template_kwargs={"unused": "a" * 4_000_000})

    def long_prompt(self) -> list[object]:
        body = {"prompt": tokens(self.count(100_000)), "max_tokens": 1}
        return self.send([body], "/v1/completions")

    def uploads(self, framing: str, body: bytes) -> list[object]:
        """Bodies of 16 MiB that lack their end."""
        head = f"POST {CHAT} HTTP/1.1\r\nx-api-key: {KEYS['heavy']}\r\n{framing}"
        start = f"{head}\r\n\r\n".encode() + body
        host, port = self.http.rsplit(":", 1)
        with ExitStack() as stack:
            for _ in range(self.count(33)):
                connection = stack.enter_context(socket.create_connection((host, int(port))))
                with suppress(ConnectionError):
                    connection.sendall(start)
            time.sleep(0.5)
        time.sleep(1.5 / self.shrink)  # The server gives the memory back meanwhile.
        return ["unfinished"] * self.count(33)

    def whole_uploads(self) -> list[object]:
        return self.uploads(f"Content-Length: {16 << 20}", b" " * ((16 << 20) - 1))

    def chunked_uploads(self) -> list[object]:
        return self.uploads("Transfer-Encoding: chunked", b"2000\r\n%8192s\r\n" % b"" * 2040)

    def sessions(self) -> list[object]:
        """More than the store holds."""
        prompt = ids(tokens(self.count(32_000)))
        key = [("authorization", f"Bearer {KEYS['heavy']}")]

        def one(api: Stub) -> str:
            try:
                session = api.Prefill(prompt=ids([2]), metadata=key).session_id
                list(api.Decode(session_id=session, prompt=prompt, max_tokens=0, metadata=key))
            except grpc.RpcError as error:
                return str(error.code().name)
            return "OK"

        with (
            grpc.insecure_channel(self.address, [("grpc.enable_http_proxy", 0)]) as channel,
            ThreadPoolExecutor(8) as threads,
        ):
            return list(threads.map(one, [Stub(channel, "sheaf.v1.Inference")] * self.count(8500)))


KINDS: dict[str, Callable[[HeavyTenant], list[object]]] = {
    "deep-schemas": HeavyTenant.deep_schemas,
    "slow-masks": HeavyTenant.slow_masks,
    "slow-compiles": HeavyTenant.slow_compiles,
    "choices": partial(HeavyTenant.choices, max_tokens=64),
    "long-settings": HeavyTenant.long_settings,
    "uploads": HeavyTenant.whole_uploads,
    "chunked-uploads": HeavyTenant.chunked_uploads,
    "long-prompt": HeavyTenant.long_prompt,
    "long-response": HeavyTenant.long_response,
    "sessions": HeavyTenant.sessions,
}


def short_chat(connection: HTTPConnection) -> None:
    if (code := post(connection, "light", CHAT, Chat([text(40)], 1).completions())) != 200:
        raise ConnectionError(f"a short chat got {code}")


def probe(connection: HTTPConnection) -> None:
    """The serving loop answers it alone, so it waits for whatever holds that."""
    connection.request("GET", "/health")
    connection.getresponse().read()


def times_during(
    work: Future[list[object]], http: str, ask: Callable[[HTTPConnection], None], pause: float
) -> Json:
    times_ms: list[float] = []
    with closing(HTTPConnection(http, timeout=PATIENCE)) as connection:
        while not times_ms or not work.done():
            time.sleep(random.uniform(0, 2 * pause))
            start = time.perf_counter()
            ask(connection)
            times_ms.append(1e3 * (time.perf_counter() - start))
    figures = {"median_ms": statistics.median(times_ms), "worst_ms": max(times_ms)}
    return {name: round(ms, 1) for name, ms in figures.items()} | {"count": len(times_ms)}


def measure(server: Server, work: Future[list[object]]) -> Json:
    start, steps = time.monotonic(), server.metric("steps_total")
    with ThreadPoolExecutor(1) as thread:
        probes = thread.submit(times_during, work, server.http, probe, 0.001)
        chats = times_during(work, server.http, short_chat, 0.02)
    step_ms = 1e3 * (time.monotonic() - start) / (server.metric("steps_total") - steps)
    server.wait_until_idle()
    figures = {"chats": chats, "probes": probes.result(), "ms_per_batch": round(step_ms, 1)}
    return figures | {"ended": Counter(map(str, work.result()))}


def idle() -> list[object]:
    time.sleep(0.3)
    return []


def main() -> None:
    parser = served_model_parser(__doc__)
    parser.add_argument("--only", nargs="+", choices=KINDS, default=KINDS, metavar="KIND")
    options = parser.parse_args()
    with ExitStack() as stack:
        spawning = multiprocessing.get_context("spawn")  # gRPC does not survive a fork
        process = stack.enter_context(ProcessPoolExecutor(1, spawning))
        started = process.submit(idle)
        keys = stack.enter_context(tempfile.NamedTemporaryFile("w"))
        print(*(f"{tenant} {key}" for tenant, key in KEYS.items()), sep="\n", file=keys, flush=True)
        arguments = [options.model, "--api-keys", keys.name, *options.serve.split()]
        server = stack.enter_context(Server(options.sheaf, "serve", arguments))
        started.result()
        heavy = HeavyTenant(server.http, server.address, options.shrink)
        loads = {"quiet": idle} | {kind: partial(KINDS[kind], heavy) for kind in options.only}
        for kind, load in loads.items():
            print(json.dumps({"kind": kind} | measure(server, process.submit(load))), flush=True)


if __name__ == "__main__":
    try:
        main()
    except OSError as error:
        sys.exit(str(error))

"""Times each feature through gRPC, the HTTP APIs and the command line, to find the slow spots.

Inputs are small, usual and ten times the usual, so a growth above 10 is worse than linear.
The model needs a tokenizer and a chat template.
"""

import argparse
import re
import resource
import sys
import time
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

import grpc

sys.path.insert(0, str(Path(__file__).absolute().parents[1]))

from tools.arguments import positive, served_model_parser
from tools.measure.features import FEATURES, Feature, Request, completion, tools
from tools.measure.loads import output_of
from tools.measure.server import Server

STREAMS = [20, 200, 2000]
COLUMNS = "{:11}{:31}{:10}{:>9}{:>10}{:>12}{:>8}"

Action = Callable[[], object]
Send = Callable[[Server, Request], None]


def over_grpc(server: Server, request: Request) -> None:
    method, fields = request.grpc
    reply = getattr(server.api, method)(**fields)
    if isinstance(reply, Iterator):
        list(reply)


def over_http(server: Server, request: Request, api: str = "") -> None:
    events = server.post(*(request.other_apis[api] if api else request.http))
    if re.search(rb'data: \{"error"|event: (error|response.failed)', events):
        raise ConnectionError(events[-200:])


def by_command(server: Server, request: Request) -> None:
    output_of(server.program, *request.command.split(), "--server", server.address)


def at_once(send: Callable[[Request], None], requests: list[Request]) -> None:
    with ThreadPoolExecutor(len(requests)) as threads:
        list(threads.map(send, requests))


def interfaces_of(request: Request) -> dict[str, Send]:
    found: dict[str, Send] = {"gRPC": over_grpc, "HTTP": over_http}
    found |= {api: partial(over_http, api=api) for api in request.other_apis}
    return found | {"command": by_command} if request.command else found


def has(server: Server, need: str) -> bool:
    if need == "images":
        return bool(server.api.ListModels().models[0].image_tokens)
    if need == "a host tier":
        return bool(server.report().host_cache_tokens)
    try:
        if need == "tools":
            over_grpc(server, tools(1))
    except grpc.RpcError:
        return False
    return True


def evict_all(server: Server) -> None:
    report = server.report()
    length = min(report.context_length - 1, 4096)
    for _ in range(report.cache_tokens // length + 1):
        over_grpc(server, completion(length, 1))


def cpu_seconds(server: Server) -> float:
    """The CPU time of the server, and of the commands that have ended."""
    commands = resource.getrusage(resource.RUSAGE_CHILDREN)
    clock = ~server.process.pid << 3 | 2  # as Linux's clock_getcpuclockid makes it
    return time.clock_gettime(clock) + commands.ru_utime + commands.ru_stime


class Sweep:
    def __init__(self, options: argparse.Namespace) -> None:
        self.options = options
        self.clock: Callable[[], float] = time.monotonic
        self.failed = False

    def milliseconds(self, action: Action) -> float:
        start = self.clock()
        action()
        return 1e3 * (self.clock() - start)

    def row(self, name: str, sizes: str, interface: str, actions: Iterable[Action]) -> None:
        try:
            times = [self.milliseconds(action) for action in actions]
        except (OSError, grpc.RpcError) as error:
            self.failed = True
            print(f"{name} through {interface} failed: {error}", flush=True)
            return
        cells = [f"{value:.1f}" for value in (*times, times[2] / times[1])]
        print(COLUMNS.format(name, sizes, interface, *cells), flush=True)

    def wants(self, name: str) -> bool:
        return not self.options.only or name in self.options.only

    def shrunk(self, sizes: list[int]) -> list[int]:
        small, usual = (max(size // self.options.shrink, 2) for size in sizes[:2])
        return [small, usual, 10 * usual]

    def prepared(self, server: Server, feature: Feature, send: Send, size: int) -> Action:
        crowd = [feature.request(size) for _ in range(self.options.callers)]
        if earlier := [request.earlier for request in crowd if request.earlier]:
            at_once(partial(send, server), earlier)
        if feature.needs == "a host tier":
            evict_all(server)
        return partial(at_once, partial(send, server), crowd)

    def features(self, server: Server) -> None:
        for feature in (each for each in FEATURES if self.wants(each.name)):
            if not has(server, feature.needs):
                print(f"{feature.name:11}skipped: it needs {feature.needs}")
                continue
            sizes = [feature.small, feature.usual, 10 * feature.usual]
            sizes = self.shrunk(sizes) if feature.runs_model else sizes
            label = f"{', '.join(map(str, sizes))} {feature.unit}"
            for name, send in interfaces_of(feature.request(sizes[0])).items():
                actions = map(partial(self.prepared, server, feature, send), sizes)
                self.row(feature.name, label, name, actions)

    def streams(self, server: Server) -> None:
        counts = self.shrunk(STREAMS)
        label = f"{', '.join(map(str, counts))} calls, twice"  # the first time to warm up
        targets = {"gRPC": f"--server {server.address}", "HTTP": f"--url http://{server.http}"}
        for name, target in targets.items():
            bench = f"bench {target} --prompt-tokens 4 --max-tokens 4"
            commands = [f"{bench} --streams {n} --requests {n}".split() for n in counts]
            actions: list[Action] = [partial(output_of, server.program, *c) for c in commands]
            self.row("streams", label, name, actions)

    def run(self) -> None:
        sheaf, model, serve = self.options.sheaf, self.options.model, self.options.serve.split()
        if self.wants("load"):
            generate = partial(output_of, sheaf, "generate", model, "a", "--max-tokens", 1)
            print(
                f"load: a first token from the command line in {self.milliseconds(generate):.0f} ms"
            )
        with Server(sheaf, "serve", [model, "--max-queue", STREAMS[-1], *serve]) as server:
            print(f"load: a server is ready in {1e3 * server.start_seconds:.0f} ms\n")
            if self.options.cpu_time:
                self.clock = partial(cpu_seconds, server)
            print(
                COLUMNS.format(
                    "feature", "sizes", "through", "small ms", "usual ms", "tenfold ms", "growth"
                )
            )
            self.features(server)
            if self.wants("streams"):
                self.streams(server)


def main() -> None:
    parser = served_model_parser(__doc__)
    names = ["load", *(feature.name for feature in FEATURES), "streams"]
    parser.add_argument(
        "--only", nargs="+", choices=names, metavar="FEATURE", help=", ".join(names)
    )
    parser.add_argument("--callers", type=positive, default=1, help="callers of a feature at once")
    parser.add_argument("--cpu-time", action="store_true", help="measure CPU time, not wall time")
    sweep = Sweep(parser.parse_args())
    try:
        sweep.run()
    except OSError as error:
        sys.exit(str(error))
    if sweep.failed:
        sys.exit("a request failed")


if __name__ == "__main__":
    main()

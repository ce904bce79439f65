"""The benchmark's loads. Each takes a served model, and yields one or more sets of figures."""

import json
import random
import shutil
import statistics
import subprocess
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from itertools import pairwise
from pathlib import Path
from typing import Any

from tools.measure.server import Server, wait_for
from tools.measure.stub import ids
from tools.synthetic.tensors import Json

GREEDY = "--temperature 0"
SAMPLED = "--temperature 0.7 --top-k 64 --top-p 0.95"
TOP_P = "--temperature 1 --top-k 0 --top-p 0.9"
FLOOR_STREAM_LIMIT = 256  # Steps with more streams are compute-bound, and have no floor.
DEFAULT_MAX_STREAMS = 256
SWEEP_STREAMS = [2**power for power in range(11)]
# A GPU changes its kernels or their tiles just past some powers of two.
STEP_STREAMS = [1, 2, 4, 8, 9, 16, 17, 32, 33, 64, 65, 128, 129, 256]
FIRST_CALL_LENGTHS = [20, 50, 90, 150, 270, 420, 700, 1100, 1700, 2900, 4700, 7000]


def output_of(*command: object, **options: Any) -> str:
    done = subprocess.run([*map(str, command)], capture_output=True, text=True, **options)
    if done.returncode != 0:
        raise ChildProcessError(f"{command[0]} ended with {done.returncode}: {done.stderr[-500:]}")
    return done.stdout


def ask_cards(fields: str) -> list[str]:
    """A line for each GPU."""
    if not shutil.which("nvidia-smi"):
        return []
    query = [f"--query-gpu={fields}", "--format=csv,noheader,nounits"]
    return output_of("nvidia-smi", *query).splitlines()


def gpu_memory_mib() -> int:
    return sum(map(int, ask_cards("memory.used")))


def bench(program: Path, subject: list[object], sizes: tuple[int, int, int], options: str) -> Json:
    """Runs `sheaf bench` on a model or a server. `sizes` is (streams or 0, tokens in, out)."""
    arguments = "bench --prompt-tokens {1} --max-tokens {2}".format(*sizes).split()
    arguments += ["--streams", str(sizes[0])] * bool(sizes[0]) + options.split()
    printed = output_of(program, *arguments, *subject, "--json")
    return {"command": " ".join(["sheaf", *arguments])} | json.loads(printed)


@dataclass(frozen=True)
class Client:
    server: Server
    vocabulary: int
    divisor: int = 1  # of the streams and of the prompts' lengths, for a rehearsal

    def count(self, full: int) -> int:
        return -(-full // self.divisor)

    def bench(self, streams: int, tokens_in: int, tokens_out: int, options: str) -> Json:
        sizes = self.count(streams), self.count(tokens_in), tokens_out
        return bench(self.server.program, ["--server", self.server.address], sizes, options)

    def prompt(self, length: int) -> Json:
        return ids(random.choices(range(self.vocabulary), k=self.count(length)))

    def decode(self, logit_bias: dict[int, float] | None = None, **fields: Any) -> Any:
        sampling = {"temperature": 0, "logit_bias": logit_bias}
        return self.server.api.Decode(sampling=sampling, ignore_eos=True, **fields)

    def first_token(self, **fields: Any) -> Json:
        start = time.monotonic()
        *_, last = self.decode(max_tokens=1, **fields)
        return {"ms": 1e3 * (time.monotonic() - start), "cached": last.usage.cached_tokens}


@dataclass(frozen=True)
class Load:
    run: Callable[[Client], Iterator[Json]]
    streams: int = 1  # the most at once
    steps: tuple[tuple[int, int], ...] = ()  # (context, streams) of each step that has a floor


def with_figure(figures: Json, key: str, unit: str = "tokens/s") -> Json:
    return {"figure": figures[key], "unit": unit} | figures


def one_stream(context: int, options: str) -> Load:
    def run(client: Client) -> Iterator[Json]:
        yield with_figure(client.bench(1, context, 128, options), "stream_tokens_per_second")

    return Load(run, steps=((context, 1),))


def decoding(counts: list[int], context: int) -> Load:
    """Decoding at each count of streams. Runs share a seed, so earlier prompts stay cached."""

    def run(client: Client) -> Iterator[Json]:
        options = f"--prefilled --seed {random.getrandbits(32)} {GREEDY}"
        for streams in counts:
            figures = client.bench(streams, context, 96, options)
            yield with_figure(figures, "decode_tokens_per_second")
            if figures["decode_tokens_per_second"] is None:  # KV memory holds no more
                return

    return Load(run, max(counts), tuple((context, n) for n in counts if n <= FLOOR_STREAM_LIMIT))


def whole_calls(streams: int, length: int) -> Load:
    def run(client: Client) -> Iterator[Json]:
        options = f"--requests {client.count(streams)} {GREEDY}"
        yield with_figure(
            client.bench(streams, length, length, options), "output_tokens_per_second"
        )

    return Load(run, streams)


def prefill(client: Client) -> Iterator[Json]:
    figures = client.bench(1, 8192, 1, f"--requests 3 {GREEDY}")
    yield with_figure(figures, "prefill_tokens_per_second")


def longest_prompt(client: Client) -> Iterator[Json]:
    before_mib = gpu_memory_mib()
    figures = client.bench(1, 131_000, 1, f"--requests 1 {GREEDY}")
    figures["gpu_growth_mib"] = gpu_memory_mib() - before_mib
    yield with_figure(figures, "prefill_tokens_per_second")


def first_calls(client: Client) -> Iterator[Json]:
    """What the first prompt of each length takes beyond later ones, on a server that is new."""
    extra_ms = {}
    for length in FIRST_CALL_LENGTHS:
        first, *later = (client.first_token(prompt=client.prompt(length))["ms"] for _ in range(4))
        extra_ms[length] = round(first - statistics.median(later), 2)
    yield {"figure": max(extra_ms.values()), "unit": "ms more, at worst", "extra_ms": extra_ms}


def full_context(client: Client) -> Iterator[Json]:
    """The cards' memory in use after the longest prompt that fits, and then many streams."""
    (model,) = client.server.api.ListModels().models
    client.first_token(prompt=client.prompt(model.context_length - 1))
    client.bench(256, 64, 32, f"--requests {client.count(256)} {SAMPLED}")
    used_gb = gpu_memory_mib() * 2**20 / 1e9
    yield {"figure": model.context_length, "unit": "tokens of context", "gpu_gb": used_gb}


def second_turn(client: Client) -> Iterator[Json]:
    """Drops the last 2,000 tokens of a session of 32k, and adds 32."""
    opened = client.server.api.Prefill(prompt=client.prompt(1))
    session = {"session_id": opened.session_id}
    first = client.first_token(**session, offset=0, prompt=client.prompt(32768))
    second = client.first_token(**session, offset=client.count(30768), prompt=client.prompt(32))
    client.server.api.Release(**session)
    figures = {"first": first, "second": second, "share": second["ms"] / first["ms"]}
    yield with_figure(figures, "share", "of the first turn's time")


def beside_prefill(client: Client) -> Iterator[Json]:
    """The waits of eight running streams while a prompt of 32k is computed."""
    long_prompt = client.prompt(32768)
    streams = [client.decode(prompt=client.prompt(1024)) for _ in range(8)]
    arrivals: list[list[float]] = [[] for _ in streams]

    def follow(stream: Any, times: list[float]) -> None:
        for _ in stream:
            times.append(time.monotonic())

    with ThreadPoolExecutor(len(streams)) as threads:
        try:
            threads.map(follow, streams, arrivals)
            wait_for(lambda: all(len(times) > 8 for times in arrivals))
            start = time.monotonic()
            prompt = client.first_token(prompt=long_prompt)
            end = time.monotonic()
            wait_for(lambda: all(times[-1] > end for times in arrivals))
        finally:
            for stream in streams:
                stream.cancel()
    gaps = (pair for times in arrivals for pair in pairwise(times))
    waits = [1e3 * (last - first) for first, last in gaps if last > start and first < end]
    cuts = statistics.quantiles(waits, n=100, method="inclusive")
    figures = {"median_ms": cuts[49], "p99_ms": cuts[98], "prompt_ms": prompt["ms"]}
    yield with_figure(figures, "p99_ms", "ms between tokens, p99")


def behind_prefill(client: Client) -> Iterator[Json]:
    """The first tokens of short prompts, sent at random times while one of 100,000 is computed."""
    client.first_token(prompt=client.prompt(32768))  # the server learns what tokens cost
    alone_ms = client.first_token(prompt=client.prompt(100_000))["ms"]
    long_prompt = client.prompt(100_000)
    waits: list[float] = []
    with ThreadPoolExecutor(1) as threads:
        long_call = threads.submit(client.first_token, prompt=long_prompt)
        while not waits or not long_call.done():
            time.sleep(random.uniform(0.05, 0.15) * alone_ms / 1e3)
            waits.append(client.first_token(prompt=client.prompt(64))["ms"])
    figures = {"worst_ms": max(waits), "median_ms": statistics.median(waits), "shorts": len(waits)}
    figures |= {"alone_ms": alone_ms, "long_slowdown": long_call.result()["ms"] / alone_ms}
    yield with_figure(figures, "worst_ms", "ms to a short prompt's first token, at worst")


def skewed(client: Client) -> Iterator[Json]:
    """Where every token is the same, nearly all go to the same few experts."""
    token = random.randrange(client.vocabulary)
    prompts = client.prompt(8192), ids([token] * client.count(8192))
    even, skew = (client.first_token(prompt=prompt)["ms"] for prompt in prompts)
    yield {"figure": even / skew, "unit": "times the usual rate of prefill"}

    def seconds(favourite: Callable[[int], int]) -> float:
        start = time.monotonic()
        streams = [
            client.decode({favourite(i): 100}, prompt=client.prompt(8), max_tokens=64)
            for i in range(client.count(64))
        ]
        for stream in streams:
            list(stream)
        return time.monotonic() - start

    even, skew = seconds(lambda i: (token + i) % client.vocabulary), seconds(lambda _: token)
    yield {"figure": even / skew, "unit": "times the usual rate of 64 streams"}


LOADS = {
    "1-stream": one_stream(1024, f"--requests 3 {GREEDY}"),
    "sampled": one_stream(1024, f"--requests 3 {SAMPLED}"),
    "top-p": one_stream(1024, f"--requests 8 {TOP_P}"),
    "16k": one_stream(16384, f"--requests 3 {GREEDY}"),
    "64k": one_stream(65536, f"--requests 1 {GREEDY}"),
    "8-streams": decoding([8], 1024),
    "64-streams": decoding([64], 1024),
    "steps": decoding(STEP_STREAMS, 1024),
    "prefill": Load(prefill),
    "100-streams": whole_calls(100, 512),
    "saturated-256": whole_calls(256, 1024),
    "saturated-512": whole_calls(512, 1024),
    "saturated": whole_calls(1024, 1024),
    "second-turn": Load(second_turn),
    "beside-32k": Load(beside_prefill, 9),
    "behind-100k": Load(behind_prefill, 2),
    "skewed": Load(skewed, 64),
    "128k": Load(longest_prompt),
    "first-calls": Load(first_calls),
    "full-context": Load(full_context),
    "sweep-256": decoding(SWEEP_STREAMS[:9], 129),
    "sweep": decoding(SWEEP_STREAMS, 129),
    "sweep-1k": decoding(SWEEP_STREAMS, 1025),
}

# A server can't force a gain, so for these `sheaf bench` loads the model itself. Each is: streams,
# tokens in, tokens out, further options, and the JSON key of its figure.
DRAFT_LOADS = {
    "drafts-1-stream": (1, 1024, 384, "--requests 3", "stream_tokens_per_second"),
    "drafts-16k": (1, 16384, 384, "--requests 3", "stream_tokens_per_second"),
    "drafts-8-streams": (8, 1024, 288, "--prefilled", "decode_tokens_per_second"),
    "drafts-64-streams": (64, 1024, 288, "--prefilled", "decode_tokens_per_second"),
    "drafts-100-streams": (100, 512, 512, "--requests 100", "output_tokens_per_second"),
}

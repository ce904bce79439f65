"""The benchmark's loads for the host tier. Each serves the model itself, with a small KV cache."""

import statistics
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager
from itertools import cycle, islice, pairwise
from typing import Any

from tools.measure.loads import GREEDY, Client, bench
from tools.synthetic.tensors import Json

SESSION_TOKENS = 100_000
STREAMS, STREAM_TOKENS = 8, 320
TURNS, TURN_SECONDS = 4, 0.25

AGENT_TOKENS, SHARED_TOKENS = 24_576, 4096
OVERSUBSCRIPTION = 3

# Starts a server with these options, and with room on the device for this many tokens.
Serve = Callable[[int, list[object]], AbstractContextManager[Client]]


def gigabytes(client: Client) -> dict[str, float]:
    names = {"allocated": "bytes", "saved": "bytes_total", "loaded": "bytes_total"}
    return {f"{n}_gb": 1e-9 * client.server.metric(f"host_kv_{n}_{u}") for n, u in names.items()}


def moved_since(client: Client, before: dict[str, float]) -> Json:
    return {name: now - before[name] for name, now in gigabytes(client).items()}


def take_turn(client: Client, session: str) -> Json:
    before = gigabytes(client)
    figures = client.first_token(session_id=session, prompt=client.prompt(32))
    return figures | moved_since(client, before)


def streams_beside(client: Client, prompts: list[Json], sessions: list[str]) -> Json:
    """Times some streams while these sessions take turns at a fixed pace."""

    def follow(stream: Any) -> list[float]:
        return [time.monotonic() for _ in stream]

    streams = [client.decode(prompt=prompt, max_tokens=STREAM_TOKENS) for prompt in prompts]
    for stream in streams:
        next(stream)
    spans, before = [], gigabytes(client)
    with ThreadPoolExecutor(len(streams)) as threads:
        arrivals = threads.map(follow, streams)
        start = time.monotonic()
        for i, session in enumerate(sessions):
            time.sleep(max(start + i * TURN_SECONDS - time.monotonic(), 0))
            sent = time.monotonic()
            client.first_token(session_id=session, prompt=client.prompt(32))
            spans.append((sent, time.monotonic()))
        times = next(arrivals)
    gaps = [b - a for a, b in pairwise(times) if not spans or any(x < b < y for x, y in spans)]
    return moved_since(client, before) | {
        "seconds": times[-1] - start,
        "gap_ms": 1e3 * statistics.median(gaps or [0]),
        "longest_gap_ms": 1e3 * max(gaps, default=0),
        "turn_ms": [1e3 * (end - sent) for sent, end in spans],
    }


def time_returns(client: Client) -> Iterator[Json]:
    """Sessions take turns. There is one more than the device holds, so each turn is a restore."""
    api, room = client.server.api, client.server.report().cache_tokens * client.divisor
    prompts = [client.prompt(128) for _ in range(STREAMS)]
    alone = streams_beside(client, prompts, [])
    sessions = [api.Prefill(prompt=client.prompt(SESSION_TOKENS)).session_id]
    growing = streams_beside(client, prompts, [])  # The tier takes its first memory meanwhile.
    for _ in range(room // SESSION_TOKENS):
        sessions.append(api.Prefill(prompt=client.prompt(SESSION_TOKENS)).session_id)
    order = cycle(sessions)
    resident = [take_turn(client, sessions[-1]) for _ in range(2)]
    turns = []
    for session in islice(order, TURNS):
        client.first_token(prompt=client.prompt(room % SESSION_TOKENS + 1))  # evicts what is left
        turns.append(take_turn(client, session))
    figures: Json = {"resident": resident, "evicted": turns}
    worst_ms = max(turn["ms"] for turn in turns)
    yield {"figure": worst_ms, "unit": "ms to an evicted session's first token, at worst"} | figures

    staying = streams_beside(client, prompts, [session] * TURNS)
    returning = streams_beside(client, prompts, list(islice(order, TURNS)))
    figures = {"alone": alone, "growing": growing, "resident": staying, "evicted": returning}
    loss = 1 - staying["seconds"] / returning["seconds"]
    yield {"figure": loss, "unit": "of the streams' rate, lost to sessions' return"} | figures


def evicted_session(serve: Serve) -> Iterator[Json]:
    with serve(106_496, ["--max-streams", STREAMS + 1]) as client:
        yield from time_returns(client)


def time_agents(client: Client, turns: int) -> Json:
    room = client.server.report().cache_tokens
    own_tokens = client.count(AGENT_TOKENS)
    count = -(-OVERSUBSCRIPTION * room // own_tokens)
    options = f"--agents {count} --turns {turns} --shared-tokens {client.count(SHARED_TOKENS)}"
    options += f" --turn-tokens {client.count(256)} --pause {0.25 / client.divisor} {GREEDY}"
    subject: list[object] = ["--server", client.server.address]
    figures = bench(client.server.program, subject, (0, own_tokens, client.count(128)), options)
    return figures | {"cache_tokens": room}


def agents(serve: Serve) -> Iterator[Json]:
    """Without the tier every turn is like the first, so one is enough."""
    runs = {}
    for name, options, turns in [("with", [], 3), ("without", ["--host-kv", "0"], 1)]:
        with serve(3 * AGENT_TOKENS, ["--max-streams", 4, *options]) as client:
            runs[name] = time_agents(client, turns)
    gain = runs["with"]["turns_per_second"] / runs["without"]["turns_per_second"]
    yield {"figure": gain, "unit": "times the turns a second, with the host tier"} | runs


TIER_LOADS = {"evicted-100k": evicted_session, "agents": agents}

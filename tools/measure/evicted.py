"""The benchmark's load for the host tier: long sessions that push each other off the device."""

import statistics
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from itertools import cycle, pairwise
from typing import TYPE_CHECKING, Any

from tools.synthetic.tensors import Json

if TYPE_CHECKING:
    from tools.measure.loads import Client

SESSION_TOKENS = 100_000
STREAMS = 8
TURNS = 4
TURN_SECONDS = 0.25

# The device holds one session and the streams, and little more.
KV_TOKENS = 106_496


def take_turn(client: "Client", session: str) -> Json:
    before = client.server.metric("host_kv_loaded_bytes_total")
    figures = client.first_token(session_id=session, prompt=client.prompt(32))
    loaded = client.server.metric("host_kv_loaded_bytes_total") - before
    return figures | {"loaded_gb": 1e-9 * loaded}


def streams_beside(client: "Client", prompts: list[Json], sessions: list[str]) -> Json:
    """Times some streams while these sessions take turns at a fixed pace."""

    def follow(stream: Any) -> list[float]:
        return [time.monotonic() for _ in stream]

    streams = [client.decode(prompt=prompt, max_tokens=320) for prompt in prompts]
    for stream in streams:
        next(stream)
    spans = []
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
    return {
        "seconds": times[-1] - start,
        "gap_ms": 1e3 * statistics.median(gaps or [0]),
        "longest_gap_ms": 1e3 * max(gaps, default=0),
        "turn_ms": [1e3 * (end - sent) for sent, end in spans],
    }


def evicted_session(client: "Client") -> Iterator[Json]:
    api = client.server.api
    first, second = (api.Prefill(prompt=client.prompt(SESSION_TOKENS)).session_id for _ in "ab")
    resident = [take_turn(client, second) for _ in range(2)]
    turns = []
    for session in [first, second, first, second]:
        client.first_token(prompt=client.prompt(KV_TOKENS - SESSION_TOKENS))  # evicts the rest
        turns.append(take_turn(client, session))
    figures = {"resident": resident, "evicted": turns}
    worst_ms = max(turn["ms"] for turn in turns)
    yield {"figure": worst_ms, "unit": "ms to an evicted session's first token, at worst"} | figures

    prompts = [client.prompt(128) for _ in range(STREAMS)]
    order = cycle([first, second])
    alone = streams_beside(client, prompts, [])
    staying = streams_beside(client, prompts, [second] * TURNS)
    returning = streams_beside(client, prompts, [next(order) for _ in range(TURNS)])
    figures = {"alone": alone, "resident": staying, "evicted": returning}
    loss = 1 - staying["seconds"] / returning["seconds"]
    yield {"figure": loss, "unit": "of the streams' rate, lost to sessions' return"} | figures
    for session in (first, second):
        api.Release(session_id=session)

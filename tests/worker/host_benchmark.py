"""The host's time for a step and for a token in `sheaf serve`, on a device that costs it none."""

import collections
import json
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from tests.e2e.harness import Server, sheaf, wait_for
from tests.oracle.tiny import write_tiny_gemma4

PROMPT_TOKENS = 32
LOADS = {1: 1500, 64: 800, 1024: 150, 2000: 120}  # streams, and the tokens of each
PARTS = ["engine", "loop", "other"]


def counts(server):
    """CPU seconds by thread. The loop has the text front, the sessions and the gRPC calls."""
    found = collections.Counter(seconds=time.monotonic())
    for thread in Path(f"/proc/{server.process.pid}/task").iterdir():
        name = (thread / "comm").read_text().strip()
        nanoseconds = int((thread / "schedstat").read_text().split()[0])
        found[name if name in PARTS else "other"] += 1e-9 * nanoseconds
    found["steps"] = server.metric("steps_total")
    found["tokens"] = server.metric("generated_tokens_total")
    return found


def measure(server, streams, length):
    """Over the middle of the run, in which every stream decodes."""

    def await_share(share):
        while server.metric("generated_tokens_total") < start + share * streams * length:
            time.sleep(0.05)
        return counts(server)

    start = server.metric("generated_tokens_total")
    load = ["--streams", streams, "--requests", streams, "--prompt-tokens", PROMPT_TOKENS]
    with ThreadPoolExecutor(1) as pool:
        run = pool.submit(
            sheaf, "bench", "--server", server.address, *load, "--max-tokens", length, "--json"
        )
        wait_for(lambda: run.done() or server.metric("requests_running") == streams)
        before = await_share(0.3)
        spent = await_share(0.7) - before
        rate = json.loads(run.result().stdout)["decode_tokens_per_second"]
    print(
        f"{streams:7} {rate:9.0f} {1e3 * spent['seconds'] / spent['steps']:8.2f}",
        f"{1e6 * spent['engine'] / spent['steps']:15.0f}",
        *(f"{1e6 * spent[part] / spent['tokens']:8.2f}" for part in PARTS),
        flush=True,
    )


def main():
    with tempfile.TemporaryDirectory() as folder:
        model = write_tiny_gemma4(Path(folder))
        with Server(model, "--max-streams", max(LOADS)) as server:
            print("streams  tokens/s  step ms  engine us/step   us/token: engine, loop, other")
            for streams, length in LOADS.items():
                measure(server, streams, length)


if __name__ == "__main__":
    main()

"""Two workers on one device, of which one is killed: how long do its streams pause?

On a GPU host, from the repository's root:

    SHEAF_BINARY=bazel-bin/sheaf SHEAF_DEVICES=0 SHEAF_TEST_MODEL=FOLDER SHEAF_TEST_MEMORY=30GB \
        python3 -m pytest -s tests/cluster/gap_test.py

Each worker takes SHEAF_TEST_MEMORY, so two of them must fit.
"""

import contextlib
import itertools
import math
import os
import statistics
import time
from concurrent.futures import ThreadPoolExecutor

from tests.cluster.cluster import Coordinator, Process, in_parallel
from tests.e2e.harness import EXACT, ids, random_ids, wait_for

STREAMS = 16
PROMPT_TOKENS = 64 if EXACT else 1024
WATCHED_SECONDS = 1 if EXACT else 2
MEMORY = os.environ.get("SHEAF_TEST_MEMORY", "2GB" if EXACT else "30GB")


def start_worker(model):
    sizes = ["--gpu-memory", MEMORY, "--context", 4096, "--max-streams", STREAMS]
    return Process(model, *sizes, command="worker")


def read(coordinator, index, arrivals, enough):
    """Notes when each reply comes, until `enough` says so."""
    stream = coordinator.api.Decode(
        prompt=ids(random_ids(PROMPT_TOKENS, index)),
        sampling={"seed": index, "frequency_penalty": 0.1},
        ignore_eos=True,
        metadata=[("x-request-id", str(index))],
    )
    count = 0
    for reply in stream:
        arrivals.append(time.monotonic())
        count += len(reply.tokens)
        assert reply.length == PROMPT_TOKENS + count
        if enough():
            stream.cancel()
            return


def test_streams_resume_within_a_second_plus_the_replay(model, capsys):
    with contextlib.ExitStack() as stack:
        workers = in_parallel(lambda _: stack.enter_context(start_worker(model)), range(2))
        coordinator = stack.enter_context(Coordinator(workers))
        arrivals = [[] for _ in range(STREAMS)]
        killed_at = math.inf

        def enough():
            return time.monotonic() > killed_at + WATCHED_SECONDS

        with ThreadPoolExecutor(STREAMS) as pool:
            reads = [pool.submit(read, coordinator, *each, enough) for each in enumerate(arrivals)]
            wait_for(lambda: all(len(each) >= 5 for each in arrivals) or reads[0].done())
            victim, survivor = sorted(workers, key=lambda each: -each.metric("requests_running"))
            killed_at = time.monotonic()
            victim.kill()
            for each in reads:
                each.result()
        survivor.wait_until_idle()
        # A replay is known by its longer prompt. Its time is that until the survivor's first token.
        replays = {
            int(line["request_id"]): line["queue_ms"] + line["prefill_ms"]
            for line in survivor.calls()
            if line["prompt_tokens"] > PROMPT_TOKENS
        }

    def longest_gap_ms(times):
        return 1e3 * max(end - start for start, end in itertools.pairwise(times) if end > killed_at)

    assert replays, "the streams had ended before the kill"
    gaps = {index: longest_gap_ms(arrivals[index]) for index in replays}
    beyond = max(gaps[index] - replays[index] for index in replays)
    with capsys.disabled():
        print(
            f"\n{len(gaps)} of {STREAMS} streams moved, with prompts of {PROMPT_TOKENS} tokens."
            f"\ngap: median {statistics.median(gaps.values()):.0f} ms,"
            f" most {max(gaps.values()):.0f}"
            f"\nreplay: median {statistics.median(replays.values()):.0f} ms,"
            f" most {max(replays.values()):.0f}"
            f"\ngap beyond the replay: most {beyond:.0f} ms"
        )
    # On the CPU the workers compete with this process for cores.
    assert EXACT or beyond < 1000

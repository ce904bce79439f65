"""Loads a server with all kinds of call and cancels, and checks that it holds on to nothing.

It passes if no call fails, every page and session is free after each round, memory has stopped
growing by the middle round, and the server exits well and gives the GPU's memory back.
"""

import argparse
import contextlib
import json
import random
import re
import sys
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple

import grpc

sys.path.insert(0, str(Path(__file__).absolute().parents[1]))

from tools.arguments import positive, served_model_parser
from tools.measure.chats import Chat, png
from tools.measure.loads import gpu_memory_mib
from tools.measure.server import Server, wait_for
from tools.measure.stub import ids
from tools.synthetic.tensors import Json

ROUNDS = 5
LONGEST_PROMPT, LONGEST_REPLY = 16384, 512
SLACK_MIB = 32  # allocators keep some of what is freed, and a rare batch size records a graph
SAMPLINGS = [
    {},
    {"temperature": 0},
    {"temperature": 0.7, "top_k": 64, "top_p": 0.95},
    {"temperature": 1, "top_k": 0, "top_p": 0.9, "repetition_penalty": 1.1},
]


class Caller:
    def __init__(self, server: Server, seed: int, shrink: int) -> None:
        self.api = server.api
        self.random = random.Random(seed)
        self.shrink = shrink
        (self.model,) = self.api.ListModels().models
        self.idle_prompt = self.prompt()
        self.weights = {self.complete: 4, self.cancel_early: 1, self.cancel_midway: 2}
        self.weights |= {self.converse: 2, self.come_back: 2, self.repeat_itself: 1}
        with contextlib.suppress(grpc.RpcError):  # A model may have no chat template.
            self.api.Tokenize(**Chat(["a"], 1).grpc()["prompt"])
            self.weights |= {
                self.follow_schema: 2,
                self.show_images: 2 * bool(self.model.image_tokens),
            }

    def length(self, most: int) -> int:
        """A log-uniform length, of at most a fifth of the context."""
        return round(
            min(most / self.shrink + 1, self.model.context_length / 5) ** self.random.random()
        )

    def prompt(self) -> Json:
        tokens = range(self.model.vocabulary_size)
        return ids(self.random.choices(tokens, k=self.length(LONGEST_PROMPT)))

    def decode(self, max_tokens: int, **fields: Any) -> Any:
        sampling, logprobs = self.random.choice(SAMPLINGS), self.random.random() < 0.1
        fields = {"prompt": self.prompt(), "sampling": sampling, "logprobs": logprobs} | fields
        return self.api.Decode(max_tokens=max_tokens, ignore_eos=True, **fields)

    def complete(self, **fields: Any) -> None:
        asked = self.length(LONGEST_REPLY)
        given = sum(len(reply.tokens) for reply in self.decode(asked, **fields))
        if given != asked:
            raise ConnectionError(f"a call gave {given} tokens, not {asked}")

    def cancel_early(self, **fields: Any) -> None:
        stream = self.decode(LONGEST_REPLY, **fields)
        time.sleep(self.random.uniform(0, 0.05))
        stream.cancel()

    def cancel_midway(self) -> None:
        stream = self.decode(2 * LONGEST_REPLY)
        list(islice(stream, self.length(LONGEST_REPLY)))
        stream.cancel()

    def converse(self) -> None:
        session = self.api.Prefill(prompt=self.prompt())
        for offset in session.length, self.random.randint(0, session.length):
            self.complete(session_id=session.session_id, offset=offset)
        self.api.Release(session_id=session.session_id)

    def come_back(self) -> None:
        """Repeats a prompt that may be in the host tier, and at times cancels as it loads."""
        if self.random.random() < 0.3:
            self.cancel_early(prompt=self.idle_prompt)
        self.complete(prompt=self.idle_prompt)

    def repeat_itself(self) -> None:
        """Forces one token, so that drafts are accepted even with random weights."""
        token = self.random.randrange(self.model.vocabulary_size)
        self.complete(sampling={"logit_bias": {token: 100}})

    def follow_schema(self) -> None:
        words = [str(self.random.getrandbits(16)) for _ in range(4)]
        count = self.length(32)
        schema = {"type": "array", "items": {"enum": words}, "minItems": count, "maxItems": count}
        *_, last = replies = list(
            self.api.Decode(**Chat(words[:1], LONGEST_REPLY, schema=schema).grpc())
        )
        text = "".join(reply.text for reply in replies)
        if last.usage.completion_tokens == LONGEST_REPLY:
            return
        items, _ = json.JSONDecoder().raw_decode(text)  # A random model's end token may be text.
        if len(items) != count or not set(items) <= set(words):
            raise ConnectionError(f"{text} does not match {schema}")

    def show_images(self) -> None:
        sizes = [[32 + self.length(2000) for _ in "xy"] for _ in range(self.length(3))]
        prompt = Chat(["look"], 1, [png(*size) for size in sizes]).grpc()["prompt"]
        self.cancel_early(prompt=prompt)
        self.complete(prompt=prompt)

    def run(self, until: float) -> Counter[str]:
        done: Counter[str] = Counter()
        while not done or time.monotonic() < until:
            (action,) = self.random.choices(list(self.weights), list(self.weights.values()))
            action()
            done[action.__name__] += 1
        return done


class Memory(NamedTuple):
    host_mib: int  # without the host tier, which grows to its limit
    gpu_mib: int


def memory_at_rest(server: Server) -> Memory:
    server.wait_until_idle()
    wait_for(lambda: not server.metric("grpc_calls_open") and not server.metric("sessions"))
    status = Path(f"/proc/{server.process.pid}/status").read_text()
    (host_kib,) = re.findall(r"RssAnon:\s+(\d+)", status)
    tier_kib = int(server.metric("host_kv_allocated_bytes")) // 1024
    return Memory((int(host_kib) - tier_kib) // 1024, gpu_memory_mib())


def run_rounds(
    server: Server, threads: ThreadPoolExecutor, options: argparse.Namespace
) -> list[Memory]:
    callers = [Caller(server, seed, options.shrink) for seed in range(options.callers)]
    memories = []
    end = time.monotonic() + options.seconds
    for left in range(ROUNDS, 0, -1):
        until = time.monotonic() + (end - time.monotonic()) / left
        done = sum(threads.map(Caller.run, callers, [until] * len(callers)), Counter[str]())
        memories.append(memory_at_rest(server))
        print(f"{dict(sorted(done.items()))}, then idle with {memories[-1]}", flush=True)
    totals = ["prompt_tokens", "cached_tokens", "generated_tokens", "preemptions"]
    totals += ["draft_accepted_tokens", "host_kv_restores", "host_kv_evicted_pages"]
    print(", ".join(f"{name} {server.metric(f'{name}_total'):.0f}" for name in totals))
    return memories


def soak(options: argparse.Namespace) -> list[str]:
    """Returns what is wrong."""
    before_mib = gpu_memory_mib()
    with (
        ThreadPoolExecutor(options.callers) as threads,  # exits last, once the server has stopped
        Server(options.sheaf, "serve", [options.model, *options.serve.split()]) as server,
    ):
        memories = run_rounds(server, threads, options)
        faults = re.findall(r"^sheaf: error.*", server.log(), re.M)
    for name, middle, last in zip(Memory._fields, memories[ROUNDS // 2], memories[-1], strict=True):
        if last > middle + SLACK_MIB:
            faults.append(f"{name} grew from {middle} to {last}")
    if (kept_mib := gpu_memory_mib() - before_mib) > SLACK_MIB:
        faults.append(f"{kept_mib} MiB of GPU memory outlast the server")
    return faults


def main() -> None:
    parser = served_model_parser(__doc__)
    parser.add_argument("--seconds", type=positive, default=300)
    parser.add_argument("--callers", type=positive, default=64)
    try:
        faults = soak(parser.parse_args())
    except (OSError, ValueError, grpc.RpcError) as error:
        faults = [str(error)]
    if faults:
        sys.exit("\n".join(faults))
    print("passed")


if __name__ == "__main__":
    main()

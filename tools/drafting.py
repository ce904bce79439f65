"""Measures what a drafter gains on real text, beside `--draft none`. The model must be trained.

Streams either rewrite a source file with one name changed, or write an essay. Each figure is
printed as a line of JSON.
"""

import json
import sys
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

sys.path.insert(0, str(Path(__file__).absolute().parents[1]))

from tools import arguments
from tools.measure.server import Server
from tools.synthetic.tensors import Json

REPLY_TOKENS = 256
ROUNDS = 4  # The first fills the prefix cache and records the graphs. The best counts.
SUBJECTS = ["rivers", "bread", "clocks", "bees", "maps", "glass", "sleep", "bridges"]
ANGLES = ["history", "science", "economics", "folklore", "future", "politics", "art", "dangers"]


def edit(stream: int) -> Json:
    source = Path(arguments.__file__).read_text()
    task = f"Rename user_path to path_{stream} in this file. Reply with the whole new file."
    content = f"{task}\n\n```python\n{source}```"
    return {"messages": [{"role": "user", "content": content}], "temperature": 0}


def prose(stream: int) -> Json:
    angle, subject = divmod(stream, len(SUBJECTS))
    content = f"Write a long essay on the {ANGLES[angle % len(ANGLES)]} of {SUBJECTS[subject]}."
    return {"messages": [{"role": "user", "content": content}], "temperature": 0.7, "seed": stream}


def complete(server: Server, request: Json) -> int:
    """Returns the reply's number of tokens."""
    reply = json.loads(server.post("/v1/chat/completions", request))
    return int(reply["usage"]["completion_tokens"])


def run_load(server: Server, requests: list[Json]) -> Json:
    server.wait_until_idle()
    accepted, total, rates = -server.metric("draft_accepted_tokens_total"), 0, []
    with ThreadPoolExecutor(len(requests)) as threads:
        for _ in range(ROUNDS):
            start = time.monotonic()
            tokens = sum(threads.map(lambda request: complete(server, request), requests))
            rates.append(tokens / (time.monotonic() - start))
            total += tokens
    server.wait_until_idle()
    accepted += server.metric("draft_accepted_tokens_total")
    return {"tokens_per_second": max(rates), "gain": total / (total - accepted)}


def run_loads(server: Server, stream_counts: list[int], reply_tokens: int) -> Iterator[Json]:
    (model,) = server.api.ListModels().models
    common = {"model": model.name, "max_tokens": reply_tokens}
    for task in (edit, prose):
        for streams in stream_counts:
            requests = [task(stream) | common for stream in range(streams)]
            yield {"task": task.__name__, "streams": streams} | run_load(server, requests)


def main() -> None:
    parser = arguments.served_model_parser(__doc__)
    parser.add_argument("--draft", default="lookup", help="as sheaf serve takes it")
    parser.add_argument("--streams", type=arguments.positive, nargs="+", default=[1, 64])
    options = parser.parse_args()
    results = []
    for drafter in ("none", options.draft):
        given = [options.model, "--draft", drafter, *options.serve.split()]
        with Server(options.sheaf, "serve", given) as server:
            reply_tokens = -(-REPLY_TOKENS // options.shrink)
            results.append(list(run_loads(server, options.streams, reply_tokens)))
    for plain, drafted in zip(*results, strict=True):
        speedup = drafted["tokens_per_second"] / plain["tokens_per_second"]
        print(json.dumps(drafted | {"speedup": speedup}))


if __name__ == "__main__":
    main()

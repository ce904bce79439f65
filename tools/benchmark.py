"""Serves a model with the default options, measures it at a gRPC client, and writes JSON.

Where the model's folder is missing or empty, a full-size Gemma 4 26B-A4B NVFP4 of random weights
(17.6 GB) is written there first.
"""

import argparse
import json
import re
import shutil
import subprocess
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

sys.path.insert(0, str(Path(__file__).absolute().parents[1]))

from tools import synthesize
from tools.synthetic.folder import write_checkpoint
from tools.synthetic.gemma4 import Gemma4

GREEDY = "--temperature 0"
SAMPLED = "--temperature 0.7 --top-k 64 --top-p 0.95"
WORKLOADS = {
    "one_stream_greedy": f"--streams 1 --prompt-tokens 1024 --max-tokens 128 {GREEDY}",
    "one_stream_sampled": f"--streams 1 --prompt-tokens 1024 --max-tokens 128 {SAMPLED}",
    "8_streams": f"--streams 8 --requests 8 --prompt-tokens 1024 --max-tokens 256 {SAMPLED}",
    "64_streams": f"--streams 64 --requests 64 --prompt-tokens 1024 --max-tokens 256 {SAMPLED}",
    "prefill": f"--streams 1 --prompt-tokens 8192 --max-tokens 1 {GREEDY}",
}


def say(message: str) -> None:
    print(message, file=sys.stderr, flush=True)


def measure(*command: str | Path) -> dict[str, Any]:
    """The object that a command prints. A failure is recorded, so that other figures survive it."""
    done = subprocess.run(command, stdout=subprocess.PIPE)
    if done.returncode != 0:
        return {"error": f"exit status {done.returncode}"}
    return json.loads(done.stdout)


def card_names() -> list[str]:
    if not shutil.which("nvidia-smi"):
        return []
    query = ["nvidia-smi", "--query-gpu=name", "--format=csv,noheader"]
    return subprocess.run(query, stdout=subprocess.PIPE, text=True).stdout.splitlines()


def prepare(folder: Path, figures: dict[str, Any]) -> None:
    """Leaves the model's weights in the page cache."""
    if not folder.exists() or not any(folder.iterdir()):
        say(f"writing a checkpoint to {folder}")
        start = time.monotonic()
        write_checkpoint(folder, Gemma4())
        figures["synthesize_seconds"] = time.monotonic() - start
    buffer = bytearray(1 << 24)
    for path in folder.glob("*.safetensors"):
        with path.open("rb", buffering=0) as file:
            while file.readinto(buffer):
                pass


@contextmanager
def serving(sheaf: Path, folder: Path) -> Iterator[str]:
    """Yields the address in the hint that a server prints once it is ready."""
    ports = ["--listen", "127.0.0.1:0", "--admin", "127.0.0.1:0", "--http", "127.0.0.1:0"]
    with subprocess.Popen([sheaf, "serve", folder, *ports], stdout=subprocess.PIPE) as server:
        assert server.stdout
        try:
            hints = (re.search(rb"--server '?([\d.:]+)", line) for line in server.stdout)
            if not (hint := next(filter(None, hints), None)):
                sys.exit("the server stopped before it was ready")
            yield hint[1].decode()
        finally:
            server.terminate()


def run(options: argparse.Namespace) -> dict[str, Any]:
    figures: dict[str, Any] = {"cards": card_names(), "model": str(options.model)}
    prepare(options.model, figures)
    start = time.monotonic()
    with serving(options.sheaf, options.model) as address:
        figures["ready_seconds"] = time.monotonic() - start
        for name in options.only or WORKLOADS:
            say(name)
            arguments = WORKLOADS[name].split()
            result = measure(options.sheaf, "bench", "--server", address, "--json", *arguments)
            figures[name] = {"command": f"sheaf bench {WORKLOADS[name]}"} | result
    if options.floor:
        figures["floor"] = measure(options.floor)
    return figures


def program(text: str) -> Path:
    path = Path(text).absolute()
    if not shutil.which(path):
        raise argparse.ArgumentTypeError(f"{text} is not a program")
    return path


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", type=synthesize.user_path, help="a checkpoint's folder")
    parser.add_argument("--sheaf", type=program, required=True, help="the sheaf program")
    parser.add_argument("--floor", type=program, help="a program that prints one JSON object")
    parser.add_argument("--only", action="append", choices=WORKLOADS, help="may be repeated")
    try:
        figures = run(parser.parse_args())
    except OSError as error:
        sys.exit(str(error))
    print(json.dumps(figures, indent=2))
    if any(isinstance(figure, dict) and "error" in figure for figure in figures.values()):
        sys.exit("a measurement failed")


if __name__ == "__main__":
    main()

"""Times images on a model that takes them: first tokens, other streams meanwhile, and text alone.

Each figure is printed as a line of JSON. Every image is new, so no cache has it.
"""

import argparse
import io
import json
import random
import statistics
import sys
import threading
import time
from collections.abc import Callable
from pathlib import Path

from PIL import Image, ImageDraw

sys.path.insert(0, str(Path(__file__).absolute().parents[1]))

from tools.arguments import program, user_path
from tools.measure.chats import url_of
from tools.measure.features import text, tokens
from tools.measure.server import Server
from tools.measure.stub import ids
from tools.synthetic.tensors import Json

QUESTION = "What is on this screen?"
TILE = (480, 270)


def screenshot(size: tuple[int, int], kind: str = "PNG") -> bytes:
    """Windows full of text, and one with a photograph's noise."""
    image = Image.new("RGB", size)
    for left in range(0, size[0], TILE[0]):
        for top in range(0, size[1], TILE[1]):
            window = Image.new("RGB", TILE, tuple(random.choices(range(200, 256), k=3)))
            ImageDraw.Draw(window).text((8, 8), "\n".join(text(70) for _ in range(6)), "black")
            image.paste(window, (left, top))
    photo = Image.frombytes("RGB", (60, 34), random.randbytes(3 * 60 * 34))
    image.paste(photo.resize(TILE, Image.Resampling.BICUBIC))
    file = io.BytesIO()
    image.save(file, kind)
    return file.getvalue()


def ask_by_grpc(server: Server, image: bytes) -> None:
    message = {"role": "user", "parts": [{"image": image}, {"text": QUESTION}]}
    list(server.api.Decode(prompt={"chat": {"messages": [message]}}, max_tokens=1))


def ask_by_http(server: Server, image: bytes) -> None:
    url = url_of(image)
    parts = [{"type": "image_url", "image_url": {"url": url}}, {"type": "text", "text": QUESTION}]
    messages = [{"role": "user", "content": parts}]
    server.post("/v1/chat/completions", {"messages": messages, "max_tokens": 1})


def milliseconds(work: Callable[..., object], *arguments: object) -> float:
    start = time.perf_counter()
    work(*arguments)
    return round(1e3 * (time.perf_counter() - start), 2)


def first_tokens(server: Server, ask: Callable[[Server, bytes], None], images: list[bytes]) -> Json:
    decoding_seconds = -server.metric("image_decoding_seconds_total")
    times = [milliseconds(ask, server, image) for image in images]
    decoding_seconds += server.metric("image_decoding_seconds_total")
    return {
        "file_bytes": len(images[0]),
        "first_call_ms": times[0],
        "median_ms": round(statistics.median(times), 2),
        "decoding_ms": round(1e3 * decoding_seconds / len(images), 2),
        "again_ms": milliseconds(ask, server, images[-1]),
    }


def gaps_beside(server: Server, image: bytes) -> Json:
    """The gaps between one stream's tokens, while another call brings an image."""
    stream = server.api.Decode(prompt=ids(tokens(8)), max_tokens=4000, ignore_eos=True)
    next(stream)
    other = threading.Thread(target=ask_by_grpc, args=(server, image))
    other.start()
    gaps = []
    while other.is_alive():
        gaps.append(milliseconds(next, stream))
    stream.cancel()
    return {"first_token_ms": round(sum(gaps)), "longest_gap_ms": max(gaps)}


def text_alone(server: Server) -> Json:
    def run(prompt: int, reply: int) -> None:
        fields = {"max_tokens": reply, "ignore_eos": True, "sampling": {"temperature": 0}}
        list(server.api.Decode(prompt=ids(tokens(prompt)), **fields))

    return {
        "start_seconds": round(server.start_seconds, 2),
        "prefill_2048_ms": min(milliseconds(run, 2048, 1) for _ in range(3)),
        "decode_64_ms": min(milliseconds(run, 8, 64) for _ in range(3)),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", type=user_path, help="such as synthesize.py --tower writes")
    parser.add_argument("--sheaf", type=program, default="bazel-bin/sheaf")
    parser.add_argument("--runs", type=int, default=5)
    parser.add_argument("--quick", action="store_true", help="time only a screenshot over gRPC")
    options = parser.parse_args()

    def show(name: str, figures: Json) -> None:
        print(json.dumps({"measure": name} | figures), flush=True)

    def some(size: tuple[int, int], kind: str = "PNG") -> list[bytes]:
        return [screenshot(size, kind) for _ in range(options.runs)]

    with Server(options.sheaf, "serve", [options.model]) as server:
        show("1920x1080 PNG, gRPC", first_tokens(server, ask_by_grpc, some((1920, 1080))))
        if options.quick:
            return
        show("1920x1080 PNG, HTTP", first_tokens(server, ask_by_http, some((1920, 1080))))
        show("1920x1080 JPEG", first_tokens(server, ask_by_grpc, some((1920, 1080), "JPEG")))
        show("640x480 PNG", first_tokens(server, ask_by_grpc, some((640, 480))))
        show("a stream beside 3840x2160", gaps_beside(server, screenshot((3840, 2160))))
        show("text", text_alone(server))
    with Server(options.sheaf, "serve", [options.model, "--no-images"]) as plain:
        show("text, with --no-images", text_alone(plain))


if __name__ == "__main__":
    main()

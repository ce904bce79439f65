"""Tensors of seeded random items, and the filling of files with them at the speed of memory.

A small tensor is drawn item by item. A large one is pieced together from slices of a pool of drawn
items. Each slice is XORed with noise at a shift of its own, so that no two rows are equal.
"""

import errno
import math
import mmap
import os
import shutil
import zlib
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.random import Generator
from numpy.typing import NDArray

Shape = tuple[int, ...]
Json = dict[str, Any]

DRAWN_BYTES = 100_000
PIECE_BYTES = 1 << 21


@dataclass(frozen=True)
class Distribution:
    """How stored items, numbers or blocks of them, are drawn. Equal distributions share a pool."""

    dtype: str
    draw: Callable[[Generator, int], NDArray[Any]]  # that many items
    free_bits: bytes  # a mask of one item's bits that can flip without changing the distribution
    item_values: int = 1

    @property
    def item_bytes(self) -> int:
        return len(self.free_bits)

    def draw_bytes(self, rng: Generator, count: int) -> NDArray[np.uint8]:
        return self.draw(rng, count).view(np.uint8).ravel()


@dataclass(frozen=True)
class Tensor:
    name: str
    shape: Shape
    distribution: Distribution

    @property
    def size_bytes(self) -> int:
        return math.prod(self.shape) // self.distribution.item_values * self.distribution.item_bytes

    def generator(self, seed: int) -> Generator:
        return np.random.default_rng([seed, zlib.crc32(self.name.encode())])


@dataclass(frozen=True)
class Layout:
    """A file: its header, and its tensors by their offsets from the header's end."""

    path: Path
    header: bytes
    tensors: dict[int, Tensor]

    @property
    def size_bytes(self) -> int:
        return len(self.header) + max(at + each.size_bytes for at, each in self.tensors.items())

    def create(self) -> None:
        """Writes the header, and leaves a sparse file's hole for the tensors."""
        self.path.write_bytes(self.header)
        os.truncate(self.path, self.size_bytes)

    def places(self) -> Iterator[tuple[Tensor, NDArray[np.uint8]]]:
        # Mapped, because the kernel serializes write() calls on a file, but not page faults.
        with self.path.open("r+b") as file:
            data = np.frombuffer(mmap.mmap(file.fileno(), 0), np.uint8, offset=len(self.header))
        for at, tensor in self.tensors.items():
            yield tensor, data[at : at + tensor.size_bytes]


class Piece(NamedTuple):
    items: NDArray[np.uint8]
    flips: NDArray[np.uint8]
    target: NDArray[np.uint8]  # for their XOR


def noise(rng: Generator, count: int) -> NDArray[np.uint8]:
    return rng.bit_generator.random_raw(-(-count // 8)).view(np.uint8)[:count]


def pieces(
    distribution: Distribution, places: list[NDArray[np.uint8]], rng: Generator
) -> list[Piece]:
    size = distribution.item_bytes
    items = min(PIECE_BYTES, max(map(len, places))) // size
    step = items * size
    targets = [place[at : at + step] for place in places for at in range(0, len(place), step)]
    pool = distribution.draw_bytes(rng, 2 * items)
    mask = np.frombuffer(distribution.free_bits * (2 * items + len(targets)), np.uint8)
    flips = noise(rng, len(mask)) & mask
    starts = (size * rng.integers(items, size=len(targets))).tolist()
    return [
        Piece(pool[start:][: len(target)], flips[start + size * shift :][: len(target)], target)
        for shift, (start, target) in enumerate(zip(starts, targets, strict=True))
    ]


def join_pieces(run: Iterable[Piece]) -> None:
    for items, flips, target in run:
        np.bitwise_xor(items, flips, out=target)


def check_room(files: list[Layout]) -> None:
    """A mapped file that outgrows its disk would end the process with SIGBUS."""
    needed = sum(file.size_bytes for file in files)
    free = shutil.disk_usage(files[0].path.parent).free
    if needed > free:
        raise OSError(errno.ENOSPC, f"{needed / 1e9:.1f} GB are needed, and {free / 1e9:.1f} free")


def write_files(files: list[Layout], seed: int) -> None:
    check_room(files)
    large: dict[Distribution, list[tuple[Tensor, NDArray[np.uint8]]]] = defaultdict(list)
    for file in files:
        file.create()
        for tensor, place in file.places():
            if len(place) > DRAWN_BYTES:
                large[tensor.distribution].append((tensor, place))
            else:
                count = len(place) // tensor.distribution.item_bytes
                place[:] = tensor.distribution.draw_bytes(tensor.generator(seed), count)

    def plan(distribution: Distribution) -> list[Piece]:
        tensors, places = zip(*large[distribution], strict=True)
        return pieces(distribution, list(places), tensors[0].generator(seed))

    with ThreadPoolExecutor(len(os.sched_getaffinity(0))) as threads:
        work = [piece for planned in threads.map(plan, large) for piece in planned]
        list(threads.map(join_pieces, (work[at : at + 32] for at in range(0, len(work), 32))))

"""Random numbers in each stored type. A `deviation` is a standard deviation, around zero."""

from functools import cache
from typing import Any

import numpy as np
from numpy.random import Generator
from numpy.typing import NDArray

from tools.synthetic.tensors import Distribution, noise

FLOAT_BYTES = {"BF16": 2, "F16": 2, "F32": 4}
E2M1_DEVIATION = 2.93  # of codes that are all equally likely, as are the next two
NIBBLE_DEVIATION = 4.61
BYTE_DEVIATION = 73.9
E4M3_DEVIATION = 96.0


def as_float(dtype: str, values: NDArray[Any]) -> NDArray[Any]:
    if dtype == "BF16":
        return values.astype("<f4", copy=False).view("<u2")[1::2].copy()
    return values.astype(f"<f{FLOAT_BYTES[dtype]}")


@cache
def normal(dtype: str, deviation: float) -> Distribution:
    def draw(rng: Generator, count: int) -> NDArray[Any]:
        return as_float(dtype, rng.standard_normal(count, np.float32) * np.float32(deviation))

    return Distribution(dtype, draw, b"\x80".rjust(FLOAT_BYTES[dtype], b"\0"))


@cache
def near(dtype: str, center: float, spread: float = 0.4) -> Distribution:
    """Within a share `spread` of `center`."""
    low, high = center * (1 - spread), center * (1 + spread)
    fixed = bytes(FLOAT_BYTES[dtype])
    return Distribution(
        dtype, lambda rng, count: as_float(dtype, rng.uniform(low, high, count)), fixed
    )


@cache
def factor(center: float) -> Distribution:
    """Within a factor of two of `center`."""
    return Distribution(
        "F32", lambda rng, n: as_float("F32", center * 2 ** rng.uniform(-1, 1, n)), bytes(4)
    )


def draw_e4m3(rng: Generator, count: int) -> NDArray[np.uint8]:
    """Rounds normal F32s to three bits of mantissa, and rebiases their exponents for E4M3."""
    bits = normal("F32", E4M3_DEVIATION).draw(rng, count).view("<i4")
    size = np.clip(((bits & 0x7FFFFFFF) + (1 << 19) >> 20) - (120 << 3), 0, 0x7E)
    return (size | (bits < 0) << 7).astype(np.uint8)


def draw_zero_points(rng: Generator, count: int) -> NDArray[np.uint8]:
    low, high = rng.integers(6, 10, (2, 4 * count), np.uint8)
    return low | high << 4


E4M3 = Distribution("F8_E4M3", draw_e4m3, b"\x80")
E4M3_SCALES = Distribution("F8_E4M3", lambda rng, n: rng.integers(0x68, 0x7F, n, np.uint8), b"\0")
E4M3_SCALES_RMS = 230  # they run from 64 to 448
CODE_BYTES = Distribution("U8", noise, b"\xff")
CODE_WORDS = Distribution("I32", lambda rng, count: noise(rng, 4 * count), b"\xff" * 4)
ZERO_POINT_WORDS = Distribution("I32", draw_zero_points, bytes(4))


@cache
def e8m0_scales(deviation: float) -> Distribution:
    """For E2M1 codes."""
    exponent = 127 + np.log2(deviation / E2M1_DEVIATION)
    return Distribution("U8", lambda rng, n: (exponent + rng.random(n)).astype(np.uint8), b"\0")


# GGUF's blocks. Each is drawn as noise, and then gets its scales.


def half_floats(values: NDArray[Any]) -> NDArray[np.uint8]:
    return as_float("F16", values).view(np.uint8).reshape(len(values), -1)


def blocks_of_noise(rng: Generator, count: int, size: int) -> NDArray[np.uint8]:
    return noise(rng, count * size).reshape(count, size)


@cache
def q8_0(deviation: float) -> Distribution:
    def draw(rng: Generator, count: int) -> NDArray[np.uint8]:
        blocks = blocks_of_noise(rng, count, 34)
        blocks[:, :2] = half_floats(rng.uniform(0.7, 1.3, count) * deviation / BYTE_DEVIATION)
        return blocks

    return Distribution("Q8_0", draw, bytes(2) + b"\xff" * 32, 32)


@cache
def mxfp4(deviation: float) -> Distribution:
    def draw(rng: Generator, count: int) -> NDArray[np.uint8]:
        blocks = blocks_of_noise(rng, count, 17)
        blocks[:, 0] = e8m0_scales(deviation).draw(rng, count)
        return blocks

    return Distribution("MXFP4", draw, bytes(1) + b"\xff" * 16, 32)


@cache
def q4_k(deviation: float) -> Distribution:
    def draw(rng: Generator, count: int) -> NDArray[np.uint8]:
        blocks = blocks_of_noise(rng, count, 144)
        step = rng.uniform(0.7, 1.3, (count, 1)) * deviation / NIBBLE_DEVIATION / 48
        # Each group's minimum equals its scale, so that its codes center on 7.5.
        blocks[:, :4] = half_floats(step * [1, 7.5])
        first, last = rng.integers(32, 64, (2, count, 4), np.uint8)
        blocks[:, 4:8] = blocks[:, 8:12] = first | last >> 4 << 6
        blocks[:, 12:16] = (last & 15) * 0x11
        return blocks

    return Distribution("Q4_K", draw, bytes(16) + b"\xff" * 128, 256)


@cache
def q6_k(deviation: float) -> Distribution:
    def draw(rng: Generator, count: int) -> NDArray[np.uint8]:
        blocks = blocks_of_noise(rng, count, 210)
        step = deviation / (BYTE_DEVIATION / 4) / BYTE_DEVIATION  # six-bit codes, one-byte scales
        blocks[:, 208:] = half_floats(rng.uniform(0.7, 1.3, count) * step)
        return blocks

    return Distribution("Q6_K", draw, b"\xff" * 208 + bytes(2), 256)

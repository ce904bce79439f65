"""Runs Sheaf and compares it with transformers.

SHEAF_BINARY is the program, and SHEAF_DEVICES is where it runs (by default, on the CPU).
"""

import json
import os
import random
import subprocess
from contextlib import nullcontext
from pathlib import Path

import torch

from tests.oracle import reference

BINARY = Path(os.environ.get("SHEAF_BINARY", "bazel-bin/sheaf")).absolute()
DEVICES = os.environ.get("SHEAF_DEVICES", "cpu")
ON_CPU = DEVICES == "cpu"
NEAR_TIE = 2**-6  # a few of BF16's roundings
TOKEN_BY_TOKEN = ("--step-tokens", "1")


def sheaf(*arguments: object) -> dict:
    torch.cuda.empty_cache()  # The oracle may hold the GPU's memory.
    command = [BINARY, *map(str, arguments), "--devices", DEVICES, "--json"]
    return json.loads(subprocess.run(command, stdout=subprocess.PIPE, check=True).stdout)


def as_option(tokens: list[int]) -> tuple[str, str]:
    return "--prompt-ids", ",".join(map(str, tokens))


def score(folder: Path, tokens: list[int], *options: str) -> torch.Tensor:
    logprobs = sheaf("score", folder, *as_option(tokens), *options)["logprobs"]
    assert len(logprobs) == len(tokens) - 1
    return torch.tensor(logprobs)


def random_tokens(count: int, vocabulary: int) -> list[int]:
    return random.Random(0).choices(range(vocabulary), k=count)


def rms(errors: torch.Tensor) -> float:
    return errors.square().mean().sqrt().item()


def assert_parity(
    folder: Path, tokens: list[int], *options: str, converted: Path | None = None
) -> None:
    """FP32 differs by rounding alone. A GPU may err about as transformers does in BF16.

    Sheaf reads `converted` in place of the folder, if there is one.
    """
    with nullcontext() if ON_CPU else reference.RoutingMargins(len(tokens)) as margins:
        exact = reference.logprobs(folder, tokens)
    errors = (score(converted or folder, tokens, *options) - exact).abs()
    print(f"{folder.name}: RMS error {rms(errors):.2g}, largest {errors.max():.2g}")
    if ON_CPU:
        assert errors.max() < 2e-4
        return
    usual = (reference.logprobs(folder, tokens, torch.bfloat16) - exact).abs()
    print(f"  transformers in BF16: {rms(usual):.2g} and {usual.max():.2g}")

    # Any rounding may break a near tie between experts the other way, for a token or two.
    outliers = errors > 2 * usual.max()
    print(f"  margins of outliers: {margins.least[:-1][outliers].tolist()}")
    assert outliers.sum() <= 2
    assert (margins.least[:-1][outliers] < NEAR_TIE).all()
    errors, usual = errors[~outliers], usual[~outliers]
    assert rms(errors) <= 1.5 * rms(usual)
    assert errors.quantile(0.5) <= 1.5 * usual.quantile(0.5)

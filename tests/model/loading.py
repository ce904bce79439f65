"""Loads checkpoints with the `dump` program, which SHEAF_DUMP names."""

import json
import os
import subprocess
import tempfile
from pathlib import Path

import numpy as np

DUMP = Path(os.environ.get("SHEAF_DUMP", "bazel-bin/tests/model/dump")).absolute()
REFUSED = 3


def describe(checkpoint: Path, *more: Path) -> dict:
    return json.loads(
        subprocess.run([DUMP, checkpoint, *more], stdout=subprocess.PIPE, check=True).stdout
    )


def decode(checkpoint: Path) -> list[dict]:
    """Every part of every matrix, with its decoded "weights"."""
    with tempfile.NamedTemporaryFile() as file:
        parts = describe(checkpoint, Path(file.name))["parts"]
        values = np.fromfile(file.name, np.float32)
    for part in parts:
        weights, values = np.split(values, [np.prod(part["shape"])])
        part["weights"] = weights.reshape(part["shape"])
    return parts


def assert_refused(checkpoint: Path, *words: str) -> None:
    result = subprocess.run([DUMP, checkpoint], capture_output=True, text=True, errors="replace")
    assert result.returncode == REFUSED, result.stderr
    assert [word for word in words if word not in result.stderr] == [], result.stderr


def edit_json(path: Path, changes: dict) -> None:
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))

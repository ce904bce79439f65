"""Checkpoints as folders of safetensors, and the tensors of a linear module in each format.

A module's `gain` is the RMS of its outputs over that of its inputs.
"""

import json
import struct
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Protocol

from tools.synthetic import distributions
from tools.synthetic.tensors import Json, Layout, Shape, Tensor, write_files

SHARDS = 4
AWQ_GROUP = 128
FP8_BLOCK = 128


def dense(module: str, rows: int, columns: int, gain: float = 1, dtype: str = "BF16") -> Tensor:
    return Tensor(
        f"{module}.weight", (rows, columns), distributions.normal(dtype, gain * columns**-0.5)
    )


def nvfp4(module: str, rows: int, columns: int, gain: float = 1) -> Iterator[Tensor]:
    """As ModelOpt writes it."""
    scale = gain * columns**-0.5 / (distributions.E2M1_DEVIATION * distributions.E4M3_SCALES_RMS)
    yield Tensor(f"{module}.weight", (rows, columns // 2), distributions.CODE_BYTES)
    yield Tensor(f"{module}.weight_scale", (rows, columns // 16), distributions.E4M3_SCALES)
    yield Tensor(f"{module}.weight_scale_2", (), distributions.factor(scale))
    yield Tensor(f"{module}.input_scale", (), distributions.factor(0.002))


def mxfp4(module: str, shape: Shape, gain: float) -> Iterator[Tensor]:
    """A bank of gpt-oss's experts."""
    groups = (*shape[:-1], shape[-1] // 32)
    yield Tensor(f"{module}_blocks", (*groups, 16), distributions.CODE_BYTES)
    yield Tensor(f"{module}_scales", groups, distributions.e8m0_scales(gain * shape[-1] ** -0.5))


def awq(module: str, rows: int, columns: int, gain: float) -> Iterator[Tensor]:
    scale = gain * columns**-0.5 / distributions.NIBBLE_DEVIATION
    yield Tensor(f"{module}.qweight", (columns, rows // 8), distributions.CODE_WORDS)
    yield Tensor(
        f"{module}.qzeros", (columns // AWQ_GROUP, rows // 8), distributions.ZERO_POINT_WORDS
    )
    yield Tensor(f"{module}.scales", (columns // AWQ_GROUP, rows), distributions.near("F16", scale))


def fp8(module: str, rows: int, columns: int, gain: float) -> Iterator[Tensor]:
    """With one scale for the weights, and a static one for the inputs."""
    scale = gain * columns**-0.5 / distributions.E4M3_DEVIATION
    yield Tensor(f"{module}.weight", (rows, columns), distributions.E4M3)
    yield Tensor(f"{module}.weight_scale", (), distributions.near("F32", scale))
    yield Tensor(f"{module}.input_scale", (), distributions.factor(0.02))


def fp8_by_channel(module: str, rows: int, columns: int) -> Iterator[Tensor]:
    """As compressed-tensors writes it for dynamic activations."""
    scale = columns**-0.5 / distributions.E4M3_DEVIATION
    yield Tensor(f"{module}.weight", (rows, columns), distributions.E4M3)
    yield Tensor(f"{module}.weight_scale", (rows, 1), distributions.near("BF16", scale))


def fp8_by_block(module: str, rows: int, columns: int, gain: float) -> Iterator[Tensor]:
    """As Qwen writes it."""
    scale = gain * columns**-0.5 / distributions.E4M3_DEVIATION
    blocks = (-(-rows // FP8_BLOCK), -(-columns // FP8_BLOCK))
    yield Tensor(f"{module}.weight", (rows, columns), distributions.E4M3)
    yield Tensor(f"{module}.weight_scale_inv", blocks, distributions.near("BF16", scale))


class FolderModel(Protocol):
    def tensors(self) -> Iterator[Tensor]: ...

    def side_files(self) -> dict[str, Json]:
        """JSON files by name. config.json must come last, as it marks a folder as complete."""


def lay_out_shard(path: Path, tensors: Iterable[Tensor]) -> Layout:
    header: Json = {"__metadata__": {"format": "pt"}}
    placed = {}
    end = 0
    for tensor in sorted(
        tensors, key=lambda tensor: (-tensor.distribution.item_bytes, tensor.name)
    ):
        placed[end] = tensor
        header[tensor.name] = {
            "dtype": tensor.distribution.dtype,
            "shape": tensor.shape,
            "data_offsets": [end, end := end + tensor.size_bytes],
        }
    text = json.dumps(header, separators=(",", ":")).encode()
    text += b" " * (-len(text) % 8)
    return Layout(path, struct.pack("<Q", len(text)) + text, placed)


def write_checkpoint(folder: Path, model: FolderModel, seed: int = 0) -> None:
    """config.json is written last, so a folder that has it is complete."""
    folder.mkdir(parents=True, exist_ok=True)
    tensors = list(model.tensors())
    names = [f"model-{i + 1:05}-of-{SHARDS:05}.safetensors" for i in range(SHARDS)]
    shard_of = {t.name: names[i * SHARDS // len(tensors)] for i, t in enumerate(tensors)}
    shards = [
        lay_out_shard(folder / name, (t for t in tensors if shard_of[t.name] == name))
        for name in names
    ]
    write_files(shards, seed)

    total = sum(tensor.size_bytes for tensor in tensors)
    index = {"metadata": {"total_size": total}, "weight_map": shard_of}
    for name, content in ({"model.safetensors.index.json": index} | model.side_files()).items():
        (folder / name).write_text(json.dumps(content, indent=2) + "\n")

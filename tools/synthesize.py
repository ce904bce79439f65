"""Writes a checkpoint of seeded random weights in the layout of nvidia/Gemma-4-26B-A4B-NVFP4.

The weights are sized so that the model works as hard as a trained one: tokens spread over the
experts, attention scores have a deviation near 1.5 and logits near 3, and every tensor moves the
result. There is no tokenizer.
"""

import argparse
import json
import math
import os
import random
import struct
import zlib
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
from numpy.random import Generator
from numpy.typing import NDArray

Shape = tuple[int, ...]
Json = dict[str, Any]

ITEM_BYTES = {"U8": 1, "F8_E4M3": 1, "BF16": 2, "F32": 4}
PIECE_ITEMS = 1 << 22
SHARDS = 4


@dataclass(frozen=True)
class Tensor:
    name: str
    dtype: str
    shape: Shape
    draw: Callable[[Generator, int], NDArray[Any]]  # that many items, as they are stored

    @property
    def size(self) -> int:
        return math.prod(self.shape)


def to_bf16(values: NDArray[Any]) -> NDArray[np.uint16]:
    return values.astype("<f4", copy=False).view("<u2")[1::2].copy()


def normal(name: str, shape: Shape, deviation: float) -> Tensor:
    def draw(rng: Generator, count: int) -> NDArray[np.uint16]:
        return to_bf16(rng.standard_normal(count, np.float32) * np.float32(deviation))

    return Tensor(name, "BF16", shape, draw)


def near(name: str, length: int, center: float, spread: float = 0.4) -> Tensor:
    """A vector whose elements lie within a share `spread` of `center`."""
    low, high = center * (1 - spread), center * (1 + spread)
    return Tensor(name, "BF16", (length,), lambda rng, n: to_bf16(rng.uniform(low, high, n)))


def scalar(name: str, center: float) -> Tensor:
    """Within a factor of two of `center`."""
    return Tensor(
        name, "F32", (), lambda rng, n: (center * 2 ** rng.uniform(-1, 1, n)).astype("<f4")
    )


def dense(module: str, rows: int, columns: int) -> Tensor:
    """A linear that keeps the size of its input, as `nvfp4` does."""
    return normal(f"{module}.weight", (rows, columns), columns**-0.5)


def nvfp4(module: str, rows: int, columns: int) -> Iterator[Tensor]:
    def codes(rng: Generator, count: int) -> NDArray[np.uint8]:
        return rng.bit_generator.random_raw(count // 8).view(np.uint8)

    def scales(rng: Generator, count: int) -> NDArray[np.uint8]:
        return rng.integers(0x68, 0x7F, count, np.uint8)  # 64 to 448

    deviation = 2.93 * 230  # of a code times its block's scale
    yield Tensor(f"{module}.weight", "U8", (rows, columns // 2), codes)
    yield Tensor(f"{module}.weight_scale", "F8_E4M3", (rows, columns // 16), scales)
    yield scalar(f"{module}.weight_scale_2", columns**-0.5 / deviation)
    yield scalar(f"{module}.input_scale", 0.002)


@dataclass(frozen=True)
class Gemma4:
    """The sizes of Gemma 4 26B-A4B, under the names that its config gives them."""

    num_hidden_layers: int = 30
    vocab_size: int = 262144
    max_position_embeddings: int = 262144
    hidden_size: int = 2816
    intermediate_size: int = 2112
    num_attention_heads: int = 16
    num_key_value_heads: int = 8
    head_dim: int = 256
    sliding_window: int = 1024
    num_global_key_value_heads: int = 2
    global_head_dim: int = 512
    num_experts: int = 128
    top_k_experts: int = 8
    moe_intermediate_size: int = 704

    def is_global(self, layer: int) -> bool:
        return layer % 6 == 5 or layer == self.num_hidden_layers - 1

    def text_config(self) -> Json:
        return vars(self) | {
            "model_type": "gemma4_text",
            "attention_bias": False,
            "attention_k_eq_v": True,
            "bos_token_id": 2,
            "dtype": "bfloat16",
            "enable_moe_block": True,
            "eos_token_id": 1,
            "final_logit_softcapping": 30.0,
            "hidden_activation": "gelu_pytorch_tanh",
            "hidden_size_per_layer_input": 0,
            "layer_types": [
                "full_attention" if self.is_global(layer) else "sliding_attention"
                for layer in range(self.num_hidden_layers)
            ],
            "num_kv_shared_layers": 0,
            "pad_token_id": 0,
            "rms_norm_eps": 1e-6,
            "rope_parameters": {
                "full_attention": {
                    "partial_rotary_factor": 0.25,
                    "rope_theta": 1e6,
                    "rope_type": "proportional",
                },
                "sliding_attention": {"rope_theta": 1e4, "rope_type": "default"},
            },
            "tie_word_embeddings": True,
            "use_bidirectional_attention": "vision",
            "use_double_wide_mlp": False,
            "vocab_size_per_layer_input": self.vocab_size,
        }

    def side_files(self) -> dict[str, Json]:
        unquantized = ["lm_head", "model.embed_vision*", "model.vision_tower*"] + [
            f"model.language_model.layers.{layer}.{block}*"
            for layer in range(self.num_hidden_layers)
            for block in ("mlp", "router", "self_attn")
        ]
        return {
            "hf_quant_config.json": {
                "producer": {"name": "modelopt"},
                "quantization": {
                    "quant_algo": "NVFP4",
                    "kv_cache_quant_algo": "FP8",
                    "group_size": 16,
                    "exclude_modules": unquantized,
                },
            },
            "generation_config.json": {
                "bos_token_id": 2,
                "do_sample": True,
                "eos_token_id": [1, 106, 50],
                "pad_token_id": 0,
                "temperature": 1.0,
                "top_k": 64,
                "top_p": 0.95,
            },
            "config.json": {
                "architectures": ["Gemma4ForConditionalGeneration"],
                "dtype": "bfloat16",
                "model_type": "gemma4",
                "text_config": self.text_config(),
                "tie_word_embeddings": True,
            },
        }

    def attention(self, at: str, is_global: bool) -> Iterator[Tensor]:
        size = self.global_head_dim if is_global else self.head_dim
        kv_heads = self.num_global_key_value_heads if is_global else self.num_key_value_heads
        yield dense(f"{at}.q_proj", self.num_attention_heads * size, self.hidden_size)
        for name in "k" if is_global else "kv":
            yield dense(f"{at}.{name}_proj", kv_heads * size, self.hidden_size)
        yield dense(f"{at}.o_proj", self.hidden_size, self.num_attention_heads * size)
        # Scores are not scaled, so their deviation is sqrt(size) times both weights.
        for name in "qk":
            yield near(f"{at}.{name}_norm.weight", size, math.sqrt(1.5 / math.sqrt(size)))

    def feed_forward(self, at: str) -> Iterator[Tensor]:
        hidden = self.hidden_size

        def projections(width: int) -> dict[str, tuple[int, int]]:
            return {"gate": (width, hidden), "up": (width, hidden), "down": (hidden, width)}

        for name, shape in projections(self.intermediate_size).items():
            yield dense(f"{at}.mlp.{name}_proj", *shape)
        yield dense(f"{at}.router.proj", self.num_experts, hidden)
        yield near(f"{at}.router.scale", hidden, 1.5 * math.sqrt(hidden))
        yield near(f"{at}.router.per_expert_scale", self.num_experts, 1)
        for expert in range(self.num_experts):
            for name, shape in projections(self.moe_intermediate_size).items():
                yield from nvfp4(f"{at}.experts.{expert}.{name}_proj", *shape)

    def norms(self, at: str) -> Iterator[Tensor]:
        # All branches together add about as much as the embedding brings. With more, what attention
        # adds to every token alike would send them all to the same experts.
        branch = self.num_hidden_layers**-0.5
        for name, center in {
            "input_layernorm": 1.2,
            "post_attention_layernorm": 0.6 * branch,
            "pre_feedforward_layernorm": 1.3,
            "pre_feedforward_layernorm_2": 0.9,
            "post_feedforward_layernorm_1": 0.7,
            "post_feedforward_layernorm_2": 1.1,
            "post_feedforward_layernorm": 0.8 * branch,
        }.items():
            yield near(f"{at}.{name}.weight", self.hidden_size, center)
        yield near(f"{at}.layer_scalar", 1, 1 - 0.5 * branch**2, 0.3 * branch**2)

    def tensors(self) -> Iterator[Tensor]:
        at = "model.language_model"
        yield dense(f"{at}.embed_tokens", self.vocab_size, self.hidden_size)
        for layer in range(self.num_hidden_layers):
            yield from self.attention(f"{at}.layers.{layer}.self_attn", self.is_global(layer))
            yield from self.feed_forward(f"{at}.layers.{layer}")
            yield from self.norms(f"{at}.layers.{layer}")
        # The head is the embedding, so weights of one sign would have each token predict itself.
        yield normal(f"{at}.norm.weight", (self.hidden_size,), 3)
        yield dense("model.embed_vision.embedding_projection", self.hidden_size, 1152)


TINY = Gemma4(
    num_hidden_layers=3,
    vocab_size=512,
    max_position_embeddings=4096,
    hidden_size=96,
    intermediate_size=160,
    num_attention_heads=4,
    num_key_value_heads=2,
    head_dim=32,
    sliding_window=48,
    num_global_key_value_heads=1,
    global_head_dim=64,
    num_experts=8,
    top_k_experts=3,
    moe_intermediate_size=64,
)


@dataclass(frozen=True)
class Piece:
    """Some items of a tensor, and where they go."""

    tensor: Tensor
    first: int
    path: Path
    offset: int

    def write(self, seed: int) -> None:
        rng = np.random.default_rng([seed, zlib.crc32(self.tensor.name.encode()), self.first])
        items = self.tensor.draw(rng, min(PIECE_ITEMS, self.tensor.size - self.first))
        with self.path.open("r+b") as file:
            file.seek(self.offset)
            file.write(items.data)


def start_shard(path: Path, tensors: Iterable[Tensor]) -> Iterator[Piece]:
    """Writes a safetensors header, and lists the pieces that are to follow it."""
    ordered = sorted(tensors, key=lambda tensor: (-ITEM_BYTES[tensor.dtype], tensor.name))
    header: Json = {"__metadata__": {"format": "pt"}}
    end = 0
    for tensor in ordered:
        span = [end, end := end + tensor.size * ITEM_BYTES[tensor.dtype]]
        header[tensor.name] = {"dtype": tensor.dtype, "shape": tensor.shape, "data_offsets": span}
    text = json.dumps(header, separators=(",", ":")).encode()
    text += b" " * (-len(text) % 8)
    data_at = path.write_bytes(struct.pack("<Q", len(text)) + text)
    for tensor in ordered:
        start = data_at + header[tensor.name]["data_offsets"][0]
        for first in range(0, tensor.size, PIECE_ITEMS):
            yield Piece(tensor, first, path, start + first * ITEM_BYTES[tensor.dtype])


def write_checkpoint(folder: Path, model: Gemma4, seed: int = 0) -> None:
    """The config is written last, so a folder that has one is complete."""
    folder.mkdir(parents=True, exist_ok=True)
    tensors = list(model.tensors())
    names = [f"model-{i + 1:05}-of-{SHARDS:05}.safetensors" for i in range(SHARDS)]
    shard_of = {t.name: names[i * SHARDS // len(tensors)] for i, t in enumerate(tensors)}
    pieces = [
        piece
        for name in names
        for piece in start_shard(folder / name, (t for t in tensors if shard_of[t.name] == name))
    ]
    # A file takes one write at a time, so the threads should be spread over all of them.
    random.shuffle(pieces)
    with ThreadPoolExecutor(len(os.sched_getaffinity(0))) as pool:
        list(pool.map(lambda piece: piece.write(seed), pieces))

    total = sum(tensor.size * ITEM_BYTES[tensor.dtype] for tensor in tensors)
    index = {"metadata": {"total_size": total}, "weight_map": shard_of}
    for name, content in ({"model.safetensors.index.json": index} | model.side_files()).items():
        (folder / name).write_text(json.dumps(content, indent=2) + "\n")


def user_path(text: str) -> Path:
    """Relative to where the user stands, which `bazel run` leaves."""
    return Path(os.environ.get("BUILD_WORKING_DIRECTORY", ""), text).absolute()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "folder", type=user_path, help="a new or empty folder; 17.6 GB at full size"
    )
    parser.add_argument("--layers", type=int, help="fewer layers than the model's 30")
    parser.add_argument("--tiny", action="store_true", help="a shape of about a megabyte")
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    model = TINY if options.tiny else Gemma4()
    if options.layers is not None:
        model = replace(model, num_hidden_layers=options.layers)
    if model.num_hidden_layers < 1 or options.seed < 0:
        parser.error("--layers must be positive, and --seed not negative")
    try:
        if options.folder.exists() and any(options.folder.iterdir()):
            parser.error(f"{options.folder} is not empty")
        write_checkpoint(options.folder, model, options.seed)
    except OSError as error:
        parser.exit(1, f"cannot write {options.folder}: {error}\n")


if __name__ == "__main__":
    main()

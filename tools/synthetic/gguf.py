"""Decoders as GGUF files, with the names, keys and mixes of types that llama.cpp gives them."""

import struct
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import ClassVar

from tools.synthetic import distributions
from tools.synthetic.decoders import (
    BIAS_DEVIATION,
    GPT_OSS_YARN,
    HEAD_GAIN,
    ROUTER_GAIN,
    Decoder,
)
from tools.synthetic.tensors import Distribution, Json, Layout, Shape, Tensor, write_files

ALIGNMENT = 32
TYPE_IDS = {"F32": 0, "Q8_0": 8, "Q4_K": 12, "Q6_K": 14, "MXFP4": 39}
ATTENTION_NAMES = {"q": "attn_q", "k": "attn_k", "v": "attn_v", "o": "attn_output"}

Type = Callable[[float], Distribution]  # from a deviation


def f32(deviation: float) -> Distribution:
    return distributions.normal("F32", deviation)


class GgufDecoder(Decoder):
    architecture: ClassVar[str]
    biased: ClassVar = False

    def type_of(self, name: str, layer: int | None) -> Type:
        raise NotImplementedError

    def vector_lengths(self) -> dict[str, int]:
        """A layer's tensors whose values are near 1."""
        raise NotImplementedError

    def keys(self) -> Json:
        return {
            "block_count": self.num_hidden_layers,
            "context_length": self.max_position_embeddings,
            "vocab_size": self.vocab_size,
            "embedding_length": self.hidden_size,
            "feed_forward_length": self.intermediate_size,
            "expert_feed_forward_length": self.intermediate_size,
            "expert_count": self.num_local_experts,
            "expert_used_count": self.num_experts_per_tok,
            "attention.head_count": self.num_attention_heads,
            "attention.head_count_kv": self.num_key_value_heads,
            "attention.key_length": self.head_dim,
            "attention.value_length": self.head_dim,
            "attention.layer_norm_rms_epsilon": self.rms_norm_eps,
            "rope.freq_base": self.rope_theta,
        }

    def layer_matrices(self) -> Iterator[tuple[str, Shape, float]]:
        for name, (rows, columns, gain) in self.attention_linears().items():
            yield ATTENTION_NAMES[name], (rows, columns), gain
        yield "ffn_gate_inp", (self.num_local_experts, self.hidden_size), ROUTER_GAIN
        for name, (rows, columns, gain) in self.feed_forward_linears().items():
            yield f"ffn_{name}_exps", (self.num_local_experts, rows, columns), gain

    def tensors(self) -> Iterator[Tensor]:
        table = (self.vocab_size, self.hidden_size)
        for name, deviation in {"token_embd": 1, "output": HEAD_GAIN * table[1] ** -0.5}.items():
            yield Tensor(f"{name}.weight", table, self.type_of(name, None)(deviation))
        yield Tensor("output_norm.weight", table[1:], distributions.near("F32", 1))
        for layer in range(self.num_hidden_layers):
            for name, length in self.vector_lengths().items():
                yield Tensor(f"blk.{layer}.{name}.weight", (length,), distributions.near("F32", 1))
            for name, shape, gain in self.layer_matrices():
                kind = f32 if name == "ffn_gate_inp" else self.type_of(name, layer)
                yield Tensor(f"blk.{layer}.{name}.weight", shape, kind(gain * shape[-1] ** -0.5))
                if self.biased:
                    yield Tensor(f"blk.{layer}.{name}.bias", shape[:-1], f32(BIAS_DEVIATION))


class Qwen3MoeQ4KM(GgufDecoder):
    architecture = "qwen3moe"

    def type_of(self, name: str, layer: int | None) -> Type:
        if layer is None or name not in ("attn_v", "ffn_down_exps"):
            return distributions.q6_k if name == "output" else distributions.q4_k
        first, last = self.num_hidden_layers // 8, 7 * self.num_hidden_layers // 8
        more_bits = not first <= layer < last or (layer - first) % 3 == 2
        return distributions.q6_k if more_bits else distributions.q4_k

    def vector_lengths(self) -> dict[str, int]:
        norms = dict.fromkeys(["attn_norm", "ffn_norm"], self.hidden_size)
        return norms | dict.fromkeys(["attn_q_norm", "attn_k_norm"], self.head_dim)


class GptOssGguf(GgufDecoder):
    architecture = "gpt-oss"
    biased: ClassVar = True

    def type_of(self, name: str, layer: int | None) -> Type:
        return distributions.mxfp4 if name.endswith("_exps") else distributions.q8_0

    def vector_lengths(self) -> dict[str, int]:
        norms = dict.fromkeys(["attn_norm", "post_attention_norm"], self.hidden_size)
        return norms | {"attn_sinks": self.num_attention_heads}

    def keys(self) -> Json:
        original_context = GPT_OSS_YARN["original_max_position_embeddings"]
        return super().keys() | {
            "attention.sliding_window": self.sliding_window,
            "rope.scaling.type": "yarn",
            "rope.scaling.factor": GPT_OSS_YARN["factor"],
            "rope.scaling.original_context_length": original_context,
        }


def pack_text(text: str) -> bytes:
    return struct.pack("<Q", len(text.encode())) + text.encode()


def pack_value(value: str | float) -> bytes:
    if isinstance(value, str):
        return struct.pack("<I", 8) + pack_text(value)
    return struct.pack("<II", 4, value) if isinstance(value, int) else struct.pack("<If", 6, value)


def lay_out(path: Path, keys: Json, tensors: list[Tensor]) -> Layout:
    records = [pack_text(key) + pack_value(value) for key, value in keys.items()]
    placed = {}
    end = 0
    for tensor in tensors:
        sizes = tensor.shape[::-1]
        fields = (len(sizes), *sizes, TYPE_IDS[tensor.distribution.dtype], end)
        records.append(pack_text(tensor.name) + struct.pack(f"<I{len(sizes)}QIQ", *fields))
        placed[end] = tensor
        end += tensor.size_bytes + -tensor.size_bytes % ALIGNMENT
    header = struct.pack("<4sIQQ", b"GGUF", 3, len(tensors), len(keys)) + b"".join(records)
    return Layout(path, header + bytes(-len(header) % ALIGNMENT), placed)


def write_gguf(path: Path, model: GgufDecoder, seed: int = 0) -> None:
    """The file gets its name once it is complete."""
    keys = {"general.architecture": model.architecture, "tokenizer.ggml.model": "none"}
    keys |= {f"{model.architecture}.{key}": value for key, value in model.keys().items()}
    partial = path.with_name(f"{path.name}.partial")
    path.parent.mkdir(parents=True, exist_ok=True)
    write_files([lay_out(partial, keys, list(model.tensors()))], seed)
    partial.rename(path)

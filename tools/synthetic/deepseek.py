"""Models with latent attention: GLM-4.7-Flash in FP8, and GLM-5 and DeepSeek V3.2 in NVFP4."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import ClassVar, Self

from tools.synthetic import distributions
from tools.synthetic.decoders import ROUTER_GAIN, FolderDecoder, Linear
from tools.synthetic.folder import FP8_BLOCK, dense, fp8_by_block, nvfp4
from tools.synthetic.tensors import Json, Tensor

INDEX_SIZE = 128


@dataclass(frozen=True)
class GlmFlashFp8(FolderDecoder):
    """`head_dim` is the rotary part of a query. Embedding, routers and head are BF16."""

    num_hidden_layers: int = 47
    vocab_size: int = 154880
    max_position_embeddings: int = 202752
    hidden_size: int = 2048
    intermediate_size: int = 1536
    num_attention_heads: int = 20
    num_key_value_heads: int = 20
    head_dim: int = 64
    rope_theta: float = 1e6
    rms_norm_eps: float = 1e-5
    num_local_experts: int = 64
    num_experts_per_tok: int = 4
    dense_size: int = 10240
    first_k_dense_replace: int = 1
    routed_scaling_factor: float = 1.8
    n_group: int = 1
    topk_group: int = 1
    q_lora_rank: int = 768
    kv_lora_rank: int = 512
    qk_nope_head_dim: int = 192
    v_head_dim: int = 256
    index_n_heads: int = 0
    index_topk: int = 0
    num_nextn_predict_layers: int = 0

    names: ClassVar = ("Glm4MoeLite", "glm4_moe_lite")

    def kv_bytes(self, context: int) -> int:
        """With an indexer: all of its keys, and the latents that it chooses."""
        latents = min(context, self.index_topk or context) * (self.kv_lora_rank + self.head_dim)
        index_keys = context * INDEX_SIZE if self.index_topk else 0
        return 2 * self.num_hidden_layers * (latents + index_keys)

    def tiny(self) -> Self:
        return replace(
            super().tiny(),
            num_key_value_heads=4,
            dense_size=256,
            first_k_dense_replace=1,
            q_lora_rank=128,
            kv_lora_rank=128,
            index_topk=min(self.index_topk, 64),
        )

    def quantization(self) -> Json:
        layers = range(self.first_k_dense_replace, self.num_hidden_layers)
        routers = [f"model.layers.{layer}.mlp.gate" for layer in layers]
        return {
            "activation_scheme": "dynamic",
            "fmt": "e4m3",
            "modules_to_not_convert": ["lm_head", "model.embed_tokens", *routers],
            "quant_method": "fp8",
            "weight_block_size": [FP8_BLOCK, FP8_BLOCK],
        }

    def settings(self) -> Json:
        return {
            "architectures": [f"{self.names[0]}ForCausalLM"],
            "model_type": self.names[1],
            "first_k_dense_replace": self.first_k_dense_replace,
            "intermediate_size": self.dense_size,
            "moe_intermediate_size": self.intermediate_size,
            "n_routed_experts": self.num_local_experts,
            "n_shared_experts": 1,
            "norm_topk_prob": True,
            "num_nextn_predict_layers": self.num_nextn_predict_layers,
            "qk_rope_head_dim": self.head_dim,
            "quantization_config": self.quantization(),
            "scoring_func": "sigmoid",
            "topk_method": "noaux_tc",
        }

    def linear(self, module: str, sizes: Linear) -> Iterator[Tensor]:
        return fp8_by_block(module, *sizes)

    def attention(self, at: str) -> Iterator[Tensor]:
        hidden, heads, latent = self.hidden_size, self.num_attention_heads, self.kv_lora_rank
        linears: dict[str, Linear] = {
            "q_a_proj": (self.q_lora_rank, hidden, 1),
            "q_b_proj": (heads * (self.qk_nope_head_dim + self.head_dim), self.q_lora_rank, 1.4),
            "kv_a_proj_with_mqa": (latent + self.head_dim, hidden, 1),
            "kv_b_proj": (heads * (self.qk_nope_head_dim + self.v_head_dim), latent, 1),
            "o_proj": (hidden, heads * self.v_head_dim, 0.6 * self.num_hidden_layers**-0.5),
        }
        yield self.norm(f"{at}.q_a_layernorm", self.q_lora_rank)
        yield self.norm(f"{at}.kv_a_layernorm", latent)
        if self.index_topk:
            linears["indexer.wq_b"] = (self.index_n_heads * INDEX_SIZE, self.q_lora_rank, 1)
            linears["indexer.wk"] = (INDEX_SIZE, hidden, 1)
            yield dense(f"{at}.indexer.weights_proj", self.index_n_heads, hidden)
            yield self.norm(f"{at}.indexer.k_norm", INDEX_SIZE)
            bias = distributions.normal("BF16", 0.1)
            yield Tensor(f"{at}.indexer.k_norm.bias", (INDEX_SIZE,), bias)
        for name, sizes in linears.items():
            yield from self.linear(f"{at}.{name}", sizes)

    def mlp(self, at: str, width: int, gain: float) -> Iterator[Tensor]:
        for name in "gate", "up":
            yield from self.linear(f"{at}.{name}_proj", (width, self.hidden_size, 1))
        down = (self.hidden_size, width, gain * self.num_hidden_layers**-0.5)
        yield from self.linear(f"{at}.down_proj", down)

    def blocks(self, at: str) -> Iterator[Tensor]:
        yield from self.attention(f"{at}.self_attn")
        if int(at.rpartition(".")[2]) < self.first_k_dense_replace:
            yield from self.mlp(f"{at}.mlp", self.dense_size, 1)
            return
        count = self.num_local_experts
        yield dense(f"{at}.mlp.gate", count, self.hidden_size, ROUTER_GAIN)
        bias = distributions.normal("F32", 0.002)
        yield Tensor(f"{at}.mlp.gate.e_score_correction_bias", (count,), bias)
        yield from self.mlp(f"{at}.mlp.shared_experts", self.intermediate_size, 0.7)
        for expert in range(count):
            gain = 1 / self.routed_scaling_factor
            yield from self.mlp(f"{at}.mlp.experts.{expert}", self.intermediate_size, gain)

    def tensors(self) -> Iterator[Tensor]:
        yield from super().tensors()
        if not self.num_nextn_predict_layers:
            return
        at = f"model.layers.{self.num_hidden_layers}"
        yield dense(f"{at}.eh_proj", self.hidden_size, 2 * self.hidden_size)
        norms = "enorm", "hnorm", "shared_head.norm", "input_layernorm", "post_attention_layernorm"
        yield from (self.norm(f"{at}.{name}", self.hidden_size) for name in norms)
        yield from self.blocks(at)


@dataclass(frozen=True)
class Glm5Nvfp4(GlmFlashFp8):
    """As in NVIDIA's release, only the routed experts are quantized."""

    num_hidden_layers: int = 78
    hidden_size: int = 6144
    intermediate_size: int = 2048
    num_attention_heads: int = 64
    num_key_value_heads: int = 64
    num_local_experts: int = 256
    num_experts_per_tok: int = 8
    dense_size: int = 12288
    first_k_dense_replace: int = 3
    routed_scaling_factor: float = 2.5
    q_lora_rank: int = 2048
    index_n_heads: int = 32
    index_topk: int = 2048

    names: ClassVar = ("GlmMoeDsa", "glm_moe_dsa")
    quantized: ClassVar[tuple[str, ...]] = (".experts.",)

    def quantization(self) -> Json:
        return {"quant_algo": "NVFP4", "quant_method": "modelopt"}

    def side_files(self) -> dict[str, Json]:
        return {
            "hf_quant_config.json": {"quantization": self.quantization()}
        } | super().side_files()

    def linear(self, module: str, sizes: Linear) -> Iterator[Tensor]:
        if any(word in module for word in self.quantized):
            yield from nvfp4(module, *sizes)
        else:
            yield dense(module, *sizes)


@dataclass(frozen=True)
class DeepseekV32Nvfp4(Glm5Nvfp4):
    """As in NVIDIA's release of V3.1, attention's low-rank projections are not quantized."""

    num_hidden_layers: int = 61
    vocab_size: int = 129280
    max_position_embeddings: int = 163840
    hidden_size: int = 7168
    num_attention_heads: int = 128
    num_key_value_heads: int = 128
    rope_theta: float = 1e4
    rms_norm_eps: float = 1e-6
    dense_size: int = 18432
    n_group: int = 8
    topk_group: int = 4
    q_lora_rank: int = 1536
    qk_nope_head_dim: int = 128
    v_head_dim: int = 128
    index_n_heads: int = 64

    names: ClassVar = ("DeepseekV32", "deepseek_v32")
    quantized: ClassVar = (".mlp.", ".o_proj")

    def settings(self) -> Json:
        yarn = {"factor": 40, "original_max_position_embeddings": 4096, "type": "yarn"}
        return super().settings() | {"rope_scaling": yarn | {"mscale": 1.0, "mscale_all_dim": 1.0}}

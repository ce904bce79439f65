"""Gemma 4 in the layouts of nvidia/Gemma-4-26B-A4B-NVFP4 and of RedHatAI's FP8-dynamic."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Self

from tools.synthetic import distributions
from tools.synthetic.folder import dense, fp8_by_channel, nvfp4
from tools.synthetic.tensors import Json, Tensor


def near(name: str, length: int, center: float, spread: float = 0.4) -> Tensor:
    return Tensor(name, (length,), distributions.near("BF16", center, spread))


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

    def tiny(self) -> Self:
        return type(self)(**vars(TINY) | {"max_position_embeddings": self.max_position_embeddings})

    def projection(self, module: str, rows: int, columns: int) -> Iterator[Tensor]:
        yield dense(module, rows, columns)

    def expert(self, module: str, rows: int, columns: int) -> Iterator[Tensor]:
        return nvfp4(module, rows, columns)

    def is_global(self, layer: int) -> bool:
        return layer % 6 == 5 or layer == self.num_hidden_layers - 1

    @property
    def chosen_share(self) -> float:
        return self.top_k_experts / self.num_experts

    def kv_bytes(self, context: int) -> int:
        """What a decode step reads of 16-bit keys and values."""
        whole = self.num_global_key_value_heads * self.global_head_dim * context
        window = self.num_key_value_heads * self.head_dim * min(context, self.sliding_window)
        return 4 * sum(
            whole if self.is_global(i) else window for i in range(self.num_hidden_layers)
        )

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
        yield from self.projection(
            f"{at}.q_proj", self.num_attention_heads * size, self.hidden_size
        )
        for name in "k" if is_global else "kv":
            yield from self.projection(f"{at}.{name}_proj", kv_heads * size, self.hidden_size)
        yield from self.projection(
            f"{at}.o_proj", self.hidden_size, self.num_attention_heads * size
        )
        # Scores are not scaled, so their deviation is sqrt(size) times both weights.
        for name in "qk":
            yield near(f"{at}.{name}_norm.weight", size, math.sqrt(1.5 / math.sqrt(size)))

    def feed_forward(self, at: str) -> Iterator[Tensor]:
        hidden = self.hidden_size

        def projections(width: int) -> dict[str, tuple[int, int]]:
            return {"gate": (width, hidden), "up": (width, hidden), "down": (hidden, width)}

        for name, shape in projections(self.intermediate_size).items():
            yield from self.projection(f"{at}.mlp.{name}_proj", *shape)
        yield dense(f"{at}.router.proj", self.num_experts, hidden)
        yield near(f"{at}.router.scale", hidden, 1.5 * math.sqrt(hidden))
        yield near(f"{at}.router.per_expert_scale", self.num_experts, 1)
        for expert in range(self.num_experts):
            for name, shape in projections(self.moe_intermediate_size).items():
                yield from self.expert(f"{at}.experts.{expert}.{name}_proj", *shape)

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
        yield Tensor(f"{at}.norm.weight", (self.hidden_size,), distributions.normal("BF16", 3))
        yield dense("model.embed_vision.embedding_projection", self.hidden_size, 1152)


class Gemma4Fp8(Gemma4):
    """All linear modules but the routers are FP8, scaled by channel, and their inputs by token."""

    def projection(self, module: str, rows: int, columns: int) -> Iterator[Tensor]:
        return fp8_by_channel(module, rows, columns)

    expert = projection

    def side_files(self) -> dict[str, Json]:
        files = super().side_files()
        del files["hf_quant_config.json"]
        fp8 = {"type": "float", "num_bits": 8, "symmetric": True}
        scheme = {
            "targets": ["Linear"],
            "weights": fp8 | {"strategy": "channel", "dynamic": False},
            "input_activations": fp8 | {"strategy": "token", "dynamic": True},
        }
        # With no vision tower, vLLM takes it only as a text model.
        files["config.json"]["architectures"] = ["Gemma4ForCausalLM"]
        files["config.json"]["quantization_config"] = {
            "quant_method": "compressed-tensors",
            "format": "float-quantized",
            "quantization_status": "compressed",
            "config_groups": {"group_0": scheme},
            "ignore": ["re:.*lm_head", "re:.*embed.*", "re:.*router.*", "re:.*vision.*"],
        }
        return files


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

"""Decoders that normalize before each block: their sizes, and their layouts in safetensors.

Embeddings have a deviation of 1, and all blocks together add about as much again. With more, what
attention adds to every token alike would send them all to the same experts.
"""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import ClassVar, Self

from tools.synthetic import distributions
from tools.synthetic.folder import AWQ_GROUP, awq, dense, fp8, mxfp4
from tools.synthetic.tensors import Json, Shape, Tensor

HEAD_GAIN = 3  # the deviation of the logits
ROUTER_GAIN = 1.5
BIAS_DEVIATION = 0.02

Linear = tuple[int, int, float]  # rows, columns and gain


@dataclass(frozen=True)
class Decoder:
    """Sizes, under the names that a config gives them. `intermediate_size` is one expert's."""

    num_hidden_layers: int
    vocab_size: int
    max_position_embeddings: int
    hidden_size: int
    intermediate_size: int
    num_attention_heads: int
    num_key_value_heads: int
    head_dim: int
    rope_theta: float
    rms_norm_eps: float
    num_local_experts: int = 0
    num_experts_per_tok: int = 0
    sliding_window: int = 0  # of the even layers

    @property
    def chosen_share(self) -> float:
        return self.num_experts_per_tok / self.num_local_experts

    def kv_bytes(self, context: int) -> int:
        """What a decode step reads of 16-bit keys and values."""
        lengths = [min(context, self.sliding_window or context), context]
        tokens = sum(lengths[layer % 2] for layer in range(self.num_hidden_layers))
        return 4 * self.num_key_value_heads * self.head_dim * tokens

    def tiny(self) -> Self:
        return replace(
            self,
            num_hidden_layers=2,
            vocab_size=512,
            hidden_size=256,
            intermediate_size=256,
            num_attention_heads=4,
            num_key_value_heads=2,
            head_dim=64,
            num_local_experts=min(self.num_local_experts, 16),
        )

    def attention_linears(self) -> dict[str, Linear]:
        queries = self.num_attention_heads * self.head_dim
        keys = self.num_key_value_heads * self.head_dim
        return {
            "q": (queries, self.hidden_size, 1.2),
            "k": (keys, self.hidden_size, 1.2),
            "v": (keys, self.hidden_size, 1),
            "o": (self.hidden_size, queries, 0.6 * self.num_hidden_layers**-0.5),
        }

    def feed_forward_linears(self) -> dict[str, Linear]:
        widening = (self.intermediate_size, self.hidden_size, 1)
        down = (self.hidden_size, self.intermediate_size, self.num_hidden_layers**-0.5)
        return {"gate": widening, "up": widening, "down": down}


class FolderDecoder(Decoder):
    dtype: ClassVar = "BF16"

    def settings(self) -> Json:
        raise NotImplementedError

    def blocks(self, at: str) -> Iterator[Tensor]:
        raise NotImplementedError

    def side_files(self) -> dict[str, Json]:
        sizes = {key: value for key, value in vars(self).items() if value}
        dtype = {"BF16": "bfloat16", "F16": "float16"}[self.dtype]
        common = {
            "eos_token_id": 1,
            "hidden_act": "silu",
            "tie_word_embeddings": False,
            "torch_dtype": dtype,
        }
        return {"config.json": sizes | common | self.settings()}

    def norm(self, module: str, length: int) -> Tensor:
        return Tensor(f"{module}.weight", (length,), distributions.near(self.dtype, 1))

    def tensors(self) -> Iterator[Tensor]:
        vocabulary, hidden = self.vocab_size, self.hidden_size
        yield dense("model.embed_tokens", vocabulary, hidden, hidden**0.5, self.dtype)
        for layer in range(self.num_hidden_layers):
            yield self.norm(f"model.layers.{layer}.input_layernorm", hidden)
            yield self.norm(f"model.layers.{layer}.post_attention_layernorm", hidden)
            yield from self.blocks(f"model.layers.{layer}")
        yield self.norm("model.norm", hidden)
        yield dense("lm_head", vocabulary, hidden, HEAD_GAIN, self.dtype)


class Qwen3Awq(FolderDecoder):
    dtype: ClassVar = "F16"

    def settings(self) -> Json:
        return {
            "architectures": ["Qwen3ForCausalLM"],
            "model_type": "qwen3",
            "quantization_config": {
                "bits": 4,
                "group_size": AWQ_GROUP,
                "quant_method": "awq",
                "version": "gemm",
                "zero_point": True,
            },
        }

    def blocks(self, at: str) -> Iterator[Tensor]:
        for name, linear in self.attention_linears().items():
            yield from awq(f"{at}.self_attn.{name}_proj", *linear)
        for name in "qk":
            yield self.norm(f"{at}.self_attn.{name}_norm", self.head_dim)
        for name, linear in self.feed_forward_linears().items():
            yield from awq(f"{at}.mlp.{name}_proj", *linear)


class MixtralFp8(FolderDecoder):
    def settings(self) -> Json:
        return {
            "architectures": ["MixtralForCausalLM"],
            "model_type": "mixtral",
            "quantization_config": {"activation_scheme": "static", "quant_method": "fp8"},
        }

    def blocks(self, at: str) -> Iterator[Tensor]:
        for name, linear in self.attention_linears().items():
            yield from fp8(f"{at}.self_attn.{name}_proj", *linear)
        mixture = f"{at}.block_sparse_moe"
        yield dense(f"{mixture}.gate", self.num_local_experts, self.hidden_size, ROUTER_GAIN)
        linears = self.feed_forward_linears()
        for expert in range(self.num_local_experts):
            for name, part in {"w1": "gate", "w3": "up", "w2": "down"}.items():
                yield from fp8(f"{mixture}.experts.{expert}.{name}", *linears[part])


GPT_OSS_YARN = {"factor": 32.0, "original_max_position_embeddings": 4096}


class GptOssMxfp4(FolderDecoder):
    def settings(self) -> Json:
        kinds = ["sliding_attention", "full_attention"]
        return {
            "architectures": ["GptOssForCausalLM"],
            "model_type": "gpt_oss",
            "attention_bias": True,
            "layer_types": [kinds[layer % 2] for layer in range(self.num_hidden_layers)],
            "quantization_config": {"quant_method": "mxfp4"},
            "rope_scaling": GPT_OSS_YARN | {"rope_type": "yarn", "truncate": False},
            "swiglu_limit": 7.0,
        }

    def blocks(self, at: str) -> Iterator[Tensor]:
        def bias(name: str, shape: Shape) -> Tensor:
            return Tensor(f"{at}.{name}", shape, distributions.normal("BF16", BIAS_DEVIATION))

        experts = self.num_local_experts
        linears = {f"self_attn.{n}_proj": each for n, each in self.attention_linears().items()}
        linears["mlp.router"] = (experts, self.hidden_size, ROUTER_GAIN)
        for name, linear in linears.items():
            yield dense(f"{at}.{name}", *linear)
            yield bias(f"{name}.bias", linear[:1])
        yield Tensor(
            f"{at}.self_attn.sinks", (self.num_attention_heads,), distributions.near("BF16", 1)
        )
        for name, parts in {"gate_up": ["gate", "up"], "down": ["down"]}.items():
            rows, columns, gain = self.feed_forward_linears()[parts[0]]
            shape = (experts, len(parts) * rows, columns)
            yield from mxfp4(f"{at}.mlp.experts.{name}_proj", shape, gain)
            yield bias(f"mlp.experts.{name}_proj_bias", shape[:2])

"""Nemotron 3 Nano in the layout of NVIDIA's NVFP4 release."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Self

from tools.synthetic import distributions
from tools.synthetic.decoders import HEAD_GAIN, ROUTER_GAIN, FolderDecoder
from tools.synthetic.folder import dense, nvfp4
from tools.synthetic.tensors import Json, Tensor

MAMBA_HEAD_SIZE, STATE_SIZE = 64, 128


@dataclass(frozen=True)
class NemotronNvfp4(FolderDecoder):
    num_hidden_layers: int = 52
    vocab_size: int = 131072
    max_position_embeddings: int = 262144
    hidden_size: int = 2688
    intermediate_size: int = 1856
    num_attention_heads: int = 32
    num_key_value_heads: int = 2
    head_dim: int = 128
    rope_theta: float = 1e4
    rms_norm_eps: float = 1e-5
    num_local_experts: int = 128
    num_experts_per_tok: int = 6
    hybrid_override_pattern: str = "MEMEM*EMEMEM*EMEMEM*EMEMEM*EMEMEM*EMEMEMEM*EMEMEMEME"
    mamba_num_heads: int = 64
    n_groups: int = 8

    @property
    def pattern(self) -> str:
        return self.hybrid_override_pattern[: self.num_hidden_layers]

    def kv_bytes(self, context: int) -> int:
        """Includes the recurrent states, which a step both reads and writes."""
        keys = super().kv_bytes(context) // self.num_hidden_layers
        state = 2 * 4 * self.mamba_num_heads * MAMBA_HEAD_SIZE * STATE_SIZE
        pattern = self.pattern
        return pattern.count("*") * keys + pattern.count("M") * state

    def tiny(self) -> Self:
        return replace(
            super().tiny(),
            num_hidden_layers=4,
            hybrid_override_pattern="MEM*",
            mamba_num_heads=4,
            n_groups=2,
        )

    def settings(self) -> Json:
        return {
            "architectures": ["NemotronHForCausalLM"],
            "hybrid_override_pattern": self.pattern,
            "model_type": "nemotron_h",
            "moe_intermediate_size": self.intermediate_size,
            "moe_shared_expert_intermediate_size": 2 * self.intermediate_size,
            "n_routed_experts": self.num_local_experts,
            "quantization_config": {"quant_algo": "NVFP4", "quant_method": "modelopt"},
            "routed_scaling_factor": 2.5,
        }

    def mamba(self, at: str, quantized: bool) -> Iterator[Tensor]:
        heads, values = self.mamba_num_heads, self.mamba_num_heads * MAMBA_HEAD_SIZE
        channels = values + 2 * self.n_groups * STATE_SIZE
        shapes = {
            "in_proj": (values + channels + heads, self.hidden_size),
            "out_proj": (self.hidden_size, values),
        }
        for name, shape in shapes.items():
            module = f"{at}.{name}"
            yield from nvfp4(module, *shape) if quantized else [dense(module, *shape)]
        yield Tensor(f"{at}.conv1d.weight", (channels, 1, 4), distributions.normal("BF16", 0.5))
        yield Tensor(f"{at}.conv1d.bias", (channels,), distributions.normal("BF16", 0.1))
        yield Tensor(f"{at}.A_log", (heads,), distributions.near("BF16", -2, -1))
        yield Tensor(f"{at}.dt_bias", (heads,), distributions.normal("BF16", 1))
        yield Tensor(f"{at}.D", (heads,), distributions.near("BF16", 1))
        gain = self.num_hidden_layers**-0.5
        yield Tensor(f"{at}.norm.weight", (values,), distributions.near("BF16", gain))

    def experts(self, at: str) -> Iterator[Tensor]:
        count, hidden = self.num_local_experts, self.hidden_size
        yield dense(f"{at}.gate", count, hidden, ROUTER_GAIN)
        bias = distributions.normal("F32", 0.002)
        yield Tensor(f"{at}.gate.e_score_correction_bias", (count,), bias)
        widths = {f"experts.{i}": self.intermediate_size for i in range(count)}
        for name, width in (widths | {"shared_experts": 2 * self.intermediate_size}).items():
            yield from nvfp4(f"{at}.{name}.up_proj", width, hidden)
            yield from nvfp4(f"{at}.{name}.down_proj", hidden, width, 0.3 / self.num_hidden_layers)

    def tensors(self) -> Iterator[Tensor]:
        """Attention, and the Mamba layer before each, are not quantized."""
        vocabulary, hidden = self.vocab_size, self.hidden_size
        pattern = self.pattern
        yield dense("backbone.embeddings", vocabulary, hidden, hidden**0.5)
        for layer, kind in enumerate(pattern):
            at = f"backbone.layers.{layer}"
            yield self.norm(f"{at}.norm", hidden)
            if kind == "M":
                yield from self.mamba(f"{at}.mixer", not pattern.startswith("M*", layer))
            elif kind == "E":
                yield from self.experts(f"{at}.mixer")
            else:
                for name, linear in self.attention_linears().items():
                    yield dense(f"{at}.mixer.{name}_proj", *linear)
        yield self.norm("backbone.norm_f", hidden)
        yield dense("lm_head", vocabulary, hidden, HEAD_GAIN)

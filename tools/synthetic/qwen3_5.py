"""Qwen3.5 and its successors, as text models in the layout of Qwen's FP8 releases, or in BF16."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Self

from tools.synthetic import distributions
from tools.synthetic.decoders import ROUTER_GAIN, FolderDecoder, Linear
from tools.synthetic.folder import FP8_BLOCK, dense, fp8_by_block
from tools.synthetic.tensors import Json, Tensor

ATTENTION_INTERVAL = 4
DELTA_SIZE = 128


@dataclass(frozen=True)
class Qwen35(FolderDecoder):
    """The defaults are those of Qwen3.6-35B-A3B."""

    num_hidden_layers: int = 40
    vocab_size: int = 248320
    max_position_embeddings: int = 262144
    hidden_size: int = 2048
    intermediate_size: int = 512
    num_attention_heads: int = 16
    num_key_value_heads: int = 2
    head_dim: int = 256
    rope_theta: float = 1e7
    rms_norm_eps: float = 1e-6
    num_local_experts: int = 256
    num_experts_per_tok: int = 8
    linear_num_key_heads: int = 16
    linear_num_value_heads: int = 32
    mtp_num_hidden_layers: int = 0
    quantized: bool = True

    def kv_bytes(self, context: int) -> int:
        """Includes the recurrent states, which a step both reads and writes."""
        states = 2 * 4 * self.linear_num_value_heads * DELTA_SIZE**2 * self.num_hidden_layers
        return (super().kv_bytes(context) + (ATTENTION_INTERVAL - 1) * states) // ATTENTION_INTERVAL

    def tiny(self) -> Self:
        return replace(
            super().tiny(),
            num_hidden_layers=ATTENTION_INTERVAL,
            linear_num_key_heads=2,
            linear_num_value_heads=4,
        )

    def settings(self) -> Json:
        moe = self.num_local_experts > 0
        settings: Json = {
            "architectures": [f"Qwen3_5{'Moe' * moe}ForCausalLM"],
            "model_type": f"qwen3_5{'_moe' * moe}_text",
            "full_attention_interval": ATTENTION_INTERVAL,
            "linear_conv_kernel_dim": 4,
            "linear_key_head_dim": DELTA_SIZE,
            "linear_value_head_dim": DELTA_SIZE,
            "mamba_ssm_dtype": "float32",
            "partial_rotary_factor": 0.25,
        }
        if moe:
            settings["num_experts"] = self.num_local_experts
            settings["moe_intermediate_size"] = self.intermediate_size
            settings["shared_expert_intermediate_size"] = self.intermediate_size
        if self.quantized:
            settings["quantization_config"] = {
                "activation_scheme": "dynamic",
                "modules_to_not_convert": [
                    each.name.removesuffix(".weight")
                    for each in self.tensors()
                    if len(each.shape) > 1 and each.name.endswith(".weight")
                    if each.distribution.dtype == "BF16"
                ],
                "quant_method": "fp8",
                "weight_block_size": [FP8_BLOCK, FP8_BLOCK],
            }
        return settings

    def norm(self, module: str, length: int) -> Tensor:
        """It multiplies by 1 + weight."""
        return Tensor(f"{module}.weight", (length,), distributions.normal("BF16", 0.2))

    def linears(self, at: str, linears: dict[str, Linear]) -> Iterator[Tensor]:
        for name, linear in linears.items():
            if self.quantized:
                yield from fp8_by_block(f"{at}.{name}", *linear)
            else:
                yield dense(f"{at}.{name}", *linear)

    def attention(self, at: str) -> Iterator[Tensor]:
        linears = self.attention_linears()
        linears["q"] = (2 * linears["q"][0], *linears["q"][1:])  # with the gates
        yield from self.linears(at, {f"{name}_proj": each for name, each in linears.items()})
        for name in "qk":
            yield self.norm(f"{at}.{name}_norm", self.head_dim)

    def delta_net(self, at: str) -> Iterator[Tensor]:
        """Heads remember from a few tokens to thousands."""
        hidden, heads = self.hidden_size, self.linear_num_value_heads
        values = heads * DELTA_SIZE
        channels = 2 * self.linear_num_key_heads * DELTA_SIZE + values
        linears: dict[str, Linear] = {
            "in_proj_qkv": (channels, hidden, 1),
            "in_proj_z": (values, hidden, 1),
            "out_proj": (hidden, values, 0.6 * self.num_hidden_layers**-0.5),
        }
        yield from self.linears(at, linears)
        for name in "ab":
            yield dense(f"{at}.in_proj_{name}", heads, hidden)
        yield Tensor(f"{at}.conv1d.weight", (channels, 1, 4), distributions.normal("BF16", 0.5))
        yield Tensor(f"{at}.A_log", (heads,), distributions.near("BF16", -4, -1))
        yield Tensor(f"{at}.dt_bias", (heads,), distributions.normal("BF16", 1))
        yield Tensor(f"{at}.norm.weight", (DELTA_SIZE,), distributions.near("BF16", 1))

    def feed_forward(self, at: str) -> Iterator[Tensor]:
        linears = {f"{name}_proj": each for name, each in self.feed_forward_linears().items()}
        if not self.num_local_experts:
            yield from self.linears(at, linears)
            return
        yield dense(f"{at}.gate", self.num_local_experts, self.hidden_size, ROUTER_GAIN)
        yield dense(f"{at}.shared_expert_gate", 1, self.hidden_size)
        yield from self.linears(f"{at}.shared_expert", linears)
        for expert in range(self.num_local_experts):
            yield from self.linears(f"{at}.experts.{expert}", linears)

    def blocks(self, at: str) -> Iterator[Tensor]:
        if (int(at.rpartition(".")[2]) + 1) % ATTENTION_INTERVAL:
            yield from self.delta_net(f"{at}.linear_attn")
        else:
            yield from self.attention(f"{at}.self_attn")
        yield from self.feed_forward(f"{at}.mlp")

    def tensors(self) -> Iterator[Tensor]:
        yield from super().tensors()
        if not self.mtp_num_hidden_layers:
            return
        hidden, at = self.hidden_size, "mtp.layers.0"
        yield dense("mtp.fc", hidden, 2 * hidden)
        for name in ("pre_fc_norm_embedding", "pre_fc_norm_hidden", "norm"):
            yield self.norm(f"mtp.{name}", hidden)
        for name in ("input", "post_attention"):
            yield self.norm(f"{at}.{name}_layernorm", hidden)
        yield from self.attention(f"{at}.self_attn")
        yield from self.feed_forward(f"{at}.mlp")


QWEN36_27B = Qwen35(
    num_hidden_layers=64,
    hidden_size=5120,
    intermediate_size=17408,
    num_attention_heads=24,
    num_key_value_heads=4,
    num_local_experts=0,
    num_experts_per_tok=0,
    linear_num_value_heads=48,
    mtp_num_hidden_layers=1,
)

"""Drafters for the imitated checkpoints, laid out as Google's assistant and z-lab's DFlash."""

from collections.abc import Iterator
from dataclasses import dataclass, replace

from tools.synthetic import distributions
from tools.synthetic.decoders import Decoder
from tools.synthetic.folder import dense
from tools.synthetic.gemma4 import Gemma4, near
from tools.synthetic.tensors import Json, Tensor


def mlp(at: str, hidden: int, width: int) -> Iterator[Tensor]:
    yield dense(f"{at}.mlp.gate_proj", width, hidden)
    yield dense(f"{at}.mlp.up_proj", width, hidden)
    yield dense(f"{at}.mlp.down_proj", hidden, width)


@dataclass(frozen=True)
class Assistant:
    """The sizes of google/gemma-4-26B-A4B-it-assistant, which has its target's heads."""

    target: Gemma4
    hidden_size: int = 1024
    intermediate_size: int = 8192
    num_hidden_layers: int = 4

    @property
    def layers(self) -> Gemma4:
        return replace(self.target, **{k: v for k, v in vars(self).items() if k != "target"})

    def side_files(self) -> dict[str, Json]:
        dense_and_shared = {
            "enable_moe_block": False,
            "final_logit_softcapping": None,
            "num_kv_shared_layers": self.num_hidden_layers,
            "vocab_size_per_layer_input": 0,
        }
        config = {
            "architectures": ["Gemma4AssistantForCausalLM"],
            "backbone_hidden_size": self.target.hidden_size,
            "model_type": "gemma4_assistant",
            "text_config": self.layers.text_config() | dense_and_shared,
            "tie_word_embeddings": True,
            "use_ordered_embeddings": False,
        }
        return {"config.json": config}

    def tensors(self) -> Iterator[Tensor]:
        hidden, layers = self.hidden_size, self.layers
        yield dense("model.embed_tokens", layers.vocab_size, hidden)
        yield dense("pre_projection", hidden, 2 * self.target.hidden_size)
        yield dense("post_projection", self.target.hidden_size, hidden)
        for layer in range(self.num_hidden_layers):
            at = f"model.layers.{layer}"
            attention = layers.attention(f"{at}.self_attn", layers.is_global(layer))
            yield from (t for t in attention if t.name.split(".")[-2][0] in "qo")
            yield from mlp(at, hidden, self.intermediate_size)
            yield from (t for t in layers.norms(at) if "layernorm_" not in t.name)
        yield Tensor("model.norm.weight", (hidden,), distributions.normal("BF16", 3))


@dataclass(frozen=True)
class DFlash:
    """The layers of z-lab/gemma-4-26B-A4B-it-DFlash, as wide as the target."""

    target: Gemma4 | Decoder
    num_hidden_layers: int = 5
    num_attention_heads: int = 32
    num_key_value_heads: int = 8
    head_dim: int = 128
    sliding_window: int = 2048

    @property
    def target_layer_ids(self) -> list[int]:
        last = self.target.num_hidden_layers - 2
        return sorted({round(i * last / 5) for i in range(6)})

    def side_files(self) -> dict[str, Json]:
        config = {k: v for k, v in vars(self).items() if k != "target"} | {
            "architectures": ["DFlashDraftModel"],
            "block_size": 16,
            "dflash_config": {"mask_token_id": 4, "target_layer_ids": self.target_layer_ids},
            "hidden_act": "silu",
            "hidden_size": self.target.hidden_size,
            "intermediate_size": 2 * self.target.hidden_size,
            "layer_types": ["sliding_attention"] * (self.num_hidden_layers - 1)
            + ["full_attention"],
            "model_type": "qwen3",
            "num_target_layers": self.target.num_hidden_layers,
            "rms_norm_eps": 1e-6,
            "rope_theta": 1e6,
            "use_sliding_window": True,
            "vocab_size": self.target.vocab_size,
        }
        return {"config.json": config}

    def tensors(self) -> Iterator[Tensor]:
        hidden, size = self.target.hidden_size, self.head_dim
        yield dense("fc", hidden, len(self.target_layer_ids) * hidden)
        yield near("hidden_norm.weight", hidden, 1)
        for layer in range(self.num_hidden_layers):
            at = f"layers.{layer}"
            yield dense(f"{at}.self_attn.q_proj", self.num_attention_heads * size, hidden)
            for name in "kv":
                yield dense(f"{at}.self_attn.{name}_proj", self.num_key_value_heads * size, hidden)
            yield dense(f"{at}.self_attn.o_proj", hidden, self.num_attention_heads * size)
            for name in "qk":
                yield near(f"{at}.self_attn.{name}_norm.weight", size, 1.2)
            for name in ("input", "post_attention"):
                yield near(f"{at}.{name}_layernorm.weight", hidden, 1)
            yield from mlp(at, hidden, 2 * hidden)
        yield near("norm.weight", hidden, 1)


def drafter_for(target: Gemma4 | Decoder, tiny: bool = False) -> Assistant | DFlash:
    if isinstance(target, Gemma4):
        return Assistant(target, 64, 128, 2) if tiny else Assistant(target)
    return DFlash(target, 2, 4, 2, 32, 40) if tiny else DFlash(target)

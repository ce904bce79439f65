"""Gemma 4 E4B in BF16, as a text model: per-layer embeddings, and layers that share KV."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Self

from tools.synthetic.decoders import HEAD_GAIN, FolderDecoder
from tools.synthetic.folder import dense
from tools.synthetic.gemma4 import near
from tools.synthetic.tensors import Json, Tensor


@dataclass(frozen=True)
class Gemma4E4B(FolderDecoder):
    num_hidden_layers: int = 42
    vocab_size: int = 262144
    max_position_embeddings: int = 131072
    hidden_size: int = 2560
    intermediate_size: int = 10240
    num_attention_heads: int = 8
    num_key_value_heads: int = 2
    head_dim: int = 256
    rope_theta: float = 0  # Each kind of layer has the family's own.
    rms_norm_eps: float = 1e-6
    sliding_window: int = 512
    hidden_size_per_layer_input: int = 256
    num_kv_shared_layers: int = 18

    def is_global(self, layer: int) -> bool:
        return layer % 6 == 5

    def kv_bytes(self, context: int) -> int:
        tokens = sum(
            2 * context if self.is_global(layer) else min(context, self.sliding_window)
            for layer in range(self.num_hidden_layers)
        )
        return 4 * self.num_key_value_heads * self.head_dim * tokens

    def tiny(self) -> Self:
        return replace(
            super().tiny(),
            num_hidden_layers=12,
            num_kv_shared_layers=6,
            hidden_size=64,
            hidden_size_per_layer_input=16,
            sliding_window=48,
        )

    def settings(self) -> Json:
        return {
            "architectures": ["Gemma4ForCausalLM"],
            "model_type": "gemma4_text",
            "global_head_dim": 2 * self.head_dim,
            "tie_word_embeddings": True,
            "vocab_size_per_layer_input": self.vocab_size,
        }

    def layer(self, at: str, layer: int) -> Iterator[Tensor]:
        hidden, size = self.hidden_size, self.hidden_size_per_layer_input
        head_size = self.head_dim << self.is_global(layer)
        shares = layer >= self.num_hidden_layers - self.num_kv_shared_layers
        linears = replace(self, head_dim=head_size).attention_linears()
        for name in "qo" if shares else "qkvo":
            yield dense(f"{at}.self_attn.{name}_proj", *linears[name])
            if name in "qk":
                yield near(f"{at}.self_attn.{name}_norm.weight", head_size, head_size**-0.25)
        for name, linear in self.feed_forward_linears().items():
            yield dense(f"{at}.mlp.{name}_proj", *linear)
        yield dense(f"{at}.per_layer_input_gate", size, hidden)
        yield dense(f"{at}.per_layer_projection", hidden, size)
        for name in ("input_layernorm", "pre_feedforward_layernorm"):
            yield self.norm(f"{at}.{name}", hidden)
        for name in ("attention_layernorm", "feedforward_layernorm", "per_layer_input_norm"):
            yield near(f"{at}.post_{name}.weight", hidden, self.num_hidden_layers**-0.5)
        yield near(f"{at}.layer_scalar", 1, 1, 0.02)

    def tensors(self) -> Iterator[Tensor]:
        hidden, size = self.hidden_size, self.hidden_size_per_layer_input
        layers = self.num_hidden_layers
        yield dense("model.embed_tokens", self.vocab_size, hidden, hidden**-0.5)
        yield dense("model.embed_tokens_per_layer", self.vocab_size, layers * size, layers**0.5)
        yield dense("model.per_layer_model_projection", layers * size, hidden, hidden**0.5)
        yield self.norm("model.per_layer_projection_norm", size)
        for layer in range(layers):
            yield from self.layer(f"model.layers.{layer}", layer)
        yield near("model.norm.weight", hidden, HEAD_GAIN * hidden**0.5)

"""The vision towers of Gemma 4 26B and of Qwen3.6, and their image processors' configs."""

from collections.abc import Iterator
from dataclasses import dataclass

from tools.synthetic import distributions
from tools.synthetic.folder import dense
from tools.synthetic.gemma4 import Gemma4, near
from tools.synthetic.qwen3_5 import Qwen35
from tools.synthetic.tensors import Json, Shape, Tensor

HEAD_SIZE = 72
PATCH_VALUES = 3 * 16 * 16


def normal(name: str, shape: Shape, deviation: float) -> Tensor:
    return Tensor(name, shape, distributions.normal("BF16", deviation))


@dataclass(frozen=True)
class Tower:
    """The last three tokens of the vocabulary open an image, stand for it, and close it."""

    layers: int = 27
    heads: int = 16
    intermediate_size: int = 4304

    @property
    def hidden_size(self) -> int:
        return self.heads * HEAD_SIZE


TINY_TOWER = Tower(layers=2, heads=2, intermediate_size=80)


@dataclass(frozen=True)
class Gemma4WithTower:
    text: Gemma4
    tower: Tower

    tokens = ("<|image>", "<|image|>", "<image|>")
    markup = "<|image|>"

    def layer(self, at: str) -> Iterator[Tensor]:
        hidden, width = self.tower.hidden_size, self.tower.intermediate_size
        for name in "qkvo":
            yield dense(f"{at}.self_attn.{name}_proj.linear", hidden, hidden)
        for name in "qk":
            yield near(f"{at}.self_attn.{name}_norm.weight", HEAD_SIZE, 0.45)
        for name in ("gate", "up"):
            yield dense(f"{at}.mlp.{name}_proj.linear", width, hidden)
        yield dense(f"{at}.mlp.down_proj.linear", hidden, width)
        for name in ("input", "pre_feedforward"):
            yield near(f"{at}.{name}_layernorm.weight", hidden, 1)
        for name in ("post_attention", "post_feedforward"):
            yield near(f"{at}.{name}_layernorm.weight", hidden, 0.5 * self.tower.layers**-0.5)

    def tensors(self) -> Iterator[Tensor]:
        at, hidden = "model.vision_tower", self.tower.hidden_size
        yield from (each for each in self.text.tensors() if "vision" not in each.name)
        yield dense(f"{at}.patch_embedder.input_proj", hidden, PATCH_VALUES)
        yield normal(f"{at}.patch_embedder.position_embedding_table", (2, 10240, hidden), 0.5)
        for layer in range(self.tower.layers):
            yield from self.layer(f"{at}.encoder.layers.{layer}")
        yield normal(f"{at}.std_bias", (hidden,), 1)
        yield near(f"{at}.std_scale", hidden, 1)
        yield dense("model.embed_vision.embedding_projection", self.text.hidden_size, hidden)

    def side_files(self) -> dict[str, Json]:
        files, end = self.text.side_files(), self.text.vocab_size
        files["config.json"] |= {
            "architectures": ["Gemma4ForConditionalGeneration"],
            "boi_token_id": end - 3,
            "image_token_id": end - 2,
            "eoi_token_id": end - 1,
            "vision_config": {
                "model_type": "gemma4_vision",
                "head_dim": HEAD_SIZE,
                "hidden_size": self.tower.hidden_size,
                "intermediate_size": self.tower.intermediate_size,
                "num_attention_heads": self.tower.heads,
                "num_hidden_layers": self.tower.layers,
                "num_key_value_heads": self.tower.heads,
                "standardize": True,
            },
        }
        processor = {"image_processor_type": "Gemma4ImageProcessor", "max_soft_tokens": 280}
        return {"preprocessor_config.json": processor} | files


@dataclass(frozen=True)
class Qwen35WithTower:
    text: Qwen35
    tower: Tower

    tokens = ("<|vision_start|>", "<|image_pad|>", "<|vision_end|>")
    markup = "".join(tokens)

    def linear(self, module: str, rows: int, columns: int, gain: float = 1) -> Iterator[Tensor]:
        yield dense(module, rows, columns, gain)
        yield normal(f"{module}.bias", (rows,), 0.02)

    def norm(self, module: str) -> Iterator[Tensor]:
        yield near(f"{module}.weight", self.tower.hidden_size, 1)
        yield normal(f"{module}.bias", (self.tower.hidden_size,), 0.02)

    def layer(self, at: str) -> Iterator[Tensor]:
        hidden, width = self.tower.hidden_size, self.tower.intermediate_size
        branch = self.tower.layers**-0.5
        yield from self.norm(f"{at}.norm1")
        yield from self.linear(f"{at}.attn.qkv", 3 * hidden, hidden, 1.2)
        yield from self.linear(f"{at}.attn.proj", hidden, hidden, branch)
        yield from self.norm(f"{at}.norm2")
        yield from self.linear(f"{at}.mlp.linear_fc1", width, hidden)
        yield from self.linear(f"{at}.mlp.linear_fc2", hidden, width, branch)

    def tensors(self) -> Iterator[Tensor]:
        at, hidden = "model.visual", self.tower.hidden_size
        for each in self.text.tensors():
            name = each.name.replace("model.", "model.language_model.", 1)
            yield Tensor(name, each.shape, each.distribution)
        shape = (hidden, 3, 2, 16, 16)
        yield normal(f"{at}.patch_embed.proj.weight", shape, (2 * PATCH_VALUES) ** -0.5)
        yield normal(f"{at}.patch_embed.proj.bias", (hidden,), 0.02)
        yield normal(f"{at}.pos_embed.weight", (48 * 48, hidden), 0.5)
        for layer in range(self.tower.layers):
            yield from self.layer(f"{at}.blocks.{layer}")
        yield from self.norm(f"{at}.merger.norm")
        yield from self.linear(f"{at}.merger.linear_fc1", 4 * hidden, 4 * hidden)
        yield from self.linear(f"{at}.merger.linear_fc2", self.text.hidden_size, 4 * hidden, 1.5)

    def side_files(self) -> dict[str, Json]:
        files, end = self.text.side_files(), self.text.vocab_size
        text = files["config.json"]
        architecture = text.pop("architectures")[0].replace("CausalLM", "ConditionalGeneration")
        files["config.json"] = {
            "architectures": [architecture],
            "model_type": text["model_type"].removesuffix("_text"),
            "quantization_config": text.pop("quantization_config", None),
            "text_config": text,
            "vision_start_token_id": end - 3,
            "image_token_id": end - 2,
            "vision_end_token_id": end - 1,
            "vision_config": {
                "depth": self.tower.layers,
                "hidden_size": self.tower.hidden_size,
                "intermediate_size": self.tower.intermediate_size,
                "num_heads": self.tower.heads,
                "out_hidden_size": self.text.hidden_size,
            },
        }
        processor = {
            "image_processor_type": "Qwen2VLImageProcessor",
            "image_mean": [0.5] * 3,
            "image_std": [0.5] * 3,
            "patch_size": 16,
            "size": {"shortest_edge": 1 << 16, "longest_edge": 1 << 24},
        }
        return {"preprocessor_config.json": processor} | files


def with_tower(model: object, tiny: bool) -> Gemma4WithTower | Qwen35WithTower | None:
    tower = TINY_TOWER if tiny else Tower()
    if isinstance(model, Gemma4):
        return Gemma4WithTower(model, tower)
    return Qwen35WithTower(model, tower) if isinstance(model, Qwen35) else None

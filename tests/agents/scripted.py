"""A server whose model says what a test has written for it (script.c), and ways to call it."""

import json
import os
import re

import httpx
import numpy
from safetensors.numpy import save_file
from tokenizers import AddedToken, Tokenizer, decoders, models, pre_tokenizers

from tests.e2e.harness import PATIENCE, Server

FUZZ_ROUNDS = int(os.environ.get("FUZZ_ROUNDS", 200))
END, RESULT = "<|im_end|>", "<tool_response>"
SPECIAL = ["<|im_start|>", END]
MARKERS = ["<think>", "</think>", "<tool_call>", "</tool_call>", RESULT]
TEMPLATE = """
{%- if tools %}<|im_start|>system
Answer with a <tool_call> to use one of:{% for tool in tools %}{{ tool | tojson }}{% endfor -%}
<|im_end|>{% endif %}
{%- for message in messages %}<|im_start|>{{ message.role }}
{% if message.role == "tool" %}<tool_response>{{ message.tool_call_id }} {% endif %}
{%- if message.reasoning_content %}<think>{{ message.reasoning_content }}</think>{% endif %}
{{- message.content }}
{%- for call in message.tool_calls %}<tool_call>{{ call.function | tojson }}</tool_call>
{%- endfor -%}
<|im_end|>{% endfor %}
{%- if add_generation_prompt %}<|im_start|>assistant
{% if enable_thinking is false %}<think></think>{% endif %}{% endif %}"""
SPELLING = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)


def call(name, /, **arguments):
    written = json.dumps({"name": name, "arguments": arguments}, ensure_ascii=False)
    return f"<tool_call>{written}</tool_call>"


def segments(text):
    """Each marker, and the text between them with one character for each byte."""
    for part in filter(None, re.split(f"({'|'.join(MARKERS)})", text)):
        yield part if part in MARKERS else SPELLING.pre_tokenize_str(part)[0][0]


def write_model(folder, pieces=(), context=16384):
    """A tiny Llama that reads bytes, and can also write each of `pieces` as one token."""
    vocabulary = [*sorted(SPELLING.alphabet()), *sorted({p for p in pieces if len(p) > 1})]
    tokenizer = Tokenizer(models.BPE({token: id for id, token in enumerate(vocabulary)}, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_special_tokens(SPECIAL)
    tokenizer.add_tokens([AddedToken(marker, normalized=False) for marker in MARKERS])
    tokenizer.save(str(folder / "tokenizer.json"))
    (folder / "chat_template.jinja").write_text(TEMPLATE)

    width, size = 64, -(-tokenizer.get_vocab_size() // 64) * 64
    config = {
        "architectures": ["LlamaForCausalLM"],
        "model_type": "llama",
        "hidden_size": width,
        "intermediate_size": width,
        "num_hidden_layers": 1,
        "num_attention_heads": 1,
        "num_key_value_heads": 1,
        "vocab_size": size,
        "max_position_embeddings": context,
        "tie_word_embeddings": True,
        "eos_token_id": tokenizer.token_to_id(END),
    }
    (folder / "config.json").write_text(json.dumps(config))
    matrices = [f"self_attn.{name}_proj" for name in "qkvo"]
    matrices += [f"mlp.{name}_proj" for name in ("gate", "up", "down")]
    shapes = {"embed_tokens": (size, width), "norm": (width,)}
    shapes |= {f"layers.0.{name}": (width, width) for name in matrices}
    shapes |= {f"layers.0.{name}_layernorm": (width,) for name in ("input", "post_attention")}
    weights = {f"model.{name}.weight": numpy.zeros(shape, "f4") for name, shape in shapes.items()}
    save_file(weights, folder / "model.safetensors")
    return tokenizer


class Scripted(Server):
    def __init__(self, folder, *options, pieces=(), context=16384):
        self.tokenizer = write_model(folder, pieces, context)
        self.script = folder / "script"
        self.say("Hello")
        super().__init__(folder, "--name", "scripted", *options, SCRIPT=str(self.script))
        self.url = f"http://{self.http}"
        self.client = httpx.Client(base_url=self.url, trust_env=False, timeout=PATIENCE)

    def say(self, *replies):
        """Reply N follows N results of tools. Each is a text, or the steps that script.c takes."""
        steps = [self.steps(each + END) if isinstance(each, str) else each for each in replies]
        marker = self.tokenizer.token_to_id(RESULT)
        self.script.write_text(json.dumps({"marker": marker, "replies": steps}))

    def steps(self, text):
        return [[token] for token in self.tokenizer.encode(text).ids]

    def post(self, path, body, **options):
        return self.client.post(path, json=body, **options)

    def whole(self, path, body):
        reply = self.post(path, body)
        assert reply.status_code == 200, reply.text
        return reply.json()

    def events(self, path, body):
        reply = self.post(path, body | {"stream": True})
        assert reply.status_code == 200, reply.text
        return read_events(reply.text)


def read_events(stream):
    """The data of server-sent events. One that has a name must have it as its type too."""
    events = []
    for block in stream.removesuffix("\n\n").split("\n\n"):
        lines = dict(line.split(": ", 1) for line in block.split("\n"))
        if lines.get("data", "[DONE]") != "[DONE]":
            events.append(json.loads(lines["data"]))
            assert lines.get("event") == events[-1].get("type")
    return events

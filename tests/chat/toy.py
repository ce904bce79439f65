"""A random model with the control tokens of every family, and ways to call a server over HTTP."""

import json

import httpx
import openai
from tokenizers import AddedToken, Tokenizer, decoders, models, pre_tokenizers

from tests.e2e.harness import CONTEXT, PATIENCE
from tests.oracle.tiny import write_tiny_gemma4

ENDS = {1: "<eos>", 50: "<|call|>", 106: "<|im_end|>"}
SPECIAL = [
    "<|im_start|>",
    "<|channel>",
    "<channel|>",
    "<|tool_call>",
    "<tool_call|>",
    '<|"|>',
    "<|channel|>",
    "<|message|>",
    "<|start|>",
    "<|end|>",
    "<|constrain|>",
    "<|python_tag|>",
    "[TOOL_CALLS]",
]
PLAIN = ["<think>", "</think>", "<tool_call>", "</tool_call>"]
TOKENS = [*sorted(pre_tokenizers.ByteLevel.alphabet()), *SPECIAL, *PLAIN]
for end, name in ENDS.items():
    TOKENS.insert(end, name)
TAGGED = "tests/text/templates/tagged.jinja"


def tokenizer_of(tokens):
    """A byte-level tokenizer without merges."""
    tokenizer = Tokenizer(models.BPE({token: id for id, token in enumerate(tokens)}, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    return tokenizer


def write_toy(folder):
    write_tiny_gemma4(folder, tokenizer=False, max_position_embeddings=CONTEXT)
    tokenizer = tokenizer_of(TOKENS)
    tokenizer.add_special_tokens([*ENDS.values(), *SPECIAL])
    tokenizer.add_tokens([AddedToken(token, normalized=False) for token in PLAIN])
    tokenizer.save(str(folder / "tokenizer.json"))
    return folder


def client_of(server, key="none", scheme="http", **options):
    return openai.OpenAI(
        base_url=f"{scheme}://{server.http}/v1",
        api_key=key,
        max_retries=0,
        http_client=httpx.Client(trust_env=False, timeout=PATIENCE, **options),
    )


def post(server, path, body):
    content = json.dumps(body) if isinstance(body, dict) else body
    url = f"http://{server.http}{path}"
    return httpx.post(url, content=content, trust_env=False, timeout=PATIENCE)


def user(text):
    return [{"role": "user", "content": text}]


def tool(name, strict=False, **properties):
    parameters = {"type": "object", "properties": properties, "required": list(properties)}
    function = {"name": name, "description": name, "parameters": parameters, "strict": strict}
    return {"type": "function", "function": function}

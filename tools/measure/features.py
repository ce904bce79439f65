"""Each feature as a request of any size, in the terms of each interface that has it.

Inputs are random, so no request finds another's work in a cache.
"""

import json
import random
import string
from collections.abc import Callable
from dataclasses import dataclass

from tools.measure.stub import ids
from tools.synthetic.tensors import Json

TOKENS = range(200, 500)  # in any vocabulary, and short enough for a long command line
REPLY_TOKENS = 16


@dataclass(frozen=True)
class Request:
    grpc: tuple[str, Json]  # a method and its fields
    http: tuple[str, Json]  # a path and its body
    command: str = ""


@dataclass(frozen=True)
class Feature:
    name: str
    unit: str
    request: Callable[[int], Request]
    small: int
    usual: int
    runs_model: bool = True  # for as long as its size says


def word() -> str:
    return "".join(random.choices(string.ascii_lowercase, k=random.randint(2, 7)))


def text(size_bytes: int) -> str:
    words = [word() for _ in range(min(size_bytes, 5000))]
    return " ".join(random.choices(words, k=size_bytes // 3 + 1))[:size_bytes]


def tokens(count: int) -> list[int]:
    return random.choices(TOKENS, k=count)


def listed(prompt: list[int]) -> str:
    return f"--prompt-ids {','.join(map(str, prompt))}"


def tokenize(size_bytes: int) -> Request:
    words = text(size_bytes)
    return Request(("Tokenize", {"text": words}), ("/tokenize", {"prompt": words}))


def detokenize(count: int) -> Request:
    some = tokens(count)
    return Request(("Detokenize", {"ids": some}), ("/detokenize", {"tokens": some}))


def template(count: int) -> Request:
    roles = ["user", "assistant"]
    chat = {"messages": [{"role": roles[i % 2], "content": text(100)} for i in range(count)]}
    return Request(("Tokenize", {"chat": chat}), ("/tokenize", chat))


def completion(tokens_in: int, tokens_out: int, **sampling: float) -> Request:
    prompt = tokens(tokens_in)
    common = {"max_tokens": tokens_out, "ignore_eos": True}
    flags = " ".join(f"--{name.replace('_', '-')} {value}" for name, value in sampling.items())
    return Request(
        ("Decode", common | {"prompt": ids(prompt), "sampling": sampling}),
        ("/v1/completions", common | sampling | {"prompt": prompt, "stream": True}),
        f"generate {listed(prompt)} --max-tokens {tokens_out} --ignore-eos {flags}",
    )


def completion_with(tokens_out: int, fields: Json, body: Json) -> Request:
    """With something that the command line lacks."""
    plain = completion(8, tokens_out)
    return Request(("Decode", plain.grpc[1] | fields), ("/v1/completions", plain.http[1] | body))


def penalties(count: int) -> Request:
    return completion(8, count, repetition_penalty=1.1, frequency_penalty=0.5)


def logprobs(count: int) -> Request:
    return completion_with(count, {"logprobs": True, "top_logprobs": 20}, {"logprobs": 20})


def biases(count: int) -> Request:
    table = dict.fromkeys(range(count), 0.5)
    return completion_with(REPLY_TOKENS, {"sampling": {"logit_bias": table}}, {"logit_bias": table})


def stops(count: int) -> Request:
    strings = {"stop": [text(1000) for _ in range(count)]}
    return completion_with(REPLY_TOKENS, strings, strings)


def score(count: int) -> Request:
    prompt = tokens(count)
    return Request(
        ("Prefill", {"prompt": ids(prompt), "logprobs": True}),
        ("/v1/completions", {"prompt": prompt, "echo": True, "logprobs": 0, "max_tokens": 1}),
        f"score {listed(prompt)} --json",
    )


def constrained(properties: Json, tokens_out: int) -> Request:
    schema = {"type": "object", "properties": properties, "required": list(properties)}
    messages = {"messages": [{"role": "user", "content": word()}]}
    chat = messages | {"json_schema": json.dumps(schema)}
    form = {"type": "json_schema", "json_schema": {"name": "reply", "schema": schema}}
    body = messages | {"response_format": form, "max_tokens": tokens_out, "stream": True}
    return Request(
        ("Decode", {"prompt": {"chat": chat}, "max_tokens": tokens_out}),
        ("/v1/chat/completions", body),
    )


def schema(count: int) -> Request:
    kinds = [{"type": kind} for kind in ("string", "integer", "boolean")]
    return constrained({f"{word()}{i}": random.choice(kinds) for i in range(count)}, 1)


def list_of(items: Json, count: int) -> Request:
    """The list cannot end before the tokens do."""
    return constrained({word(): {"type": "array", "items": items, "minItems": count}}, count)


def masks(count: int) -> Request:
    """Inside a string, nearly every token is allowed."""
    return list_of({"type": "string"}, count)


def choices(count: int) -> Request:
    """Here only a few are."""
    return list_of({"enum": [word() for _ in range(20)]}, count)


FEATURES = [
    Feature("tokenize", "bytes", tokenize, 100, 100_000, runs_model=False),
    Feature("detokenize", "tokens", detokenize, 10, 20_000, runs_model=False),
    Feature("template", "messages", template, 1, 200, runs_model=False),
    Feature("prefill", "tokens", lambda count: completion(count, 1), 32, 2048),
    Feature("score", "tokens", score, 32, 1024),
    Feature("decode", "tokens", lambda count: completion(8, count), 4, 40),
    Feature("logprobs", "tokens", logprobs, 4, 40),
    Feature("penalties", "tokens", penalties, 4, 40),
    Feature("biases", "tokens", biases, 1, 50, runs_model=False),
    Feature("stops", "strings", stops, 1, 6, runs_model=False),
    Feature("schema", "properties", schema, 1, 20, runs_model=False),
    Feature("masks", "tokens", masks, 4, 40),
    Feature("choices", "tokens", choices, 4, 40),
]

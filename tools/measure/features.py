"""Each feature as a request of any size, in the terms of each interface that has it.

Inputs are random, so a request finds in a cache only what its `earlier` one has left there.
"""

import math
import random
import string
from collections.abc import Callable
from dataclasses import dataclass, field, replace

from tools.measure.chats import Chat, png
from tools.measure.stub import ids
from tools.synthetic.tensors import Json

TOKENS = range(200, 500)  # in any vocabulary, and short enough for a long command line
REPLY_TOKENS = 16


@dataclass(frozen=True)
class Request:
    grpc: tuple[str, Json]  # a method and its fields
    http: tuple[str, Json]  # a path and its body
    command: str = ""
    other_apis: dict[str, tuple[str, Json]] = field(default_factory=dict)  # by name; as `http`
    earlier: "Request | None" = None  # is sent first, and not timed


@dataclass(frozen=True)
class Feature:
    name: str
    unit: str
    request: Callable[[int], Request]
    small: int
    usual: int
    runs_model: bool = True  # the model's work grows with the size, so --shrink divides that
    needs: str = ""  # what not every server has: "tools", "images" or "a host tier"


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


def completion_of(prompt: list[int], tokens_out: int, **sampling: float) -> Request:
    common = {"max_tokens": tokens_out, "ignore_eos": True}
    flags = " ".join(f"--{name.replace('_', '-')} {value}" for name, value in sampling.items())
    return Request(
        ("Decode", common | {"prompt": ids(prompt), "sampling": sampling}),
        ("/v1/completions", common | sampling | {"prompt": prompt, "stream": True}),
        f"generate {listed(prompt)} --max-tokens {tokens_out} --ignore-eos {flags}",
    )


def completion(tokens_in: int, tokens_out: int, **sampling: float) -> Request:
    return completion_of(tokens(tokens_in), tokens_out, **sampling)


def completion_with(tokens_out: int, fields: Json, body: Json) -> Request:
    """A completion with further gRPC `fields` and HTTP `body`, which the command line lacks."""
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


def chatting(chat: Chat) -> Request:
    others = {"Responses": ("/v1/responses", chat.responses())}
    others["Messages"] = "/v1/messages", chat.messages()
    return Request(
        ("Decode", chat.grpc()), ("/v1/chat/completions", chat.completions()), "", others
    )


def history(count: int) -> Request:
    """An agent's next turn: all but the last message is cached."""
    texts = [text(20) for _ in range(count | 1)]
    return replace(chatting(Chat([*texts, word(), word()], 1)), earlier=chatting(Chat(texts, 1)))


def next_turn(count: int) -> Request:
    first = tokens(count)
    return replace(completion_of(first + tokens(32), 1), earlier=completion_of(first, 1))


def drafts(count: int) -> Request:
    """Every token is the same, so a drafter that reads the prompt is always right."""
    (token,) = tokens(1)
    plain = completion_of(tokens(8) + [token] * 32, count)
    bias = {"logit_bias": {token: 100}}
    return Request(
        ("Decode", plain.grpc[1] | {"sampling": bias}), ("/v1/completions", plain.http[1] | bias)
    )


def regex(count: int) -> Request:
    pattern = f"(({'|'.join(word() for _ in range(20))}) [0-9]+, ){{{count}}}"
    fields, ends = {"regex": pattern}, {"ignore_eos": False}
    return completion_with(
        count, {"constraint": fields} | ends, {"structured_outputs": fields} | ends
    )


def images(count: int) -> Request:
    return chatting(Chat([word()], 1, [png(224, 224) for _ in range(count)]))


def pixels(thousands: int) -> Request:
    height = math.isqrt(1000 * thousands * 9 // 16)
    return chatting(Chat([word()], 1, [png(height * 16 // 9, height)]))


def object_of(properties: Json) -> Json:
    return {"type": "object", "properties": properties, "required": list(properties)}


def scalars(count: int) -> Json:
    kinds = [{"type": kind} for kind in ("string", "integer", "boolean")]
    return {f"{word()}{i}": random.choice(kinds) for i in range(count)}


def constrained(properties: Json, tokens_out: int) -> Request:
    return chatting(Chat([word()], tokens_out, schema=object_of(properties)))


def schema(count: int) -> Request:
    return constrained(scalars(count), 1)


def tools(count: int) -> Request:
    offered = {f"{word()}{i}": object_of(scalars(3)) for i in range(count)}
    return chatting(Chat([word()], REPLY_TOKENS, tools=offered))


def list_of(items: Json, count: int) -> Request:
    """The list cannot end before the tokens do."""
    return constrained({word(): {"type": "array", "items": items, "minItems": count}}, count)


def masks(count: int) -> Request:
    """Inside a string, nearly every token is allowed."""
    return list_of({"type": "string"}, count)


def choices(count: int) -> Request:
    """Inside an enum, only a few tokens are allowed."""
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
    Feature("regex", "tokens", regex, 4, 40),
    Feature("tools", "tools", tools, 1, 20, needs="tools"),
    Feature("drafts", "tokens", drafts, 4, 40),
    Feature("history", "messages", history, 1, 100),
    Feature("next-turn", "tokens", next_turn, 128, 2048),
    Feature("evicted", "tokens", next_turn, 128, 2048, needs="a host tier"),
    Feature("images", "images", images, 1, 3, runs_model=False, needs="images"),
    Feature("pixels", "thousand", pixels, 50, 2000, runs_model=False, needs="images"),
]

"""The stock `openai` package against a small trained model, with transformers as the oracle."""

import json
from typing import Literal

import openai
import pydantic
import pytest
import torch
from huggingface_hub import snapshot_download
from transformers import AutoModelForCausalLM, AutoTokenizer

from tests.chat.toy import TAGGED, client_of, post, tool, user
from tests.e2e.harness import Server

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
ASK = {"model": "small", "messages": user("What is the capital of France?"), "temperature": 0}


@pytest.fixture(scope="module")
def folder():
    return snapshot_download(MODEL, allow_patterns=["*.json", "model.safetensors"])


@pytest.fixture(scope="module")
def small(folder):
    with Server(folder, "--name", "small", "--context", 512, "--kv-tokens", 2048) as running:
        yield running


@pytest.fixture(scope="module")
def tokenizer(folder):
    return AutoTokenizer.from_pretrained(folder)


@pytest.mark.parametrize("text", ["", "<|endoftext|>", "1, a cat and Zürich<|im_end|>"])
def test_tokenize_writes_ids_of_any_length(small, tokenizer, text):
    ids = tokenizer.encode(text)
    assert post(small, "/tokenize", {"prompt": text}).json() == {"count": len(ids), "tokens": ids}


def test_a_chat_whole_and_streamed(small, tokenizer):
    client = client_of(small)
    assert [model.id for model in client.models.list()] == [client.models.retrieve("small").id]
    prompt = tokenizer.apply_chat_template(ASK["messages"], add_generation_prompt=True).input_ids
    assert post(small, "/tokenize", {"messages": ASK["messages"]}).json()["tokens"] == prompt
    text = post(small, "/detokenize", {"tokens": prompt}).json()["prompt"]
    assert text == tokenizer.decode(prompt)

    whole = client.chat.completions.create(**ASK, logprobs=True, top_logprobs=2)
    (choice,) = whole.choices
    assert "Paris" in choice.message.content and choice.finish_reason == "stop"
    assert whole.usage.prompt_tokens == len(prompt)
    *scores, end = choice.logprobs.content
    assert b"".join(bytes(each.bytes) for each in scores).decode() == choice.message.content
    assert end.top_logprobs[0].token == end.token == "<|im_end|>"

    options = {"stream": True, "stream_options": {"include_usage": True}, "stop": "Paris"}
    *chunks, last = client.chat.completions.create(**ASK, **options)
    streamed = "".join(chunk.choices[0].delta.content or "" for chunk in chunks)
    assert streamed == choice.message.content.partition("Paris")[0]
    assert chunks[0].choices[0].delta.role == "assistant"
    assert not last.choices and last.usage.prompt_tokens_details.cached_tokens == 32


def test_echoed_scores_are_those_of_transformers(small, folder, tokenizer):
    text = "The rain in Spain"
    ids = tokenizer(text).input_ids
    model = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    expected = model(torch.tensor([ids])).logits[0].log_softmax(-1).detach()
    options = {"model": "small", "echo": True, "logprobs": 3, "max_tokens": 1, "temperature": 0}
    for prompt in (text, [ids]):
        (choice,) = client_of(small).completions.create(prompt=prompt, **options).choices
        tokens = [*ids, int(expected[-1].argmax())]
        assert choice.text == "".join(choice.logprobs.tokens) == tokenizer.decode(tokens)
        assert choice.logprobs.token_logprobs[0] is choice.logprobs.top_logprobs[0] is None
        assert choice.logprobs.text_offset[:3] == [0, 3, 8]
        for at, token in enumerate(tokens[1:]):
            top = [token, *expected[at].topk(3).indices.tolist()]
            wanted = {tokenizer.decode(each): float(expected[at, each]) for each in top}
            assert choice.logprobs.top_logprobs[at + 1] == pytest.approx(wanted, abs=1e-3)


class City(pydantic.BaseModel):
    name: Literal["Paris", "Rome"]
    is_capital: bool


def test_structured_output(small):
    parsed = client_of(small).chat.completions.parse(**ASK, response_format=City, max_tokens=99)
    assert isinstance(parsed.choices[0].message.parsed, City)


def test_errors(small):
    create = client_of(small).chat.completions.create
    with pytest.raises(openai.NotFoundError, match="unknown model"):
        create(**ASK | {"model": "large"})
    with pytest.raises(openai.BadRequestError, match="no place for tools"):
        create(**ASK, tools=[tool("f")])
    with pytest.raises(openai.BadRequestError) as caught:
        create(**ASK | {"messages": user("word " * 600)}, stream=True, n=3)
    assert caught.value.code == "context_length_exceeded"


def test_a_tool_call_and_its_answer(folder):
    tools = [tool("weather", city={"enum": ["Paris", "Rome"]})]
    with Server(folder, "--name", "small", "--context", 512, "--chat-template", TAGGED) as server:
        chats = client_of(server).chat.completions
        options = {"tools": tools, "tool_choice": "required", "parallel_tool_calls": False}
        with chats.stream(**ASK, **options, max_tokens=99) as stream:
            (choice,) = stream.get_final_completion().choices
        (call,) = choice.message.tool_calls
        assert choice.finish_reason == "tool_calls" and call.function.name == "weather"
        assert json.loads(call.function.arguments)["city"] in ("Paris", "Rome")

        answer = {"role": "tool", "tool_call_id": call.id, "content": "Sunny"}
        messages = [*ASK["messages"], choice.message, answer]
        assert chats.create(model="small", messages=messages, max_tokens=1).usage.total_tokens > 50


def test_closing_a_stream_cancels_it(small):
    before = small.metric("generated_tokens_total")
    ask = ASK | {"stream": True, "max_tokens": 400, "extra_body": {"ignore_eos": True}}
    with client_of(small).chat.completions.create(**ask) as stream:
        assert next(stream).choices
    small.wait_until_idle()
    assert small.metric("generated_tokens_total") - before < 400

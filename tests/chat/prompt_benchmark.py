"""Times Tokenize of an agent's long chat, with each template of SHEAF_TEMPLATES."""

import json
import random

import pytest
from huggingface_hub import hf_hub_download
from tokenizers import Tokenizer, pre_tokenizers

from tests.chat.front import TEMPLATES, Front, Refused, add_controls
from tests.chat.toy import tool

TOOLS, MESSAGES, ROUNDS = 100, 500, 7


def agent_chat(words):
    rng = random.Random(1)

    def say(count):
        start = rng.randrange(len(words) - count)
        return " ".join(words[start : start + count])

    tools = []
    for number in range(TOOLS):
        parameters = {f"p{i}": {"type": "string", "description": say(12)} for i in range(5)}
        tools.append(tool(f"tool_{number}", **parameters))
        tools[-1]["function"]["description"] = say(40)
    messages = [{"role": "system", "content": say(1000)}]
    while len(messages) < MESSAGES:
        messages.append({"role": "user", "content": say(40)})
        for _ in range(4):
            id, arguments = f"{len(messages):09}", json.dumps({"p0": say(3), "p1": say(15)})
            call = {"id": id, "name": "tool_1", "arguments": arguments}
            messages.append({"role": "assistant", "reasoning": say(40), "tool_calls": [call]})
            messages.append({"role": "tool", "tool_call_id": id, "content": say(100)})
        messages.append({"role": "assistant", "content": say(60)})
    return {"messages": messages[:MESSAGES], "tools": [json.dumps(each) for each in tools]}


@pytest.mark.parametrize("path", TEMPLATES, ids=lambda path: path.stem)
@pytest.mark.parametrize("splits", [True, False])
def test_a_long_chat(server, tmp_path, path, splits):
    """Gemma's tokenizer does not split a text into words before it merges."""
    vocabulary = hf_hub_download("HuggingFaceTB/SmolLM2-135M-Instruct", "tokenizer.json")
    proto = server.api.ListModels().DESCRIPTOR.file
    tokenizer = add_controls(Tokenizer.from_file(vocabulary), path.read_text())
    if not splits:
        tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    model = Front(proto, tmp_path, path.read_text(), tokenizer)
    with open("docs/api.md") as prose:
        chat = agent_chat(prose.read().split())
    times = []
    try:
        for _ in range(ROUNDS):
            count = len(model.call("Tokenize", chat=chat)[0].ids)
            times.append(model.seconds)
        median = sorted(times)[ROUNDS // 2]
        print(f"\n{path.stem}, {splits=}: {count} tokens in {1000 * median:.0f} ms")
    except Refused as refusal:
        pytest.skip(str(refusal))
    finally:
        model.close()

"""A GGUF file alone is enough for text and for chats."""

import json
import os
import subprocess

from gguf import GGMLQuantizationType as Type
from tokenizers import pre_tokenizers

from tests.model import sample, to_gguf
from tests.oracle.families import write_family


def sheaf(*arguments, lines=""):
    command = [os.environ["SHEAF_BINARY"], *arguments, "--devices=cpu", "--temperature=0"]
    command += ["--max-tokens=20", "--ignore-eos"]
    return subprocess.check_output(command, input=lines.encode()).decode()


def test_a_gguf_brings_its_tokenizer_and_template(tmp_path):
    tokens = ["<s>", "ab", *sorted(pre_tokenizers.ByteLevel.alphabet())]
    keys = {
        "tokenizer_model": "gpt2",
        "tokenizer_pre": "llama-bpe",
        "token_list": tokens,
        "token_types": [3] + [1] * (len(tokens) - 1),
        "token_merges": ["a b"],
        "bos_token_id": 0,
        "chat_template": "{{ bos_token }}c{{ messages[0].content }}",
    }
    weights, config = sample.read_saved(write_family(tmp_path, "llama_f16"))
    file = to_gguf.convert(tmp_path / "m.gguf", weights, config, lambda _: Type.Q8_0, extra=keys)
    expected = json.loads(
        sheaf("generate", file, f"--prompt-ids=0,{tokens.index('c')},1", "--json")
    )
    assert json.loads(sheaf("generate", file, "cab", "--json"))["tokens"] == expected["tokens"]
    assert expected["text"] and sheaf("chat", file, lines="ab\n") == expected["text"] + "\n"

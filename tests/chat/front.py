"""Runs front/text with any chat template, over a fake model that generates scripted tokens."""

import json
import os
import re
import subprocess
from pathlib import Path

from google.protobuf import message_factory
from tokenizers import AddedToken, pre_tokenizers

from tests.chat.toy import TAGGED, tokenizer_of

FOLDERS = ["tests/text/templates", *os.environ.get("SHEAF_TEMPLATES", "").split()]
TEMPLATES = [path for folder in FOLDERS for path in sorted(Path(folder).glob("*.jinja"))]
CHATML = Path(TAGGED).read_text() + "{# <answer></answer> #}"

# As in the families' tokenizers, ADDED matches added tokens that have text, and SPECIAL the others.
ADDED = r"</?(?:think|answer|tool_call|minimax:tool_call|arg_key|arg_value)>"
SPECIAL = r"<[|｜][^\s<>\'{]+>|<\w+\|>|｜DSML｜|\[[A-Z_/]{4,}\]|\[e~\[|\]~!?b[\[\]]"


def byte_tokenizer():
    return tokenizer_of(sorted(pre_tokenizers.ByteLevel.alphabet()))


def add_controls(tokenizer, template):
    """Adds each control token that the template names."""
    special = set(re.findall(SPECIAL, template))
    # DeepSeek's are all normalized and have text, but for those that begin and end a sentence.
    deepseek = {token for token in special if "｜" in token and "sentence" not in token}
    tokenizer.add_special_tokens(["<eos>", *sorted(special - deepseek)])
    added = sorted({*re.findall(ADDED, template), *deepseek})
    tokenizer.add_tokens([AddedToken(token, normalized=bool(deepseek)) for token in added])
    return tokenizer


class Refused(Exception):
    pass


class Front:
    def __init__(self, proto, folder: Path, template, tokenizer=None):
        """`proto` is the descriptor of inference.proto."""
        self.methods = proto.services_by_name["Inference"].methods_by_name
        self.tokenizer = tokenizer or add_controls(byte_tokenizer(), template)
        self.tokenizer.save(str(folder / "tokenizer.json"))
        (folder / "template").write_text(template)
        self.process = subprocess.Popen(
            ["tests/front/scripted_front", folder / "tokenizer.json", folder / "template"],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            text=True,
        )

    def close(self):
        self.process.communicate()
        assert self.process.returncode == 0

    def call(self, name, scripts=(), step=1, **fields):
        method = self.methods[name]
        request = message_factory.GetMessageClass(method.input_type)
        reply = message_factory.GetMessageClass(method.output_type)
        packed = request(**fields).SerializeToString().hex()
        line = json.dumps({"method": name, "request": packed, "scripts": scripts, "step": step})
        print(line, file=self.process.stdin, flush=True)
        answer = json.loads(self.process.stdout.readline())
        if "error" in answer:
            raise Refused(answer["error"])
        self.seconds = answer["seconds"]
        self.below = [request.FromString(bytes.fromhex(each)) for each in answer["below"]]
        return [reply.FromString(bytes.fromhex(each)) for each in answer["replies"]]

    def encode(self, text):
        return self.tokenizer.encode(text).ids

    def spell(self, ids):
        return self.tokenizer.decode(list(ids), skip_special_tokens=False)

    def prompt(self, messages, tools=(), **chat):
        chat |= {"messages": messages, "tools": [json.dumps(each) for each in tools]}
        return self.spell(self.call("Tokenize", chat=chat)[0].ids)

    def reply(self, *texts, tools=(), chat=None, **fields):
        """The model says one of `texts`, and then ends, each time that it is called."""
        usual = {"messages": [{"role": "user", "content": "Go"}]}
        usual["tools"] = [json.dumps(each) for each in tools]
        fields.setdefault("prompt", {"chat": usual | (chat or {})})
        scripts = [self.encode(text + "<eos>") for text in texts]
        return Reply(self.call("Decode", scripts, **fields))


class Reply:
    """A Decode's replies, joined. Each block is "text", "reasoning" or a tool, with its text."""

    def __init__(self, replies):
        self.last = replies[-1]
        reasons = self.last.DESCRIPTOR.fields_by_name["finish_reason"].enum_type.values_by_number
        self.reason = reasons[self.last.finish_reason].name.removeprefix("FINISH_REASON_")
        self.tokens = [token for reply in replies for token in reply.tokens]
        self.text = "".join(reply.text for reply in replies)
        self.reasoning = "".join(reply.reasoning for reply in replies)
        self.calls = [call for reply in replies for call in reply.tool_calls]
        self.events = [event for reply in replies for event in reply.events]
        self.blocks = []
        for event in self.events:
            if event.type == 1:
                self.blocks.append((event.tool or ["text", "reasoning"][event.block - 1], ""))
            self.blocks[-1] = (self.blocks[-1][0], self.blocks[-1][1] + event.text)
        assert re.fullmatch("(12*3)*", "".join(str(event.type) for event in self.events))

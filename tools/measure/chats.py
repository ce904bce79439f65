"""One chat in the terms of each API, and images to put in it."""

import base64
import json
import random
import struct
import zlib
from dataclasses import dataclass, field

from tools.synthetic.tensors import Json


def png(width: int, height: int) -> bytes:
    """Rows of noise, each repeated as in a screenshot of text, so that it compresses like one."""

    def chunk(kind: bytes, body: bytes) -> bytes:
        check = zlib.crc32(kind + body)
        return struct.pack(">I", len(body)) + kind + body + struct.pack(">I", check)

    rows = b"".join((b"\0" + random.randbytes(3 * width)) * 16 for _ in range(0, height, 16))
    header = struct.pack(">IIBBBBB", width, height, 8, 2, 0, 0, 0)
    pixels = zlib.compress(rows[: height * (1 + 3 * width)], 1)
    parts = chunk(b"IHDR", header), chunk(b"IDAT", pixels), chunk(b"IEND", b"")
    return b"\x89PNG\r\n\x1a\n" + b"".join(parts)


def encoded(image: bytes) -> str:
    return base64.b64encode(image).decode()


def url_of(image: bytes) -> str:
    return f"data:image/png;base64,{encoded(image)}"


@dataclass(frozen=True)
class Chat:
    texts: list[str]  # the user's and the assistant's in turn; the user's come first and last
    max_tokens: int
    images: list[bytes] = field(default_factory=list)  # after the last text
    schema: Json | None = None
    tools: dict[str, Json] = field(default_factory=dict)  # schemas by name; one must be called

    def history(self) -> list[Json]:
        roles = ["user", "assistant"]
        return [{"role": roles[i % 2], "content": text} for i, text in enumerate(self.texts)]

    def with_parts(self, text_type: str, images: list[Json]) -> list[Json]:
        *earlier, last = self.history()
        parts = [{"type": text_type, "text": last["content"]}, *images]
        return [*earlier, last | {"content": parts} if images else last]

    def functions(self) -> list[Json]:
        return [{"name": name, "parameters": schema} for name, schema in self.tools.items()]

    def grpc(self) -> Json:
        chat: Json = {"messages": self.history(), "require_tool_call": bool(self.tools)}
        chat["messages"][-1]["parts"] = [{"image": image} for image in self.images]
        chat["tools"] = [json.dumps({"type": "function", "function": f}) for f in self.functions()]
        chat["json_schema"] = json.dumps(self.schema) if self.schema else ""
        return {"prompt": {"chat": chat}, "max_tokens": self.max_tokens}

    def completions(self) -> Json:
        images = [{"type": "image_url", "image_url": {"url": url_of(i)}} for i in self.images]
        body: Json = {"messages": self.with_parts("text", images), "max_tokens": self.max_tokens}
        if self.schema:
            form = {"name": "reply", "schema": self.schema}
            body["response_format"] = {"type": "json_schema", "json_schema": form}
        if self.tools:
            tools = [{"type": "function", "function": each} for each in self.functions()]
            body |= {"tools": tools, "tool_choice": "required"}
        return body | {"stream": True}

    def responses(self) -> Json:
        images = [{"type": "input_image", "image_url": url_of(i)} for i in self.images]
        body: Json = {"input": self.with_parts("input_text", images)}
        if self.schema:
            form = {"type": "json_schema", "name": "reply", "schema": self.schema}
            body["text"] = {"format": form}
        if self.tools:
            tools = [{"type": "function"} | each for each in self.functions()]
            body |= {"tools": tools, "tool_choice": "required"}
        return body | {"max_output_tokens": self.max_tokens, "stream": True}

    def messages(self) -> Json:
        source = {"type": "base64", "media_type": "image/png"}
        images = [{"type": "image", "source": source | {"data": encoded(i)}} for i in self.images]
        body: Json = {"messages": self.with_parts("text", images), "max_tokens": self.max_tokens}
        if self.schema:
            body["output_config"] = {"format": {"type": "json_schema", "schema": self.schema}}
        if self.tools:
            tools = [{"name": name, "input_schema": each} for name, each in self.tools.items()]
            body |= {"tools": tools, "tool_choice": {"type": "any"}}
        return body | {"stream": True}

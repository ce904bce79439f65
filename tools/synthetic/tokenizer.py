"""A tokenizer of Gemma's kind, BPE with byte fallback, with a token for every id."""

import json
import string
from collections.abc import Sequence
from pathlib import Path

from tools.synthetic.tensors import Json

SPECIAL_TOKENS = ["<pad>", "<eos>", "<bos>", "<unk>"]
MERGED_LETTERS = "etaoinshrdlucm"
CHAT_TEMPLATE = (
    "{{ bos_token }}{% for message in messages %}"
    "{{ message.role }}: {{ message.content }}{{ eos_token }}{% endfor %}"
    "{% if add_generation_prompt %}assistant:{% endif %}"
)
# IMAGE stands for a model's markup.
IMAGE_TEMPLATE = CHAT_TEMPLATE.replace(
    "{{ message.content }}",
    "{% if message.content is string %}{{ message.content }}"
    "{% else %}{% for part in message.content %}"
    "{% if part.type == 'text' %}{{ part.text }}{% else %}IMAGE{% endif %}"
    "{% endfor %}{% endif %}",
)


def bpe_model(vocabulary: int) -> Json:
    """Each merge adds a letter to an earlier token, the shortest first."""
    tokens = [*SPECIAL_TOKENS, *(f"<0x{byte:02X}>" for byte in range(256))]
    tokens += "▁" + string.ascii_letters + string.digits + ".,"
    stems, merges = ["▁", *MERGED_LETTERS], []
    for index in range(vocabulary - len(tokens)):
        stem, letter = divmod(index, len(MERGED_LETTERS))
        merges.append([stems[stem], MERGED_LETTERS[letter]])
        stems.append("".join(merges[-1]))
        tokens.append(stems[-1])
    return {
        "type": "BPE",
        "unk_token": "<unk>",
        "fuse_unk": True,
        "byte_fallback": True,
        "vocab": {token: index for index, token in enumerate(tokens)},
        "merges": merges,
    }


def write_tokenizer(
    folder: Path, vocabulary: int, chat: bool = False, last: Sequence[str] = (), image: str = ""
) -> None:
    """Texts start with <bos>. `last` lists special tokens that end the vocabulary, and `image` is
    what the chat template writes for an image."""
    vocabulary -= len(last)
    flags = dict.fromkeys(["single_word", "lstrip", "rstrip", "normalized"], False)
    pieces = [
        {"SpecialToken": {"id": "<bos>", "type_id": 0}},
        {"Sequence": {"id": "A", "type_id": 0}},
    ]
    start = {"id": "<bos>", "ids": [SPECIAL_TOKENS.index("<bos>")], "tokens": ["<bos>"]}
    spaces = {"type": "Replace", "pattern": {"String": "▁"}, "content": " "}
    tokenizer = {
        "version": "1.0",
        "added_tokens": [
            {"id": index, "content": token, "special": True} | flags
            for index, token in [*enumerate(SPECIAL_TOKENS), *enumerate(last, vocabulary)]
        ],
        "normalizer": {"type": "Replace", "pattern": {"String": " "}, "content": "▁"},
        "post_processor": {
            "type": "TemplateProcessing",
            "single": pieces,
            "pair": [*pieces, {"Sequence": {"id": "B", "type_id": 1}}],
            "special_tokens": {"<bos>": start},
        },
        "decoder": {
            "type": "Sequence",
            "decoders": [spaces, {"type": "ByteFallback"}, {"type": "Fuse"}],
        },
        "model": bpe_model(vocabulary),
    }
    config = {"bos_token": "<bos>", "eos_token": "<eos>", "pad_token": "<pad>"}
    if chat:
        config["chat_template"] = IMAGE_TEMPLATE.replace("IMAGE", image) if image else CHAT_TEMPLATE
    (folder / "tokenizer.json").write_text(json.dumps(tokenizer))
    (folder / "tokenizer_config.json").write_text(json.dumps(config))

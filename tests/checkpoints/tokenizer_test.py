"""Tokenizers that transformers has saved, changed as fine-tunes and older versions change them,
give the ids of AutoTokenizer. SHEAF_FUZZ_ROUNDS makes the search longer."""

import functools
import io
import json
import os
import random
import shutil
import subprocess

import pytest
import sentencepiece
import transformers
from safetensors.numpy import save_file
from tokenizers import Regex, Tokenizer, pre_tokenizers

from tests.checkpoints.folders import ABSENT, SCRATCH, edit_json, encode, read_json, saved_model
from tests.text import shapes

ROUNDS = int(os.environ.get("SHEAF_FUZZ_ROUNDS", 100))
CONFIG, MAP = "tokenizer_config.json", "special_tokens_map.json"
NEW = ["<|im_end|>", "<|im_start|>", "<|pad|>", "<image>", "brand new"]
FRAGMENTS = [*shapes.FRAGMENTS, *NEW, "<|endoftext|>", "<|extra|>", "<eos>", "<bos>"]
# Each shape's classes, and the families that it is tried under.
BYTE_LEVEL = ["GPT2Tokenizer", "Qwen2Tokenizer", "Qwen2TokenizerFast", "Qwen3_5Tokenizer"]
SPACED = ["LlamaTokenizer", "LlamaTokenizerFast", "GemmaTokenizer"]
KINDS = {
    "llama3": (BYTE_LEVEL, ["llama", "qwen2", "qwen3", "granitemoe", "gpt_oss"]),
    "qwen": (BYTE_LEVEL, ["llama", "qwen2", "qwen3_moe"]),
    "gpt2": (BYTE_LEVEL, ["llama", "granitemoe"]),
    "llama2": (SPACED, ["llama", "llama", "mistral"]),
    "mistral": (SPACED, ["llama", "mixtral"]),
    "gemma": (SPACED, ["gemma4_text", "gemma3_text"]),
}
TOOL = {"type": "function", "function": {"name": "f", "description": "", "parameters": {}}}
CHATS = [{"messages": [{"role": "user", "content": "the quick"}], "tools": t} for t in ([], [TOOL])]


def template(label):
    return (
        label + "{{ bos_token }}{{ image_token }}{% for m in messages %}{{ m.content }} "
        "{{ eos_token }}\n{% endfor %}{% if tools %}<tool_call>{{ tools | length }}{% endif %}"
    )


@functools.cache
def saved(shape):
    folder = SCRATCH / f"tokenizer_{shape}"
    transformers.PreTrainedTokenizerFast(
        tokenizer_object=shapes.SHAPES[shape](), eos_token="</s>", chat_template=template("file")
    ).save_pretrained(folder)
    save_file({}, folder / "model.safetensors")
    return folder


def start(tmp_path, shape, model_type, tokenizer_class=ABSENT):
    folder = shutil.copytree(saved(shape), tmp_path / "model")
    edit_json(folder / "config.json", model_type=model_type, transformers_version="5.0.0")
    edit_json(folder / CONFIG, tokenizer_class=tokenizer_class)
    return folder


def flags(rng, content, **more):
    names = ("lstrip", "rstrip", "single_word", "normalized")
    return {"content": content, **{name: rng.random() < 0.3 for name in names}, **more}


def added_tokens(folder):
    return read_json(folder / "tokenizer.json")["added_tokens"]


def list_tokens_in_config(folder, rng):
    """As transformers 4.34 to 4.57 did. Some fine-tunes then add tokens or flags there alone."""
    listed = {token.pop("id"): token for token in added_tokens(folder)}
    if rng.random() < 0.5:
        listed[max(listed) + 1] = flags(rng, rng.choice(NEW), special=rng.random() < 0.5)
    if rng.random() < 0.5:
        rng.choice(list(listed.values()))["rstrip"] ^= True
    edit_json(folder / CONFIG, added_tokens_decoder=dict(sorted(listed.items(), key=str)))


def name_tokens(folder, rng):
    name = rng.choice(["eos_token", "bos_token", "pad_token", "unk_token", "image_token"])
    text = rng.choice([*NEW, "<s>", "ab"])
    typed = flags(rng, text, __type="AddedToken") if name != "image_token" else text
    edit_json(folder / CONFIG, **{name: rng.choice([text, text, typed, None])})


def list_extra_tokens(folder, rng):
    key = rng.choice(["additional_special_tokens", "extra_special_tokens"])
    named = {"image_token": "<image>"} if key.startswith("extra") else []
    edit_json(folder / CONFIG, **{key: rng.choice([["<|extra|>", "<s>", "two words"], named])})


def write_special_tokens_map(folder, rng):
    text = rng.choice([*NEW, "<s>"])
    name = rng.choice(["eos_token", "bos_token", "pad_token"])
    edit_json(folder / MAP, **{name: rng.choice([text, flags(rng, text)])})


def write_added_tokens(folder, rng):
    first = max(token["id"] for token in added_tokens(folder)) + 1
    ids = {text: first + i for i, text in enumerate(rng.sample(NEW, 3))}
    (folder / "added_tokens.json").write_text(json.dumps(dict(sorted(ids.items()))))


def set_options(folder, rng):
    key = rng.choice(["legacy", "add_prefix_space", "add_bos_token", "add_eos_token"])
    edit_json(folder / CONFIG, **{key: rng.random() < 0.5})


def put_templates_in_config(folder, rng):
    named = [{"name": name, "template": template(name)} for name in ("tool_use", "default", "rag")]
    edit_json(folder / CONFIG, chat_template=rng.choice([template("config"), named]))
    if rng.random() < 0.5 and not (folder / "additional_chat_templates").exists():
        (folder / "chat_template.jinja").unlink(missing_ok=True)


def add_tool_template(folder, _):
    (folder / "additional_chat_templates").mkdir(exist_ok=True)
    (folder / "additional_chat_templates/tool_use.jinja").write_text(template("extra"))
    (folder / "chat_template.jinja").write_text(template("file").replace("\n", "\r\n") + "\n")


CHANGES = [
    *(list_tokens_in_config, name_tokens, list_extra_tokens, write_special_tokens_map),
    *(write_added_tokens, set_options, set_options, put_templates_in_config, add_tool_template),
]


def assert_as_transformers(folder, rng):
    chats = CHATS
    expected = transformers.AutoTokenizer.from_pretrained(folder)
    texts = [" Hello world", *(shapes.random_text(rng, FRAGMENTS, rare=0.02) for _ in range(40))]
    # Behind a normalizer that prepends, transformers can miss a template's normalized token.
    tokens = expected.added_tokens_decoder.values()
    if "Prepend" in str(expected.backend_tokenizer.normalizer) and any(
        token.normalized and token.content in NEW for token in tokens
    ):
        chats = []
    found = encode(folder, texts, chats)
    assert isinstance(found, dict), found
    for text, ids in zip(texts, found["texts"], strict=True):
        assert ids == expected.encode(text), ascii(text)
    for chat, ids in zip(chats, found["chats"], strict=True):
        prompt = expected.apply_chat_template(chat["messages"], chat["tools"] or None)
        assert ids == prompt["input_ids"]
    assert found["end_token"] == (-1 if expected.eos_token is None else expected.eos_token_id)
    special = [id for id, token in expected.added_tokens_decoder.items() if token.special]
    assert found["special"] == special


@pytest.mark.parametrize("seed", range(ROUNDS))
def test_random_changes(tmp_path, seed):
    rng = random.Random(seed)
    shape = rng.choice(list(KINDS))
    classes, families = KINDS[shape]
    classes = [*classes, "PreTrainedTokenizerFast", ABSENT]
    folder = start(tmp_path, shape, rng.choice(families), rng.choice(classes))
    for change in rng.sample(CHANGES, rng.randrange(5)):
        change(folder, rng)
    print(shape, *(f"{f.name}: {f.read_text()}" for f in folder.glob("*[gps].json")), sep="\n")
    assert_as_transformers(folder, rng)


def test_the_template_for_tools_in_its_own_folder(tmp_path):
    folder = start(tmp_path, "qwen", "qwen3")
    add_tool_template(folder, None)
    assert_as_transformers(folder, random.Random(0))


def keep_vocabulary_and_merges(folder, line_end="\n"):
    list_tokens_in_config(folder, random.Random(0))
    model = read_json(folder / "tokenizer.json")["model"]
    (folder / "tokenizer.json").unlink()
    (folder / "vocab.json").write_text(json.dumps(model["vocab"]))
    lines = ["#version: 0.2", *map(" ".join, model["merges"]), ""]
    (folder / "merges.txt").write_text(line_end.join(lines))


@pytest.mark.parametrize(
    ("model_type", "name", "line_end", "keys"),
    [
        ("qwen2", ABSENT, "\n", {}),
        ("qwen3", "Qwen2Tokenizer", "\r\n", {"add_eos_token": True}),
        ("llama", "GPT2Tokenizer", "\n", {"add_bos_token": True, "add_prefix_space": True}),
    ],
)
def test_only_a_vocabulary_and_merges(tmp_path, model_type, name, line_end, keys):
    folder = start(tmp_path, "qwen", model_type, name)
    keep_vocabulary_and_merges(folder, line_end)
    edit_json(folder / CONFIG, **keys)
    assert_as_transformers(folder, random.Random(0))


def test_merges_may_be_padded_with_spaces(tmp_path):
    folder = start(tmp_path, "qwen", "qwen2")
    keep_vocabulary_and_merges(folder)
    texts = [shapes.random_text(random.Random(seed)) for seed in range(50)]
    expected = transformers.AutoTokenizer.from_pretrained(folder)(texts)["input_ids"]
    merges = folder / "merges.txt"
    merges.write_text(merges.read_text().replace("\n", "  \n"))
    assert encode(folder, texts)["texts"] == expected


def test_an_empty_template_file_is_no_template(tmp_path):
    folder = start(tmp_path, "qwen", "qwen2")
    expected = encode(folder, chats=CHATS)["chats"]
    (folder / "chat_template.jinja").write_text("")
    assert "has no chat template" in encode(folder, chats=CHATS)
    edit_json(folder / CONFIG, chat_template=template("file"))
    (folder / "additional_chat_templates").mkdir()
    (folder / "additional_chat_templates/tool_use.jinja").write_text("")
    assert encode(folder, chats=CHATS)["chats"] == expected


def keep_sentencepiece(folder, kind):
    rng, model = random.Random(0), io.BytesIO()
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=(shapes.random_text(rng, shapes.FRAGMENTS[20:], 0) for _ in range(300)),
        model_writer=model,
        model_type=kind,
        vocab_size=400,
        hard_vocab_limit=False,
        byte_fallback=True,
        normalization_rule_name="identity",
        remove_extra_whitespaces=False,
        minloglevel=2,
        num_threads=1,
    )
    (folder / "tokenizer.json").unlink()
    (folder / "tokenizer.model").write_bytes(model.getvalue())


def test_only_a_sentencepiece_model(tmp_path):
    folder = start(tmp_path, "llama2", "llama", "LlamaTokenizer")
    keep_sentencepiece(folder, "bpe")
    edit_json(folder / CONFIG, add_bos_token=True)
    expected = sentencepiece.SentencePieceProcessor(str(folder / "tokenizer.model"), add_bos=True)
    rng = random.Random(1)
    texts = ["a" + shapes.random_text(rng, shapes.FRAGMENTS[20:]) for _ in range(100)]
    found = encode(folder, texts)
    assert (found["texts"], found["end_token"]) == (expected.encode(texts), expected.eos_id())


def test_inspect_names_the_tokenizer(tmp_path):
    def named(folder):
        shutil.copytree(saved_model("llama_f32"), folder, dirs_exist_ok=True)
        return subprocess.check_output(["./sheaf", "inspect", folder], text=True)

    assert "tokenizer: none" in named(tmp_path / "bare")
    folder = start(tmp_path / "a", "llama2", "llama", "LlamaTokenizer")
    assert "tokenizer: tokenizer.json" in named(folder)
    keep_sentencepiece(folder, "bpe")
    assert "tokenizer: converted" in named(folder)
    folder = start(tmp_path / "b", "qwen", "llama", "Qwen2Tokenizer")
    keep_vocabulary_and_merges(folder)
    assert "tokenizer: converted" in named(folder)


def test_older_files_that_cannot_be_used(tmp_path):
    folder = start(tmp_path / "a", "llama2", "llama", "LlamaTokenizer")
    keep_sentencepiece(folder, "unigram")
    assert "tokenizer.model is not a whole SentencePiece model of the BPE kind" in encode(folder)
    folder = start(tmp_path / "b", "qwen", "llama")
    keep_vocabulary_and_merges(folder)
    assert "tokenizer_class must name a class" in encode(folder)
    (folder / "merges.txt").write_text("")
    assert "merges.txt is empty" in encode(folder)
    (folder / "merges.txt").unlink()
    assert "vocab.json cannot be used without tokenizer.json" in encode(folder)


@pytest.mark.parametrize(
    "keys",
    [
        {"split_special_tokens": True},
        {"tokenizer_class": "CohereTokenizerFast"},
        {"fast_tokenizer_files": ["tokenizer.4.0.0.json"]},
        {"eos_token": 2},
        {"added_tokens_decoder": {"1": "<s>"}},
    ],
    ids=str,
)
def test_refusals_name_the_key(tmp_path, keys):
    folder = start(tmp_path, "llama3", "llama")
    edit_json(folder / CONFIG, **keys)
    assert next(iter(keys)) in encode(folder)


def test_a_broken_link_is_not_a_missing_file(tmp_path):
    folder = start(tmp_path, "qwen", "qwen3")
    (folder / MAP).symlink_to("../blobs/gone")
    assert f"{MAP}: No such file" in encode(folder)


def assert_as_tokenizers(folder, expected):
    rng = random.Random(0)
    texts = [shapes.random_text(rng) for _ in range(100)]
    assert encode(folder, texts)["texts"] == [expected.encode(text).ids for text in texts]


def test_a_class_that_cannot_spell_the_vocabulary_leaves_it_alone(tmp_path):
    """As in DeepSeek's distilled models, which transformers knows by their names."""
    folder = start(tmp_path, "llama3", "llama", "LlamaTokenizerFast")
    edit_json(folder / CONFIG, unk_token=None)
    assert_as_tokenizers(folder, Tokenizer.from_file(str(folder / "tokenizer.json")))


def test_fix_mistral_regex(tmp_path):
    folder = start(tmp_path, "llama3", "mistral")
    edit_json(folder / "config.json", transformers_version="4.50.0")
    edit_json(folder / CONFIG, fix_mistral_regex=True)
    expected = Tokenizer.from_file(str(folder / "tokenizer.json"))
    expected.pre_tokenizer[0] = pre_tokenizers.Split(Regex(shapes.TEKKEN), "isolated")
    assert_as_tokenizers(folder, expected)

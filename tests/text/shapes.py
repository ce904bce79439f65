"""Small tokenizers with the pipelines of real model families, and random text to try them on."""

import json
import random

from tokenizers import AddedToken, Regex, Tokenizer, decoders, models, processors, trainers
from tokenizers import normalizers as norm
from tokenizers import pre_tokenizers as pre

CONTRACTION = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)"
SPACES = r"\s*[\r\n]+|\s+(?!\S)|\s+"
LLAMA3 = CONTRACTION + r"|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*|" + SPACES
QWEN = LLAMA3.replace("{1,3}", "")
LEAD, UPPER, LOWER = (
    r"[^\r\n\p{L}\p{N}]?",
    r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]",
    r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]",
)
O200K = (
    f"{LEAD}{UPPER}*{LOWER}+{CONTRACTION}?|{LEAD}{UPPER}+{LOWER}*{CONTRACTION}?|"
    r"\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n/]*|" + SPACES
)
TEKKEN = O200K.replace(f"{CONTRACTION}?", "").replace("{1,3}", "")
QWEN35 = QWEN.replace(r"?\p{L}+", r"?[\p{L}\p{M}]+").replace(r"[^\s\p{L}", r"[^\s\p{L}\p{M}")
DEEPSEEK = [
    r"\p{N}{1,3}",
    "[一-龥぀-ゟ゠-ヿ]+",
    r"[!\"#$%&'()*+,\-./:;<=>?@\[\\\]^_`{|}~][A-Za-z]+|[^\r\n\p{L}\p{P}\p{S}]?[\p{L}\p{M}]+|"
    r" ?[\p{P}\p{S}]+[\r\n]*|" + SPACES,
]
KIMI = r"[\p{Han}]+|" + O200K.replace(r"\p{M}]", r"\p{M}&&[^\p{Han}]]").replace(r"\n/]", r"\n]")

ADDED = [
    AddedToken("<s>", special=True, normalized=False),
    AddedToken("</s>", special=True, normalized=False),
    AddedToken("<s><s>", normalized=False),
    AddedToken("<left>", lstrip=True, normalized=False),
    AddedToken("<right>", rstrip=True, special=True, normalized=False),
    AddedToken("word", single_word=True, normalized=False),
    AddedToken("two words", normalized=True),
    AddedToken("<late>", special=True, normalized=True, lstrip=True, rstrip=True),
]

FRAGMENTS = [
    *(token.content for token in ADDED),
    *("<|im_start|>", "<|im_end|>", "<s", "<0x41>", "<unk>", "▁", "Ġ", "\0", "\ufffd", "\ufeff"),
    *(" ", " ", " ", "  ", "\n", "\r\n", "\t", "\x0b", "\x1c", "\x85", "\xa0", "\u180e", "\u3000"),
    *("the", "The", "THE", "quick", "aaaa", "ab", "'s", "'LL", "'ſ", "_", "/", "...", "-", "ǅ"),
    *("1", "2024", "٣", "½", "Ⅷ", "é", "e\u0301", "\u0323", "\u0345", "\u212b", "\u0958", "ⓐ"),
    *("한글", "\u1112", "\u1161", "\u11ab", "\u11a7", "日本語", "привет", "🙂", "👩\u200d🚀"),
    *("。", "、", "々", "かな", "[", "&"),
]


def random_text(rng, fragments=FRAGMENTS, rare=0.1):
    def rare_character():
        code = rng.randrange(rng.choice([0x250, 0x3000, 0x20000, 0x110000]))
        return "?" if 0xD800 <= code < 0xE000 else chr(code)

    return "".join(
        rare_character() if rng.random() < rare else rng.choice(fragments)
        for _ in range(rng.randrange(30))
    )


def train(normalizer, pre_tokenizer, decoder, alphabet=(), template=None, **model):
    tokenizer = Tokenizer(models.BPE(**model))
    tokenizer.normalizer = normalizer
    tokenizer.pre_tokenizer = pre_tokenizer
    tokenizer.decoder = decoder
    byte_tokens = [f"<0x{byte:02X}>" for byte in range(256)] if model.get("byte_fallback") else []
    trainer = trainers.BpeTrainer(
        vocab_size=900,
        special_tokens=["<unk>", "<s>", *byte_tokens],
        initial_alphabet=list(alphabet),
        show_progress=False,
    )
    rng = random.Random(0)
    seen = [fragment for fragment in FRAGMENTS if fragment not in ("\0", "🙂")]
    tokenizer.train_from_iterator((random_text(rng, seen, rare=0) for _ in range(300)), trainer)
    # Published files keep byte tokens in the vocabulary alone.
    tokenizer = Tokenizer.from_str(
        json.dumps(json.loads(tokenizer.to_str()) | {"added_tokens": []})
    )
    tokenizer.add_tokens(ADDED)
    if template:
        ids = [(name, tokenizer.token_to_id(name)) for name in ("<s>", "</s>")]
        tokenizer.post_processor = processors.Sequence(
            [processors.ByteLevel(), processors.TemplateProcessing(template, special_tokens=ids)]
        )
    return tokenizer


def byte_level(*stages, normalizer=None, **options):
    alphabet = pre.ByteLevel.alphabet()
    return train(normalizer, pre.Sequence(list(stages)), decoders.ByteLevel(), alphabet, **options)


def split_by(*regexes, **options):
    letters = pre.ByteLevel(add_prefix_space=False, use_regex=False)
    return byte_level(*(pre.Split(Regex(it), "isolated") for it in regexes), letters, **options)


def byte_fallback(normalizer, pre_tokenizer, *last_decoders):
    decoder = decoders.Sequence(
        [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), *last_decoders]
    )
    options = {"unk_token": "<unk>", "fuse_unk": True, "byte_fallback": True}
    return train(normalizer, pre_tokenizer, decoder, template="<s> $A", **options)


def split_with(behavior, invert):
    return train(None, pre.Split(Regex(r"[\sa]"), behavior, invert), None)


UNDERLINE = norm.Replace(" ", "▁")
STRIP = decoders.Strip(" ", left=1)
BEHAVIORS = ("removed", "isolated", "merged_with_previous", "merged_with_next", "contiguous")

SHAPES = {
    "gpt2": lambda: byte_level(pre.ByteLevel(add_prefix_space=False)),
    "prefix_space": lambda: byte_level(pre.Digits(), pre.ByteLevel(), template="<s> $A </s>"),
    "llama3": lambda: split_by(LLAMA3, template="<s> $A", ignore_merges=True),
    "qwen": lambda: split_by(QWEN, normalizer=norm.NFC()),
    "o200k": lambda: split_by(O200K, ignore_merges=True),
    "tekken": lambda: split_by(TEKKEN, template="<s> $A", ignore_merges=True),
    "qwen35": lambda: split_by(QWEN35, normalizer=norm.NFC()),
    "glm4": lambda: split_by(LLAMA3, ignore_merges=True),
    "deepseek": lambda: split_by(*DEEPSEEK),
    "minimax": lambda: split_by(O200K),
    "kimi": lambda: split_by(KIMI, ignore_merges=True),
    "gemma": lambda: byte_fallback(UNDERLINE, pre.Split(" ", "merged_with_previous")),
    "llama2": lambda: byte_fallback(norm.Sequence([norm.Prepend("▁"), UNDERLINE]), None, STRIP),
    "mistral": lambda: byte_fallback(
        None, pre.Metaspace(prepend_scheme="first", split=False), STRIP
    ),
    "unknown": lambda: train(None, pre.Metaspace(), decoders.Metaspace(), unk_token="<unk>"),
    "fused_unknown": lambda: train(None, None, decoders.Fuse(), unk_token="<unk>", fuse_unk=True),
    **{name: lambda name=name: split_with(name, invert=False) for name in BEHAVIORS},
    **{f"inverted_{name}": lambda name=name: split_with(name, invert=True) for name in BEHAVIORS},
}

"""The grammar engine, through driver.c, with a small vocabulary; and the oracle for schemas."""

import itertools
import json
import os
import select
import subprocess
from decimal import Decimal
from fractions import Fraction

import jsonschema

# Tokens that cross the edges of strings, escapes and characters, and some for each slice.
WORDS = ['{"', '":', '": "', '",', '", "', '"}', '"]', "},", "}]", '""', "[]", "{}", ", ", "\n  "]
WORDS += ["true", "false", "null", "12", "00", "0.", "e-", "ab", "abc", "abc", "bcbcbc", 'a"']
WORDS += ["a\\", "\\n", '\\"', "\\\\", "\\u00", "\\ud83d", "é", "日本", "😀", " a b c a b c"]
WORDS += ["a" * 20, "b" * 40]
TOKENS = [bytes([byte]) for byte in range(256)] + [word.encode() for word in WORDS]
TOKENS += ["é日".encode()[:3], "日a".encode()[1:], b""]
# A model that mostly writes what the tests' schemas speak of, and soon ends what it opens.
LIKELY = {b'"': 60, b"]": 30, b"}": 30, b",": 30, b"": 100} | dict.fromkeys([b"a", b"b", b"c"], 20)
WEIGHTS = [
    LIKELY.get(token, 3 if len(token) > 1 or token in b"0123456789-.[{" else 0.2)
    for token in TOKENS
]
PATIENCE = 300


def grammar_of(part, notation=None):
    if "schema" in part:
        part = {"schema": json.dumps(part["schema"])}
    return {"reply": part, "notation": notation}


class Refused(Exception):
    pass


class Driver:
    """A program that the environment names, which answers lines of JSON."""

    def __init__(self, variable, *arguments):
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "encoding": "utf-8"}
        self.process = subprocess.Popen([os.environ[variable], *arguments], **pipes)

    def __enter__(self):
        return self

    def __exit__(self, kind, *_):
        if kind:
            self.process.kill()
        self.process.stdin.close()
        assert self.process.wait() == 0 or kind

    def send(self, line):
        print(json.dumps(line), file=self.process.stdin, flush=True)

    def exchange(self, line, patience=PATIENCE):
        self.send(line)
        assert select.select([self.process.stdout], [], [], patience)[0], "it hangs"
        return json.loads(self.process.stdout.readline())


class Engine(Driver):
    def __init__(self, tokens=TOKENS, weights=WEIGHTS):
        super().__init__("SCHEMA_DRIVER")
        self.tokens = tokens
        self.ids = {token: id for id, token in enumerate(tokens)}
        self.longest = max(map(len, tokens))
        self.send({"tokens": [list(token) for token in tokens], "weights": weights})

    def ask(self, grammar, patience=PATIENCE, **task):
        answer = self.exchange({"grammar": json.dumps(grammar)} | task, patience)
        assert answer.get("code") != "INTERNAL", (answer["error"], answer["sampled"], grammar)
        return answer

    def run(self, part, notation=None, **task):
        answer = self.ask(grammar_of(part, notation), **task)
        if "error" in answer:
            assert answer["code"] == "INVALID_ARGUMENT"
            raise Refused(answer["error"])
        return answer

    def tokenize(self, text):
        data, tokens, at = text.encode(), [], 0
        while at < len(data):
            size = next(n for n in range(self.longest, 0, -1) if data[at : at + n] in self.ids)
            tokens.append(self.ids[data[at : at + size]])
            at += size
        return tokens

    def allows(self, part, texts, **options):
        return self.run(part, follow=[self.tokenize(text) for text in texts], **options)["followed"]

    def writes(self, part, values):
        """Whether each value can be written, with its keys in some order."""
        spellings = [list(itertools.islice(in_every_order(value), 120)) for value in values]
        allowed = iter(self.allows(part, itertools.chain(*spellings)))
        return [any([next(allowed) for _ in each]) for each in spellings]

    def sample(self, part, samples, seed=0, steps=200, errors="strict", **options):
        """The replies that finished."""
        sampled = self.run(part, samples=samples, seed=seed, steps=steps, **options)["sampled"]
        finished = [reply for reply in sampled if not self.tokens[reply[-1]]]
        texts = [b"".join(self.tokens[token] for token in reply) for reply in finished]
        return [text.decode(errors=errors) for text in texts]


def in_every_order(value):
    if isinstance(value, list):
        for items in itertools.product(*map(in_every_order, value)):
            yield f"[{', '.join(items)}]"
    elif isinstance(value, dict):
        for keys in itertools.permutations(value):
            for items in itertools.product(*(in_every_order(value[key]) for key in keys)):
                names = (json.dumps(key, ensure_ascii=False) for key in keys)
                yield "{" + ", ".join(map(": ".join, zip(names, items, strict=True))) + "}"
    else:
        yield json.dumps(value, ensure_ascii=False)


class Written(float):
    """A number that remembers its digits."""

    def __new__(cls, text):
        number = super().__new__(cls, text)
        number.exact = Fraction(Decimal(text))
        return number


def multiple_of(validator, divisor, value, _):
    """As the standard has it. jsonschema divides floats, to which 0.3 is no multiple of 0.1."""
    if validator.is_type(value, "number"):
        exact = getattr(value, "exact", None) or Fraction(str(value))
        if exact % Fraction(str(divisor)):
            yield jsonschema.ValidationError(f"{value} is no multiple of {divisor}")


def validator_of(schema, draft=jsonschema.Draft202012Validator):
    return jsonschema.validators.extend(draft, {"multipleOf": multiple_of})(schema)


def parse(text):
    return json.loads(text, parse_float=Written)

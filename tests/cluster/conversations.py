"""Seeded conversations with penalties and long stop strings, and clients that repeat them."""

import itertools
import threading
from dataclasses import dataclass, field

from tests.cluster.cluster import in_parallel
from tests.e2e.harness import Completion, wait_for

STREAMS = 32
FIRST_BYTE_TOKEN = 4  # the tiny tokenizer's <0x00>
LEADING_BYTES, FOLLOWING_BYTES = range(0xC2, 0xE0), range(0x80, 0xC0)
# Left alone, a random model hardly ever spells a character of two bytes.
BYTE_BIAS = {FIRST_BYTE_TOKEN + byte: 4 for byte in [*LEADING_BYTES, *FOLLOWING_BYTES]}


@dataclass
class Outcome:
    turns: list = field(default_factory=list)
    stored: tuple = ()  # the session's length and scores, which only the same tokens give


@dataclass
class Conversation:
    seed: int
    turn_tokens: int
    stop: str = ""  # of the first turn
    penalty: float = 1  # scales all three penalties

    def hold(self, api, name="", on_reply=lambda: None):
        outcome = Outcome()
        key = api.Prefill(prompt={"text": f"the story of number {self.seed}"}).session_id
        sampling = {
            "seed": self.seed,
            "temperature": 1,
            "top_k": 0,
            "top_p": 1,
            "logit_bias": BYTE_BIAS,
        }
        sampling |= {
            "repetition_penalty": 1 + 0.3 * self.penalty,
            "presence_penalty": self.penalty,
            "frequency_penalty": 0.7 * self.penalty,
        }
        for turn, stops in enumerate([[self.stop] if self.stop else [], []]):
            stream = api.Decode(
                session_id=key,
                prompt={"text": " and then"},
                sampling=sampling,
                stop=stops,
                max_tokens=self.turn_tokens,
                ignore_eos=True,
                logprobs=True,
                metadata=[("x-request-id", f"{self.seed}-{turn}-{name}")],
            )
            made = Completion(on_reply() or reply for reply in stream)
            usage = made.last.usage
            assert usage.completion_tokens == len(made.tokens)
            outcome.turns.append(
                (usage.prompt_tokens, made.tokens, made.text, made.logprobs, made.reason)
            )
        scored = api.Prefill(session_id=key, logprobs=True, logprobs_from=1)
        outcome.stored = (scored.length, list(scored.logprobs))
        api.Release(session_id=key)
        return outcome


def plan(quiet, turn_tokens):
    """Conversations whose stop string is a long stretch of what they say, and their outcomes."""

    def with_stop(seed):
        conversation = Conversation(seed, turn_tokens)
        text = conversation.hold(quiet.api).turns[0][2]
        conversation.stop = max(text[len(text) // 4 : -2].split("\0"), key=len)
        return conversation, conversation.hold(quiet.api)

    return in_parallel(with_stop, range(STREAMS))


def where_resumed(planned, line, tokenizer):
    """Whether a replay that a worker logged began inside a character, and inside a stop string."""
    if line["message"] != "Decode":
        return False, False
    seed, turn, _ = line["request_id"].split("-")
    _, outcome = planned[int(seed)]
    prompt_tokens, tokens, text, _, reason = outcome.turns[int(turn)]
    count = line["prompt_tokens"] - prompt_tokens
    if not 0 < count < len(tokens):
        return False, False
    before, after = (token - FIRST_BYTE_TOKEN for token in tokens[count - 1 : count + 1])
    in_character = before in LEADING_BYTES and after in FOLLOWING_BYTES
    in_stop = reason == "STOP" and len(tokenizer.decode(tokens[:count])) > len(text) + 4
    return in_character, in_stop


class Crowd:
    """A client for each conversation, which repeats it in a loop and checks each outcome."""

    def __init__(self, api, planned):
        self._leaving = False
        self._replies = [0] * len(planned)
        self._failures = []
        self._threads = [
            threading.Thread(target=self._talk, args=(api, *each), daemon=True) for each in planned
        ]

    def __enter__(self):
        for thread in self._threads:
            thread.start()
        return self

    def __exit__(self, *_):
        self._leaving = True
        for thread in self._threads:
            thread.join()
        self._check()

    def _check(self):
        if self._failures:
            raise self._failures[0]

    def _talk(self, api, conversation, expected):
        def count():
            self._replies[conversation.seed] += 1

        try:
            for round_ in itertools.takewhile(lambda _: not self._leaving, itertools.count()):
                outcome = conversation.hold(api, round_, count)
                assert outcome == expected, (outcome, expected)
        except Exception as failure:
            self._failures.append(failure)

    def await_progress(self):
        """Waits until every client has had new replies."""
        before = list(self._replies)
        wait_for(
            lambda: (
                self._check() or all(b + 3 <= n for b, n in zip(before, self._replies, strict=True))
            )
        )

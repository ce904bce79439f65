"""A chat with images, as Sheaf and as transformers take it."""

import io
from dataclasses import dataclass
from pathlib import Path

import torch

from tests.oracle import multimodal
from tests.parity.compare import ON_CPU, rms

# A reply made of only these two tokens repeats itself, so drafts are accepted. It also never holds
# an image's placeholder.
SAMPLING = {"temperature": 0, "logit_bias": {300: 50, 301: 50}}


@dataclass
class Chat:
    """Sheaf and the processor get the same files."""

    folder: Path
    pieces: list

    def __post_init__(self):
        parts, content = [], []
        for piece in self.pieces:
            if isinstance(piece, str):
                parts.append({"text": piece})
                content.append({"type": "text", "text": piece})
            else:
                piece.save(file := io.BytesIO(), "PNG")
                parts.append({"image": file.getvalue()})
                content.append({"type": "image", "image": piece})
        self.prompt = {"chat": {"messages": [{"role": "user", "parts": parts}]}}
        self.inputs = multimodal.process(self.folder, [{"role": "user", "content": content}])
        self.tokens = self.inputs["input_ids"][0].tolist()
        self.files = [part["image"] for part in parts if "image" in part]
        self.oracles = {}

    def as_ids(self):
        """The prompt as tokens, with each image where its placeholders start."""
        kinds = self.inputs["mm_token_type_ids"][0]
        starts = (kinds.diff() == 1).nonzero().flatten() + 1
        images = zip(self.files, starts.tolist(), strict=True)
        return {
            "tokens": {
                "ids": self.tokens,
                "images": [{"data": file, "position": start} for file, start in images],
            }
        }

    def expected(self, reply, dtype):
        """transformers' log-probability of each token after the first."""
        if (key := (*reply, dtype)) not in self.oracles:
            every = multimodal.all_logprobs(self.folder, self.inputs, reply, dtype)
            self.oracles[key] = every[:-1].gather(1, torch.tensor(self.tokens + reply)[1:, None])
        return self.oracles[key].flatten()

    def assert_parity(self, reply, logprobs):
        """`logprobs` are those of the last so many tokens of the prompt and the reply."""
        exact = self.expected(reply, torch.float32)
        errors = (torch.tensor(logprobs) - exact[-len(logprobs) :]).abs()
        print(f"{self.folder.name}: RMS error {rms(errors):.2g}, largest {errors.max():.2g}")
        if ON_CPU:
            assert errors.max() < 5e-4
            return
        usual = (self.expected(reply, torch.bfloat16) - exact).abs()
        print(f"  transformers in BF16: {rms(usual):.2g} and {usual.max():.2g}")
        # Rounding may tip a few tokens to other experts.
        assert errors.quantile(0.5) <= 2 * usual.quantile(0.5)
        assert errors.quantile(0.9) <= 2 * usual.quantile(0.9)

    def decode(self, server, max_tokens=24, **fields):
        return server.decode(
            prompt=self.prompt, max_tokens=max_tokens, sampling=SAMPLING, logprobs=True, **fields
        )

    def assert_scores_and_reply(self, server):
        scores = server.api.Prefill(prompt=self.prompt, logprobs=True).logprobs
        assert len(scores) == len(self.tokens) - 1
        reply = self.decode(server)
        self.assert_parity(reply.tokens, [*scores, *reply.logprobs])
        return reply


def two_images(folder):
    wide, tall = multimodal.random_image(420, 200, 1), multimodal.random_image(90, 260, 2)
    return Chat(folder, ["Compare this one", wide, "with that", tall, "and tell me."])

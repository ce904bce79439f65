"""Images through each interface, against transformers and its processor, and bad ones."""

import base64
import re
import resource
import socket
import subprocess
from pathlib import Path

import pytest
import torch
from PIL import Image
from transformers.image_utils import load_image

from tests.cluster.cluster import in_parallel
from tests.e2e.harness import BINARY, EXACT, Server, environment, ids, refused
from tests.images import files
from tests.images.calls import (
    CHAT,
    MESSAGES,
    PART_OF,
    RESPONSES,
    answer_of,
    ask,
    chat,
    data_url,
    picture,
    post,
    question,
    tool_result,
)
from tests.oracle.multimodal import all_logprobs, process, random_image

TOLERANCE = 5e-4 if EXACT else 0.5


def as_transformers(role, *parts):
    content = [
        {"type": "text", "text": part}
        if isinstance(part, str)
        else {"type": "image", "image": load_image(data_url(part))}
        for part in parts
    ]
    return {"role": role, "content": content}


@pytest.mark.parametrize("case", ["gemma4", "gemma4_unified", "qwen3_5"])
def test_every_interface_agrees_with_transformers_on_the_same_files(folder_of, case):
    turned = files.saved(random_image(190, 70, 2), "JPEG", exif=files.exif_of(6))
    parts = ["Compare", picture(1, 301, 173), "with", turned, "please"]
    folder = folder_of(case)
    processed = process(folder, [as_transformers("user", *parts)])
    prompt = processed["input_ids"][0].tolist()
    with Server(folder, "--kv-tokens", 4096, OMP_NUM_THREADS="1") as server:
        assert server.api.Tokenize(**chat(*parts)).ids == prompt
        made = server.decode(prompt=chat(*parts), max_tokens=8, logprobs=True, ignore_eos=False)
        everything = all_logprobs(folder, processed, made.tokens)[len(prompt) - 1 : -1]
        expected = everything[torch.arange(len(made.tokens)), made.tokens].tolist()
        assert made.logprobs == pytest.approx(expected, abs=TOLERANCE)

        scored = ask(server, CHAT, question(CHAT, *parts) | {"logprobs": True, "n": 2}).json()
        for choice in scored["choices"]:
            scores = [each["logprob"] for each in choice["logprobs"]["content"]]
            assert not EXACT or scores == pytest.approx(expected, abs=TOLERANCE)
        for path in PART_OF:
            text, length = answer_of(path, ask(server, path, question(path, *parts)))
            assert length == len(prompt) and (text == made.text or not EXACT)
        counted = post(server, MESSAGES + "/count_tokens", question(MESSAGES, *parts))
        assert counted.json() == {"input_tokens": len(prompt)}
        assert post(server, "/tokenize", question(CHAT, *parts)).json()["tokens"] == prompt


def history(role, *parts):
    turns = [("user", "Look"), ("assistant", ""), (role, *parts)]
    return [as_transformers(*turn) for turn in turns]


def test_a_tool_s_result_may_have_images(gemma, server):
    parts = ["It shows", picture(3, kind="WEBP"), picture(4, 50, 90, "GIF")]
    prompt = process(gemma, history("tool", *parts))["input_ids"][0].tolist()
    assert post(server, "/tokenize", tool_result(CHAT, *parts)).json()["tokens"] == prompt
    answers = {answer_of(path, ask(server, path, tool_result(path, *parts))) for path in PART_OF}
    assert {length for _, length in answers} == {len(prompt)} and (len(answers) == 1 or not EXACT)


def test_no_image_is_lost_to_a_template_that_leaves_it_out(gemma, tmp_path):
    template = tmp_path / "template"
    shown = (gemma / "chat_template.jinja").read_text()
    hides = "{% elif message.role == 'user' and not hide %}<|image|>"
    template.write_text(shown.replace("{% else %}<|image|>", hides))
    turns = [*history("tool", "It shows"), as_transformers("user", picture(3))]
    with Server(gemma, "--chat-template", template, "--kv-tokens", 1024) as server:
        moved = post(server, "/tokenize", tool_result(CHAT, "It shows", picture(3)))
        assert moved.json()["tokens"] == process(gemma, turns)["input_ids"][0].tolist()
        hidden = question(CHAT, picture(3)) | {"chat_template_kwargs": {"hide": True}}
        assert "1 images, but its template wrote a place for 0" in ask(server, CHAT, hidden).text


def test_a_caller_s_own_placeholders_are_not_images(server):
    plain = server.api.Tokenize(**chat(picture(5)))
    (image,) = plain.images
    placeholder, count = plain.ids[image.position], image.rows * image.columns
    spelled = server.api.Tokenize(**chat("<|image|>", picture(5), "<|image><|image|><image|>"))
    assert list(spelled.ids).count(placeholder) == count

    seen = server.decode(prompt=chat(picture(5)), max_tokens=2, logprobs=True)
    bare = server.decode(prompt=ids(plain.ids), max_tokens=2, logprobs=True)
    assert bare.last.usage.cached_tokens <= image.position and bare.logprobs != seen.logprobs


def test_tokens_may_come_with_their_images_but_not_their_word_for_them(server):
    def decode(data, shift=0):
        given = {
            "data": data,
            "position": image.position + shift,
            "digest": image.digest,
            "rows": 1,
        }
        prompt = {"tokens": {"ids": tokenized.ids, "images": [given]}}
        return server.decode(prompt=prompt, max_tokens=2, logprobs=True)

    tokenized = server.api.Tokenize(**chat(picture(6)))
    (image,) = tokenized.images
    seen = server.decode(prompt=chat(picture(6)), max_tokens=2, logprobs=True)
    assert decode(picture(6)).logprobs == pytest.approx(seen.logprobs, abs=TOLERANCE)
    assert decode(picture(7)).last.usage.cached_tokens <= image.position
    for shift, words in (1, "placeholders of its own"), (2**31, "past the prompt's end"):
        with refused("INVALID_ARGUMENT", words):
            decode(picture(6), shift)


def test_base64_is_taken_as_encoders_write_it(server):
    data = picture(8) + b"\0" * (1 - len(picture(8)) % 3 + 3)
    expected = answer_of(CHAT, ask(server, CHAT, question(CHAT, data)))
    lines, unpadded = base64.encodebytes(data).decode(), base64.b64encode(data).decode().rstrip("=")
    for url in f"data:image/jpeg;base64,{lines}", f"DATA:;name=a;base64,{unpadded}":
        part = {"type": "image_url", "image_url": url}
        assert answer_of(CHAT, ask(server, CHAT, question(CHAT, part)))[1] == expected[1]


def test_no_url_is_fetched_and_no_path_is_opened(server, tmp_path):
    path = tmp_path / "a.png"
    path.write_bytes(picture(9))
    with socket.create_server(("127.0.0.1", 0)) as listener:
        for url in f"http://127.0.0.1:{listener.getsockname()[1]}/a.png", str(path), path.as_uri():
            parts = {
                CHAT: {"type": "image_url", "image_url": {"url": url}},
                RESPONSES: {"type": "input_image", "image_url": url},
                MESSAGES: {"type": "image", "source": {"type": "url", "url": url}},
            }
            for api, part in parts.items():
                reply = ask(server, api, question(api, picture(9), part))
                assert reply.status_code == 400
                assert re.search("image 2: .*fetches no URL.*data:image/png;base64,", reply.text)
        listener.setblocking(False)
        with pytest.raises(BlockingIOError):
            listener.accept()


@pytest.mark.parametrize("path", PART_OF)
@pytest.mark.parametrize("stream", [False, True])
def test_a_damaged_image_gets_a_400_that_names_it(server, path, stream):
    cases = {
        picture(10)[:-500]: "the PNG file is damaged: it is cut short",
        picture(10, kind="JPEG")[:100]: "the JPEG file is damaged",
        b"%PDF-1.7": "it is not a PNG, JPEG, WebP or GIF file",
        b"": "its data is empty, or is not base64",
    }
    for data, words in cases.items():
        reply = ask(server, path, question(path, picture(10), "and", data) | {"stream": stream})
        assert reply.status_code == 400 and f"image 2: {words}" in reply.text
    server.wait_until_idle()
    assert server.metric("image_bytes") == 0


def test_a_small_file_that_claims_to_be_huge_is_refused_under_a_cap_on_memory(gemma):
    def kilobytes(kind):
        return int(re.search(rf"{kind}:\s*(\d+)", status.read_text())[1])

    with Server(gemma, "--kv-tokens", 1024) as server:
        status = Path(f"/proc/{server.process.pid}/status")
        assert ask(server, CHAT, question(CHAT, picture(11))).status_code == 200
        cap, peak = (kilobytes("VmSize") << 10) + (1 << 30), kilobytes("VmHWM")
        resource.prlimit(server.process.pid, resource.RLIMIT_AS, (cap, cap))
        for kind in "PNG", "JPEG", "WEBP", "GIF":
            reply = ask(server, CHAT, question(CHAT, files.claiming(kind, 50000)))
            assert reply.status_code == 400 and "image 1: it is 50000 by 50000" in reply.text
        assert kilobytes("VmHWM") < peak + (32 << 10)
        assert server.metric("images_decoded_total") == 1


def test_the_limits_on_count_and_bytes(server):
    dot, padded = picture(12, 1, 1), picture(12) + bytes(20 << 20)
    assert len(server.api.Tokenize(**chat(*[dot] * 512)).images) == 512
    with refused("INVALID_ARGUMENT", "there are 513 images, and a prompt may have 512"):
        server.decode(prompt=chat(*[dot] * 513))
    assert ask(server, CHAT, question(CHAT, padded)).status_code == 200
    assert server.decode(prompt=chat(padded, padded), max_tokens=1).tokens
    with refused("INVALID_ARGUMENT", "may have 48 MiB"):
        server.decode(prompt=chat(padded, padded, padded))
    wordy = ask(server, CHAT, question(CHAT, dot, "a" * (17 << 20)))
    assert wordy.status_code == 413 and "16 MiB, apart from images" in wordy.text


def test_only_users_and_tools_show_images(server):
    body = question(CHAT, picture(13))
    body["messages"][0]["role"] = "system"
    assert "only a user's or a tool's message may have images" in ask(server, CHAT, body).text


def test_the_options(gemma, server):
    assert server.api.ListModels().models[0].image_tokens == 70
    with Server(gemma, "--kv-tokens", 1024, "--image-tokens", 140) as finer:
        (image,) = finer.api.Tokenize(**chat(picture(14, 140, 100))).images
        assert (image.rows, image.columns) == (10, 14)
    with Server(gemma, "--kv-tokens", 1024, "--no-images") as blind:
        assert blind.api.ListModels().models[0].image_tokens == 0
        reply = ask(blind, CHAT, question(CHAT, picture(14)))
        assert reply.status_code == 400 and "takes no images" in reply.text
        assert ask(blind, CHAT, question(CHAT, "Hello")).status_code == 200


def test_sheaf_chat_takes_files(gemma, server, tmp_path):
    def talk(lines, *arguments):
        command = [BINARY, "chat", "--temperature", "0", "--max-tokens", "8", *map(str, arguments)]
        return subprocess.run(command, input=lines.encode(), capture_output=True, env=environment())

    path = tmp_path / "a b.png"
    path.write_bytes(picture(15))
    expected = server.decode(prompt=chat(picture(15), "What"), max_tokens=8, ignore_eos=False).text
    local = talk("What\n", gemma, "--image", path)
    remote = talk(f"/image {path}\nWhat\n", "--server", server.address)
    assert local.returncode == remote.returncode == 0
    assert not EXACT or local.stdout == remote.stdout == expected.encode() + b"\n"
    missing = talk("What\n", gemma, "--image", tmp_path / "none.png")
    assert missing.returncode == 1 and b"none.png" in missing.stderr


def test_large_images_take_turns_and_all_get_through(server):
    flat = files.saved(Image.new("1", (4200, 4100)))
    replies = in_parallel(lambda i: ask(server, CHAT, question(CHAT, flat + bytes(i)), 1), range(3))
    assert [reply.status_code for reply in replies] == [200] * 3

"""`sheaf chat`, `sheaf bench` over HTTP, and the clients that the manual shows."""

import json
import os
import pty
import re
import subprocess
import sys
import termios
from pathlib import Path

from tests.chat.toy import TAGGED, user
from tests.e2e.harness import BINARY, PATIENCE, Completion, environment, sheaf, wait_for

GREEDY = ["--temperature", "0", "--max-tokens", "40"]


def reply_to(server, messages):
    options = {"sampling": {"temperature": 0}, "max_tokens": 40}
    return Completion(server.api.Decode(prompt={"chat": {"messages": messages}}, **options)).text


def test_a_chat_keeps_its_conversation(server, toy):
    opening = [{"role": "system", "content": "Hm"}, *user("one")]
    first = reply_to(server, opening)
    second = reply_to(server, [*opening, {"role": "assistant", "content": first}, *user("two")])
    for target in ["--server", server.address], [toy, "--chat-template", TAGGED]:
        command = [BINARY, "chat", *target, "--system", "Hm", *GREEDY]
        lines = b"one\r\ntwo\n/clear\none\n"
        done = subprocess.run(
            command, input=lines, capture_output=True, env=environment(), check=True
        )
        assert done.stdout.decode() == f"{first}\n{second}\n{first}\n"
        assert done.stderr.count(b"tokens/s") == 3


def test_a_terminal_has_line_editing(server):
    screen, terminal = pty.openpty()
    command = [BINARY, "chat", "--server", server.address, "--max-tokens", "1"]
    ends = {"stdin": terminal, "stdout": terminal, "stderr": terminal}
    with subprocess.Popen(command, **ends, env=environment(TERM="xterm")) as chat:
        os.close(terminal)

        def read_until(pattern):
            shown = b""
            while not (found := re.search(pattern, shown, re.S)):
                shown += os.read(screen, 999)
            return found

        def press(keys):
            wait_for(lambda: not termios.tcgetattr(screen)[3] & termios.ICANON)
            os.write(screen, keys)

        try:
            press(b"abcdef\x01\x0bxy\n")  # to the line's start, and kill the rest
            length = int(read_until(rb"of (\d+) cached.*> ")[1])
            press(b"\x04")
            assert chat.wait(PATIENCE) == 0
        finally:
            chat.kill()
    os.close(screen)
    assert length == len(server.api.Tokenize(chat={"messages": user("xy")}).ids)


def test_a_bad_template_stops_the_start(toy, tmp_path):
    (tmp_path / "t").write_text("{% include 'x' %}")
    assert '"include"' in sheaf("chat", toy, "--chat-template", tmp_path / "t", code=1).stderr


def test_bench_over_http(server, toy):
    sizes = ["--streams", 2, "--prompt-tokens", 8, "--max-tokens", 20, "--json"]
    for target in ["--url", f"http://{server.http}/v1"], [toy, "--over-http", "--context", 64]:
        figures = json.loads(sheaf("bench", *target, *sizes).stdout)
        assert figures["model"] == "toy" and figures["generated_tokens"] == 8 * 20
    failed = sheaf("bench", "--url", f"http://{server.http}", "--model", "other", code=1)
    assert "HTTP 404" in failed.stderr


def test_the_manuals_clients_work(server, tmp_path):
    manual = Path("docs/api.md").read_text().replace("127.0.0.1:50051", server.address)
    blocks = re.findall(r"```(\w+)\n(.*?)```", manual, re.S)
    (tmp_path / "proto").symlink_to(Path("proto").absolute())
    tools = environment(PATH=f"{Path(sys.executable).parent}:{os.environ['PATH']}")
    outputs = []
    for kind, text in blocks:
        script = re.sub(r"^pip .*", "", text, flags=re.M)
        command = ["bash", "-e"] if kind == "sh" else [sys.executable]
        outputs.append(subprocess.check_output([*command, "-c", script], cwd=tmp_path, env=tools))
    assert b"finishReason" in outputs[0].replace(b"finish_reason", b"finishReason")
    assert blocks[-1][0] == "python" and outputs[-1].strip()

"""Stands in for a container: the host's /usr and given folders, with no toolchain or checkout."""

import re
import shlex
from pathlib import Path


def instruction(name):
    """The arguments of the Dockerfile's instruction with this name."""
    text = Path("deploy/Dockerfile").read_text().replace("\\\n", " ")
    return shlex.split(re.search(rf"^{name} (.*)", text, re.M)[1].strip("[]"))


def sandbox(mounts, variables, writable=()):
    """The start of a bwrap command. `mounts` has a source for each path inside the sandbox."""
    user, group = instruction("USER")[0].split(":")
    words = ["bwrap", "--unshare-user", "--uid", user, "--gid", group, "--cap-drop", "ALL"]
    words += ["--unshare-pid", "--as-pid-1", "--die-with-parent"]
    words += ["--proc", "/proc", "--dev", "/dev"]
    for path in "/usr", "/bin", "/lib", "/lib64":
        words += ["--ro-bind", path, path]
    for path, source in mounts.items():
        words += ["--bind" if path in writable else "--ro-bind", str(source), path]
    words += ["--remount-ro", "/", "--chdir", "/", "--clearenv"]
    for name, value in variables.items():
        words += ["--setenv", name, value]
    return words

"""What the tools' command lines share."""

import argparse
import os
import shutil
import signal
import sys
from pathlib import Path


def user_path(text: str) -> Path:
    """Relative to where the user stands, which `bazel run` leaves."""
    return Path(os.environ.get("BUILD_WORKING_DIRECTORY", ""), text).absolute()


def program(text: str) -> Path:
    path = Path(text).absolute()
    if not shutil.which(path):
        raise argparse.ArgumentTypeError(f"{text} is not a program")
    return path


def positive(text: str) -> int:
    if int(text) < 1:
        raise argparse.ArgumentTypeError(f"{text} is not positive")
    return int(text)


def serving_parser(description: str | None) -> argparse.ArgumentParser:
    """For a tool that starts a server. SIGTERM then unwinds the tool, which stops the server."""
    signal.signal(signal.SIGTERM, lambda *_: sys.exit("terminated"))
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("--sheaf", type=program, required=True, help="the sheaf program")
    parser.add_argument("--serve", default="", metavar="OPTIONS", help="for sheaf serve")
    return parser


def served_model_parser(description: str | None) -> argparse.ArgumentParser:
    parser = serving_parser(description)
    parser.add_argument("model", metavar="MODEL", help="as sheaf serve takes it")
    parser.add_argument("--shrink", type=positive, default=1, help="divides the work, for a CPU")
    return parser

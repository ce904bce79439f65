"""Types for the tools' command lines."""

import argparse
import os
import shutil
from pathlib import Path


def user_path(text: str) -> Path:
    """Relative to where the user stands, which `bazel run` leaves."""
    return Path(os.environ.get("BUILD_WORKING_DIRECTORY", ""), text).absolute()


def program(text: str) -> Path:
    path = Path(text).absolute()
    if not shutil.which(path):
        raise argparse.ArgumentTypeError(f"{text} is not a program")
    return path

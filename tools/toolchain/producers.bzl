"""The pinned Python with the packages of producers.txt, which only the tests of formats install."""

load(":commands.bzl", "install", "output_of")

_WRAPPER = """#!/bin/sh
export PYTHONPATH="$PWD":'{packages}' PYTHONNOUSERSITE=1 PYTHONDONTWRITEBYTECODE=1
exec '{python}' "$@"
"""

def _producers_impl(ctx):
    pins = Label("//tools/toolchain:producers.txt")
    ctx.watch(pins)
    python = install(ctx, "python") + "/bin/python"
    packages = ctx.path("packages")
    command = [python, "-m", "pip", "install", "--no-deps", "--target", packages, "-r", ctx.path(pins)]
    output_of(ctx, "Installing the producers' packages", command)
    ctx.file("python.sh", _WRAPPER.format(packages = packages, python = python))
    ctx.file("BUILD.bazel", 'exports_files(["python.sh"])\n')

producers = repository_rule(
    implementation = _producers_impl,
    environ = ["SHEAF_TOOLCHAIN_DIR", "XDG_CACHE_HOME"],
)

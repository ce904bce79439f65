"""The pinned Python with the PyPI packages of NAME.txt, which only the tests that use them install."""

load(":commands.bzl", "install", "output_of")

_WRAPPER = """#!/bin/sh
export PYTHONPATH="$PWD":'{packages}' PYTHONNOUSERSITE=1 PYTHONDONTWRITEBYTECODE=1
exec '{python}' "$@"
"""

def _python_with_packages_impl(ctx):
    pins = Label("//tools/toolchain:{}.txt".format(ctx.name))
    ctx.watch(pins)
    python = install(ctx, "python") + "/bin/python"
    packages = ctx.path("packages")
    command = [python, "-m", "pip", "install", "--no-deps", "--target", packages, "-r", ctx.path(pins)]
    output_of(ctx, "Installing the packages of " + pins.name, command)
    ctx.file("python.sh", _WRAPPER.format(packages = packages, python = python))
    ctx.file("BUILD.bazel", 'exports_files(["python.sh"])\n')

python_with_packages = repository_rule(
    implementation = _python_with_packages_impl,
    environ = ["SHEAF_TOOLCHAIN_DIR", "XDG_CACHE_HOME"],
)

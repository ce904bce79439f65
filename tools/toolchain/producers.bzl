"""The pinned Python with the packages of producers.txt, which only the tests of formats install."""

_WRAPPER = """#!/bin/sh
export PYTHONPATH="$PWD":'{packages}' PYTHONNOUSERSITE=1 PYTHONDONTWRITEBYTECODE=1
exec '{python}' "$@"
"""

def _run(ctx, command):
    result = ctx.execute(command, timeout = 3600)
    if result.return_code != 0:
        fail("Could not install the producers' packages:\n" + result.stderr)
    return result.stdout.strip()

def _producers_impl(ctx):
    pins = Label("//tools/toolchain:producers.txt")
    ctx.watch(pins)
    ctx.watch(Label("//tools/toolchain:python.txt"))
    ctx.report_progress("Installing the pinned packages")
    python = _run(ctx, [ctx.path(Label("//tools/toolchain:install")), "python"]) + "/bin/python"
    ctx.watch(python)
    packages = ctx.path("packages")
    _run(ctx, [python, "-m", "pip", "install", "--no-deps", "--target", packages, "-r", ctx.path(pins)])
    ctx.file("python.sh", _WRAPPER.format(packages = packages, python = python))
    ctx.file("BUILD.bazel", 'exports_files(["python.sh"])\n')

producers = repository_rule(
    implementation = _producers_impl,
    environ = ["SHEAF_TOOLCHAIN_DIR", "XDG_CACHE_HOME"],
)

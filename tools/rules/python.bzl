"""Tests and tools that run under the pinned Python."""

def _python_args(*args):
    return ["$(rootpath @python)"] + list(args)

def pytest(name, src = None, data = [], size = "medium", **kwargs):
    """Runs pytest on one file, by default `name`.py. Modules that it imports go in `data`."""
    src = src or name + ".py"
    native.sh_test(
        name = name,
        srcs = ["//tools/rules:exec.sh"],
        args = _python_args("-m pytest -p no:cacheprovider -q -ra", "$(rootpath {})".format(src)),
        data = data + [src, "@python"],
        size = size,
        **kwargs
    )

def python_tool(name, data = [], args = [], **kwargs):
    """Makes `name`.py a target for `bazel run`."""
    native.sh_binary(
        name = name,
        srcs = ["//tools/rules:exec.sh"],
        args = _python_args("$(rootpath {}.py)".format(name), *args),
        data = data + [name + ".py", "@python"],
        **kwargs
    )

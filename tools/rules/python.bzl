"""Tests and tools that run under the pinned Python."""

def _paths(*labels):
    return ["$(rootpath {})".format(label) for label in labels]

def pytest(name, src = None, also = [], python = "@python", under = [], data = [], size = "medium", **kwargs):
    """Runs pytest on `src`, by default `name`.py, and `also`. Modules that they import go in `data`.

    Python is started by the programs of `under`, each of which runs the rest of its command line.
    """
    srcs = [src or name + ".py"] + also
    native.sh_test(
        name = name,
        srcs = ["//tools/rules:exec.sh"],
        args = _paths(*(under + [python])) + ["-m pytest -p no:cacheprovider -q -ra"] + _paths(*srcs),
        data = data + srcs + under + [python],
        size = size,
        **kwargs
    )

def python_tool(name, python = "@python", data = [], args = [], **kwargs):
    """Makes `name`.py a target for `bazel run`."""
    native.sh_binary(
        name = name,
        srcs = ["//tools/rules:exec.sh"],
        args = _paths(python, name + ".py") + args,
        data = data + [name + ".py", python],
        **kwargs
    )

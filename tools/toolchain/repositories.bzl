"""External repositories, each a view of one pinned conda-forge environment.

Bazel fetches a repository only when a target needs it, so a CPU build never installs CUDA and
only tests install Python.
"""

load(":commands.bzl", "install")

def _environment_impl(ctx):
    ctx.file("prefix.bzl", "PREFIX = {}\n".format(repr(install(ctx, ctx.name))))
    ctx.symlink(Label("//tools/toolchain:{}.BUILD".format(ctx.attr.build or ctx.name)), "BUILD.bazel")

_environment = repository_rule(
    implementation = _environment_impl,
    attrs = {"build": attr.string(doc = "The stem of its BUILD file, by default its name.")},
    environ = ["SHEAF_TOOLCHAIN_DIR", "XDG_CACHE_HOME"],
)

def _gpu_impl(ctx):
    present = ctx.path("/dev/nvidiactl").exists
    ctx.file("BUILD.bazel")
    ctx.file("defs.bzl", "NEEDS_GPU = {}\n".format([] if present else ["@sheaf//tools/rules:unavailable"]))

_gpu = repository_rule(implementation = _gpu_impl, local = True)

def _stand_in_impl(ctx):
    ctx.file("./{}/BUILD.bazel".format(ctx.attr.path.rpartition("/")[0]))
    ctx.file(ctx.attr.path, ctx.attr.text)

# Bazel's built-in tools load three rule sets of which Sheaf needs nothing. A stand-in is the one
# file that they load, and saves the download.
_stand_in = repository_rule(
    implementation = _stand_in_impl,
    attrs = {"path": attr.string(), "text": attr.string()},
)

def _native(*rules):
    return "".join(["{0} = native.{0}\n".format(rule) for rule in rules])

def sheaf_repositories():
    """Declares every external repository that Sheaf uses."""
    _environment(name = "host")
    _environment(name = "cuda")
    _environment(name = "cupti")
    _environment(name = "memcheck")
    _environment(name = "python")
    _environment(name = "deploy", build = "programs")
    _environment(name = "kubernetes", build = "programs")
    _gpu(name = "gpu")
    _stand_in(
        name = "bazel_skylib",
        path = "bzl_library.bzl",
        text = "def bzl_library(name, **_):\n    native.filegroup(name = name)\n",
    )
    _stand_in(
        name = "rules_cc",
        path = "cc/defs.bzl",
        text = _native("cc_binary", "cc_library", "cc_toolchain", "cc_toolchain_suite"),
    )
    _stand_in(
        name = "rules_python",
        path = "python/defs.bzl",
        text = _native("py_binary", "py_library", "py_runtime", "py_test"),
    )

"""xgrammar, which `build_xgrammar` compiles from its source package."""

load(":commands.bzl", "output_of")

_BUILD = """
exports_files(["LICENSE", "NOTICE"])

cc_library(
    name = "xgrammar",
    srcs = ["libxgrammar.a"],
    hdrs = glob(["include/**"]),
    includes = ["include"],
    linkopts = ["-lstdc++"],
    visibility = ["//visibility:public"],
)
"""

def _xgrammar_impl(ctx):
    script = Label("//tools/toolchain:build_xgrammar")
    ctx.watch(script)
    ctx.watch(Label("//tools/toolchain:xgrammar.txt"))
    prefix = output_of(ctx, "Building xgrammar", [ctx.path(script)])
    ctx.watch(prefix + "/.complete")
    for name in ["include", "libxgrammar.a", "LICENSE", "NOTICE"]:
        ctx.symlink(prefix + "/" + name, name)
    ctx.file("BUILD.bazel", _BUILD)

xgrammar = repository_rule(
    implementation = _xgrammar_impl,
    environ = ["SHEAF_TOOLCHAIN_DIR", "XDG_CACHE_HOME"],
)

"""xgrammar, which `build_xgrammar` compiles from its source package."""

_BUILD = """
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
    ctx.report_progress("Building xgrammar")
    built = ctx.execute([ctx.path(script)], timeout = 3600)
    if built.return_code != 0:
        fail("Could not build xgrammar:\n" + built.stderr)
    prefix = built.stdout.strip()
    ctx.watch(prefix + "/.complete")
    ctx.symlink(prefix + "/include", "include")
    ctx.symlink(prefix + "/libxgrammar.a", "libxgrammar.a")
    ctx.file("BUILD.bazel", _BUILD)

xgrammar = repository_rule(
    implementation = _xgrammar_impl,
    environ = ["SHEAF_TOOLCHAIN_DIR", "XDG_CACHE_HOME"],
)

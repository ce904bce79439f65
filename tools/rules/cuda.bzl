"""CUDA C++ libraries, compiled by the pinned nvcc."""

load("@host//:prefix.bzl", "PREFIX")

_HOPPER = "-gencode=arch=compute_90a,code=sm_90a"

# Hopper has code of its own, and all other cards run what is compiled for compute_80. By default
# that is assembled only as sm_80, which Ada runs too, and Blackwell's driver assembles the PTX.
_ARCHITECTURES = select({
    "//tools/rules:hopper_cuda": [_HOPPER],
    "//tools/rules:portable_cuda": ["-gencode=arch=compute_80,code=sm_90"],
    "//tools/rules:release_cuda": [
        _HOPPER,
        "-gencode=arch=compute_80,code=[sm_80,sm_89,sm_100,sm_120,compute_80]",
    ],
    "//conditions:default": [
        _HOPPER,
        "-gencode=arch=compute_80,code=[sm_80,compute_80]",
    ],
})

_EFFORT = select({
    "//tools/rules:unoptimized_cuda": ["--Ofast-compile=max", "--compress-mode=speed"],
    "//conditions:default": ["--compress-mode=size"],
})

_FLAGS = [
    "-std=c++20",
    "-O3",
    "--Werror=all-warnings",
    "--compiler-bindir=" + PREFIX + "/bin/x86_64-conda-linux-gnu-g++",
    "--compiler-options=-fPIC,-Wall,-Werror",
    "-I.",
]

NEEDS_CUDA = select({
    "//tools/rules:without_cuda": ["//tools/rules:unavailable"],
    "//conditions:default": [],
})

# For a test on the GPU. It runs alone, since Sheaf takes all of the card's free memory.
GPU_TAGS = ["exclusive", "gpu", "no-sandbox"]

def _cuda_objects_impl(ctx):
    headers = depset(
        ctx.files.hdrs,
        transitive = [dep[CcInfo].compilation_context.headers for dep in ctx.attr.deps],
    )
    objects = []
    for source in ctx.files.srcs:
        compiled = ctx.actions.declare_file("_{}/{}.o".format(ctx.label.name, source.basename))
        ctx.actions.run(
            executable = ctx.executable._nvcc,
            arguments = _FLAGS + ctx.attr.flags + ["-c", source.path, "-o", compiled.path],
            inputs = depset([source], transitive = [headers]),
            outputs = [compiled],
            mnemonic = "Nvcc",
            progress_message = "Compiling " + source.short_path,
            use_default_shell_env = True,
        )
        objects.append(compiled)
    return [DefaultInfo(files = depset(objects))]

_cuda_objects = rule(
    implementation = _cuda_objects_impl,
    attrs = {
        "deps": attr.label_list(providers = [CcInfo]),
        "flags": attr.string_list(),
        "hdrs": attr.label_list(allow_files = True),
        "srcs": attr.label_list(allow_files = [".cu"]),
        "_nvcc": attr.label(default = "@cuda//:nvcc", executable = True, cfg = "exec"),
    },
)

def cuda_library(name, srcs, hdrs = [], deps = [], flags = [], **kwargs):
    """A library of .cu files and their private headers. --config=cpu leaves it out."""
    _cuda_objects(
        name = name + "_objects",
        flags = _ARCHITECTURES + _EFFORT + flags,
        testonly = kwargs.get("testonly"),
        srcs = srcs,
        hdrs = hdrs,
        deps = deps,
        target_compatible_with = NEEDS_CUDA,
    )
    native.cc_library(
        name = name,
        srcs = [name + "_objects"],
        deps = deps + ["@cuda//:runtime"],
        linkstatic = True,
        target_compatible_with = NEEDS_CUDA,
        **kwargs
    )

load(":prefix.bzl", "PREFIX")

package(default_visibility = ["//visibility:public"])

LIBRARIES = PREFIX + "/targets/x86_64-linux/lib"

# The runtime is linked statically. The rpaths are where cuBLASLt and NCCL are found when needed.
cc_library(
    name = "runtime",
    linkopts = [
        LIBRARIES + "/libcudart_static.a",
        "-Wl,-rpath," + LIBRARIES,
        "-Wl,-rpath," + PREFIX + "/lib",
        "-lstdc++",
        "-ldl",
        "-lrt",
    ],
)

# cuBLASLt, for tools that link it. Sheaf itself opens it only when needed.
cc_library(
    name = "blas",
    linkopts = [LIBRARIES + "/libcublasLt.so"],
)

genrule(
    name = "prefix",
    outs = ["prefix.txt"],
    cmd = "echo '{}' >$@".format(PREFIX),
)

genrule(
    name = "nvcc",
    outs = ["nvcc.sh"],
    cmd = """printf '#!/bin/sh\\nexec "%s" "$$@"\\n' '{}/bin/nvcc' >$@""".format(PREFIX),
    executable = True,
)

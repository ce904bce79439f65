load(":prefix.bzl", "PREFIX")

package(default_visibility = ["//visibility:public"])

cc_library(
    name = "cupti",
    linkopts = [
        PREFIX + "/targets/x86_64-linux/lib/libcupti.so",
        "-Wl,-rpath," + PREFIX + "/targets/x86_64-linux/lib",
    ],
)

"""C17 targets, built with the project's warnings."""

_COPTS = [
    "-std=c17",
    "-D_GNU_SOURCE",
    "-fopenmp",
    "-Wall",
    "-Wextra",
    "-Wshadow",
    "-Wstrict-prototypes",
    "-Wmissing-prototypes",
    "-Wformat=2",
    "-Werror",
]

def c_library(name, copts = [], **kwargs):
    native.cc_library(name = name, copts = _COPTS + copts, **kwargs)

def c_binary(name, copts = [], **kwargs):
    native.cc_binary(name = name, copts = _COPTS + copts, **kwargs)

def c_test(name, srcs = None, deps = [], size = "small", **kwargs):
    """A cmocka test, by default of the one file `name`.c."""
    native.cc_test(
        name = name,
        srcs = srcs or [name + ".c"],
        copts = _COPTS,
        size = size,
        deps = deps + ["//tests/support:check"],
        **kwargs
    )

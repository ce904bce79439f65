load("@bazel_tools//tools/cpp:unix_cc_toolchain_config.bzl", "cc_toolchain_config")
load(":prefix.bzl", "PREFIX")

package(default_visibility = ["//visibility:public"])

TOOLS = PREFIX + "/bin/x86_64-conda-linux-gnu-"

cc_toolchain_config(
    name = "config",
    abi_libc_version = "2.28",
    abi_version = "gcc",
    compile_flags = [
        "-g1",
        "-fPIC",
        "-fstack-protector-strong",
        "-isystem" + PREFIX + "/include",
    ],
    compiler = "gcc",
    cpu = "k8",
    cxx_builtin_include_directories = [PREFIX],
    host_system_name = "linux",
    link_flags = [
        "-L" + PREFIX + "/lib",
        "-Wl,-rpath," + PREFIX + "/lib",
        "-Wl,--enable-new-dtags,--as-needed,-z,relro,-z,now",
    ],
    link_libs = [
        "-lm",
        "-pthread",
    ],
    opt_compile_flags = ["-O2"],
    supports_start_end_lib = False,
    target_libc = "glibc",
    target_system_name = "linux",
    tool_paths = {
        tool: TOOLS + tool
        for tool in [
            "ar",
            "cpp",
            "gcc",
            "gcov",
            "ld",
            "nm",
            "objcopy",
            "objdump",
            "strip",
        ]
    } | {"llvm-cov": TOOLS + "gcov"},
    toolchain_identifier = "conda-gcc",
)

filegroup(name = "nothing")

cc_toolchain(
    name = "gcc",
    all_files = ":nothing",
    compiler_files = ":nothing",
    dwp_files = ":nothing",
    linker_files = ":nothing",
    objcopy_files = ":nothing",
    strip_files = ":nothing",
    toolchain_config = ":config",
)

toolchain(
    name = "toolchain",
    toolchain = ":gcc",
    toolchain_type = "@bazel_tools//tools/cpp:toolchain_type",
)

[
    cc_library(
        name = name,
        linkopts = linkopts.split(" "),
    )
    for name, linkopts in {
        "cmocka": "-lcmocka",
        "crypto": "-lcrypto",
        "curl": "-lcurl",
        "edit": "-ledit",
        "event": "-levent -levent_pthreads -levent_core",
        "event_openssl": "-levent_openssl -lssl -lcrypto",
        "deflate": "-ldeflate",
        "exif": "-lexif",
        "gif": "-lgif",
        "grpc": "-lgrpc -lgpr",
        "hiredis": "-lhiredis",
        "jansson": "-ljansson",
        "jpeg": "-ljpeg",
        "openmp": "-lgomp",
        "pcre2": "-lpcre2-8",
        "png": "-lpng16",
        "protobuf_c": "-lprotobuf-c",
        "utf8proc": "-lutf8proc",
        "webp": "-lwebpdemux -lwebp",
        "xxhash": "-lxxhash",
    }.items()
]

workspace(name = "sheaf")

load("//tools/toolchain:repositories.bzl", "sheaf_repositories")

sheaf_repositories()

register_toolchains("@host//:toolchain")

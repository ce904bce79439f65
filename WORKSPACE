workspace(name = "sheaf")

load("//tools/toolchain:producers.bzl", "producers")
load("//tools/toolchain:repositories.bzl", "sheaf_repositories")

sheaf_repositories()

producers(name = "producers")

register_toolchains("@host//:toolchain")

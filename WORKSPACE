workspace(name = "sheaf")

load("//tools/toolchain:producers.bzl", "producers")
load("//tools/toolchain:repositories.bzl", "sheaf_repositories")
load("//tools/toolchain:xgrammar.bzl", "xgrammar")

sheaf_repositories()

producers(name = "producers")

xgrammar(name = "xgrammar")

register_toolchains("@host//:toolchain")

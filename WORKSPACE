workspace(name = "sheaf")

load("//tools/toolchain:pypi.bzl", "python_with_packages")
load("//tools/toolchain:repositories.bzl", "sheaf_repositories")

sheaf_repositories()

python_with_packages(name = "clients")

python_with_packages(name = "drafters")

python_with_packages(name = "producers")

python_with_packages(name = "jsonschema")

python_with_packages(name = "tiktoken")

register_toolchains("@host//:toolchain")

load(":prefix.bzl", "PREFIX")

# Runs a program under compute-sanitizer, and fails on any bad access.
genrule(
    name = "memcheck",
    outs = ["memcheck.sh"],
    cmd = """cat >$@ <<'EOF'
#!/bin/sh
exec '{}/bin/compute-sanitizer' --tool memcheck --error-exitcode 1 "$$@"
EOF""".format(PREFIX),
    executable = True,
    visibility = ["//visibility:public"],
)

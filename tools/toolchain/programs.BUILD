load(":prefix.bzl", "PREFIX")

# Runs a command with the environment's programs on the PATH.
genrule(
    name = "run",
    outs = ["run.sh"],
    cmd = """cat >$@ <<'EOF'
#!/bin/sh
PATH='{}/bin':"$$PATH" exec "$$@"
EOF""".format(PREFIX),
    executable = True,
    visibility = ["//visibility:public"],
)

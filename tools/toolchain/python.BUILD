load(":prefix.bzl", "PREFIX")

package(default_visibility = ["//visibility:public"])

# Runs the pinned Python, with its programs on the PATH and the current folder importable.
genrule(
    name = "python",
    outs = ["python.sh"],
    cmd = """cat >$@ <<'EOF'
#!/bin/sh
export PATH='{}/bin':"$$PATH" PYTHONPATH="$$PWD" PYTHONNOUSERSITE=1 PYTHONDONTWRITEBYTECODE=1
exec python "$$@"
EOF""".format(PREFIX),
    executable = True,
)

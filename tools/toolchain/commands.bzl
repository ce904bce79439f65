"""Commands that repository rules run."""

def output_of(ctx, doing, command):
    """Runs a command, which may take an hour, and returns what it prints.

    Args:
      ctx: the repository's context.
      doing: what the command does, for the progress line and for a failure.
      command: its words.

    Returns:
      Its standard output, stripped.
    """
    ctx.report_progress(doing)
    result = ctx.execute(command, timeout = 3600)
    if result.return_code != 0:
        fail("{} failed:\n{}".format(doing, result.stderr))
    return result.stdout.strip()

def install(ctx, name):
    """Installs a pinned conda-forge environment.

    Args:
      ctx: the repository's context.
      name: the stem of the file of its pins.

    Returns:
      Its folder.
    """
    ctx.watch(Label("//tools/toolchain:{}.txt".format(name)))
    script = ctx.path(Label("//tools/toolchain:install"))
    prefix = output_of(ctx, "Installing the {} toolchain".format(name), [script, name])
    ctx.watch(prefix + "/.complete")
    return prefix

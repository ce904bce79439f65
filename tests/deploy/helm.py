"""Runs Helm on the chart."""

import json
import subprocess
from pathlib import Path

import yaml

CHART = Path("deploy/chart")
CPU_PROFILE = ["--values", CHART / "cpu.yaml"]
MONITORING = {"podMonitor": True, "alerts": True, "dashboard": True, "labels": {"team": "ml"}}


def run(*command, given=None, fails=False):
    """Its output, or its errors if it is meant to fail."""
    done = subprocess.run(list(map(str, command)), input=given, capture_output=True, text=True)
    assert bool(done.returncode) == fails, done.stdout + done.stderr
    return done.stderr if fails else done.stdout


def helm(*words, values, fails=False):
    return run("helm", *words, CHART, "--values", "-", given=json.dumps(values), fails=fails)


def render(*options, **values):
    """The objects of a release called `sheaf`, by KIND/NAME."""
    text = helm("template", "sheaf", *options, values={"model": "owner/model", **values})
    objects = filter(None, yaml.safe_load_all(text))
    return {f"{each['kind']}/{each['metadata']['name']}": each for each in objects}

import json
import subprocess

import yaml

from harness.cluster import ROOT
from tests.support.docs import code_blocks

CHART = ROOT / "chart"
EXAMPLE, SEVERAL_GPUS = code_blocks("kubernetes.md", "yaml")


def output(*command, **options):
    return subprocess.check_output(list(map(str, command)), text=True, **options).strip()


def set_flags(settings):
    """Helm's flags for a mapping of dotted paths to values."""
    return [f"--set-json={path}={json.dumps(value)}" for path, value in settings.items()]


def template(settings):
    """Renders the manual's example, with these settings changed."""
    command = ["helm", "template", "pool", CHART, "--values=-", *set_flags(settings)]
    return subprocess.run(command, input=EXAMPLE, capture_output=True, text=True)


def render(settings):
    result = template(settings)
    assert result.returncode == 0, result.stderr
    return {(o["kind"], o["metadata"]["name"]): o for o in yaml.safe_load_all(result.stdout)}

import ast
import subprocess
import sys
import tomllib

import pytest

from harness.cluster import ROOT

ALLOWED = {
    "kernels": {"headrace_kernels"},
    "queue": {"headrace_queue"},
    "gateway": {"headrace_gateway", "headrace_queue"},
    "workers": {"headrace_workers", "headrace_queue", "headrace_kernels"},
}


def imported_by(folder):
    for path in (ROOT / folder).rglob("*.py"):
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.ImportFrom):
                yield node.module.partition(".")[0]
            elif isinstance(node, ast.Import):
                yield from (alias.name.partition(".")[0] for alias in node.names)


@pytest.mark.parametrize("folder", ALLOWED)
def test_imports_point_one_way(folder):
    assert {name for name in imported_by(folder) if name.startswith("headrace")} <= ALLOWED[folder]


def test_the_gateway_needs_none_of_a_workers_packages():
    code = "import sys, headrace.cli, headrace.status, headrace_gateway.server; print(*sys.modules)"
    loaded = set(subprocess.check_output([sys.executable, "-c", code], text=True).split())
    assert not loaded & {
        "torch",
        "numpy",
        "transformers",
        "tokenizers",
        "huggingface_hub",
        "psutil",
    }


def test_the_gateways_group_is_part_of_the_whole():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())
    assert set(project["dependency-groups"]["gateway"]) < set(project["project"]["dependencies"])

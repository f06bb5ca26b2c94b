"""The test suite's own promises."""

import ast
import subprocess
import sys
from pathlib import Path

import pytest

TESTS = Path(__file__).parent
WITHOUT_TORCH = "config", "data/sources/test_readers.py", "metrics"


@pytest.mark.full
def test_settings_readers_and_metrics_are_tested_without_torch(tmp_path):
    script = "import sys, pytest; sys.exit(pytest.main() or ('torch was imported' if 'torch' in sys.modules else 0))"
    options = ["--exitfirst", "--quiet", f"--basetemp={tmp_path}", "-p", "no:cacheprovider"]
    command = [sys.executable, "-c", script, *options, *(TESTS / path for path in WITHOUT_TORCH)]
    result = subprocess.run(command, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout[-3000:] + result.stderr


def imported_by(file):
    for node in ast.walk(ast.parse(file.read_text())):
        if isinstance(node, ast.ImportFrom):
            yield node.module
        elif isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)


def test_no_test_file_is_imported():
    found = [(file.name, name) for file in TESTS.rglob("*.py") for name in imported_by(file)]
    assert [(file, name) for file, name in found if name.startswith("test_")] == []


@pytest.mark.full
def test_each_test_is_in_one_shard():
    def collected(*options):
        command = [sys.executable, "-m", "pytest", "--collect-only", "--verbosity=-1", "-p", "no:cacheprovider"]
        lines = subprocess.check_output([*command, *options, TESTS / "config/test_scripts.py"], text=True).splitlines()
        return [line for line in lines if "::" in line]

    first, second = collected("--shard=1/2"), collected("--shard=2/2")
    assert first
    assert second
    assert sorted(first + second) == sorted(collected())

"""Triton's kernels compile for every generation of cards, and hold their values in registers."""

import json
import os
import subprocess
import sys

import pytest
from factors import tiers


@pytest.mark.long
@pytest.mark.parametrize("capability", tiers(quick=[75], full=[80, 86, 89, 90]))
def test_no_kernel_spills(capability, tmp_path):
    pytest.importorskip("triton")
    import compile_kernels

    command = [sys.executable, compile_kernels.__file__, str(capability)]
    done = subprocess.run(command, env=os.environ | {"TRITON_CACHE_DIR": str(tmp_path)}, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    kernels = json.loads(done.stdout.splitlines()[-1])
    assert len(kernels) == 2 * len(compile_kernels.CASES)
    assert [kernel for kernel in kernels if kernel["spilled"] or kernel["shared"] > 48 * 1024] == []

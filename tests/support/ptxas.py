"""NVIDIA's assembler, which tells what a kernel would need on a GPU."""

import re
import subprocess
import tempfile
from importlib import metadata
from pathlib import Path


def assemble(ptx):
    """What ptxas reports."""
    ptxas = next(each.locate() for each in metadata.files("nvidia-cuda-nvcc") if each.name == "ptxas")
    architecture = re.search(rb"\.target (\w+)", ptx)[1].decode()
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "k.ptx").write_bytes(ptx)
        command = [ptxas, "-v", f"-arch={architecture}", "k.ptx", "-o", "k.cubin"]
        result = subprocess.run(command, capture_output=True, text=True, cwd=folder)
    assert result.returncode == 0, result.stderr
    return result.stderr


def assert_no_waste(ptx):
    """Nothing is spilled, and the assembler has not had to make asynchronous products wait for one another."""
    report = assemble(ptx)
    assert set(re.findall(r"(\d+) bytes (?:spill|stack)", report)) == {"0"} and "Performance Loss" not in report, report

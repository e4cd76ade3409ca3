import json
import os
import shutil
import subprocess
import sys
from dataclasses import replace

import numpy as np
import pytest
from from_c import run_c
from helpers import ROOT, cli, python

import tilewright as tw
from tilewright.backends import conformance
from tilewright.backends.cpu import CpuBackend
from tilewright.ir.reference import agrees, expectation
from tilewright.ir.samples import sample_inputs
from tilewright.ir.spec import parse_spec


def installed(example, folder):
    """The environment of a process for which pip has installed an example."""
    source = shutil.copytree(ROOT / "examples" / example, folder / "source")
    options = ["--quiet", "--no-deps", "--no-index", "--no-build-isolation", "--target", folder / "site"]
    subprocess.run([sys.executable, "-m", "pip", "install", *options, source], check=True)
    return os.environ | {"PYTHONPATH": str(folder / "site"), "XDG_CACHE_HOME": str(folder)}


@pytest.mark.thorough
def test_the_cpu_backend_conforms():
    assert len(conformance.check("host", samples=0)) == len(conformance.SPECS)


def test_the_suite_finds_a_wrong_kernel_and_a_wrong_workspace(monkeypatch):
    compile_ = CpuBackend.compile
    monkeypatch.setattr(CpuBackend, "compile", lambda self, x, *rest: compile_(self, x.bare, *rest))
    with pytest.raises(conformance.ConformanceError, match="differ from the reference"):
        conformance.check("host", ["matmul:8x8x8:relu"])
    monkeypatch.setattr(CpuBackend, "compile", lambda *given: replace(compile_(*given), workspace_bytes=7))
    with pytest.raises(conformance.ConformanceError, match="workspace"):
        conformance.check("host", ["matmul:8x8x8"], run=False)


@pytest.mark.thorough
def test_a_description_alone_gives_risc_v_code_that_runs(tool, tmp_path):
    specs = ["matmul:19x37x45:bias:gelu", "matmul:9x20x33:int8", "softmax:5x70", "matmul:300x64x200"]
    script = f"""
import tilewright as tw
from tilewright.backends import conformance
conformance.check("riscv64-rvv", conformance.SPECS[10:11], samples=1, run=False)
for number, spec in enumerate({specs}):
    tw.compile(spec, target="riscv64-rvv", threads=2).export(f"k{{number}}")
"""
    python(script, env=installed("riscv", tmp_path), cwd=tmp_path)
    for number, workload in enumerate(map(parse_spec, specs)):
        inputs, out = sample_inputs(workload), workload.output
        arrays = "".join(
            f"static unsigned char {x}[] = {{{str(list(y.tobytes()))[1:-1]}}};\n" for x, y in inputs.items()
        )
        body = f"""{arrays}static char out[{out.nbytes}], workspace[K{number}_WORKSPACE_BYTES + 1];
            if (k{number}({"".join(f"(void *){name}, " for name in inputs)}(void *)out, workspace)) return 1;
            fwrite(out, sizeof out, 1, stdout);""".replace("static", "static __attribute__((aligned(8)))")
        printed = run_c(tool, tmp_path, body, [f"k{number}"], "riscv64", "rv64,v=true,vlen=128,vext_spec=v1.0")
        assert agrees(np.frombuffer(printed, out.dtype.numpy).reshape(out.shape), expectation(workload, inputs)).all()


@pytest.mark.thorough
def test_the_opencl_example_is_found_tuned_and_deployed(library, tool, tmp_path):
    library("pyopencl"), tool("clinfo")
    environment, flags = installed("opencl", tmp_path), ["--target", "opencl", "--format", "json"]
    result = cli("tune", "matmul:30x32x20", "softmax:4x4", "--trials", 3, *flags, env=environment)
    assert "skipped (1x): OpenCL only has plain f32 products" in result.stderr
    assert set(json.loads(result.stdout)[0]["schedule"]) == {"rows", "columns", "unroll", "group"}
    assert list(tw.Database().trials()["status"]) == ["ok"] * 3
    script = """
import numpy as np, tilewright as tw
from tilewright.backends import conformance
assert conformance.check("opencl", samples=0) == ["matmul:64x64x64", "matmul:1x1x1"]
a, b = np.random.rand(30, 20).astype("f"), np.random.rand(20, 32).astype("f")
assert np.allclose(tw.compile("matmul:30x32x20", target="opencl", strict=True)(a, b), a @ b)
"""
    python(script, env=environment)
    assert "matmul:30x32x20" in cli("best").stdout  # The database stays readable without the plug-in.


def test_a_broken_plug_in_is_named_and_leaves_other_targets_alone(tmp_path):
    (tmp_path / "broken-1.dist-info").mkdir()
    (tmp_path / "broken-1.dist-info/METADATA").write_text("Name: broken\nVersion: 1\n")
    (tmp_path / "broken-1.dist-info/entry_points.txt").write_text("[tilewright.targets]\nodd = missing_module:TARGET\n")
    environment = os.environ | {"PYTHONPATH": str(tmp_path)}
    cli("compile", "softmax:2x2", "--target", "x86_64-v3", "-o", tmp_path / "k", env=environment)
    assert "missing_module:TARGET" in cli("tune", "softmax:2x2", "--target", "odd", env=environment, status=2).stderr

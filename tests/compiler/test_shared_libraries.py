import ctypes
import os
import subprocess

import numpy as np
import pytest
from from_c import HOST, call_from_c, run_c
from helpers import cli

import tilewright as tw
from tilewright.ir.reference import agrees, expectation
from tilewright.ir.samples import sample_inputs
from tilewright.ir.spec import parse_spec

LAYER = parse_spec("matmul:37x70x45:const:bias:gelu")


def export_layer(path, **options):
    given = sample_inputs(LAYER)
    return tw.export(str(LAYER), path, constants={"b": given["b"], "bias": given["bias"]}, threads=2, **options)


def write_main(folder):
    body = call_from_c(folder, "layer", [sample_inputs(LAYER)["a"]], [np.empty((37, 70), np.float32)])
    (folder / "main.c").write_text(f'#include <stdio.h>\n#include <stdlib.h>\n#include "layer.h"\nint main() {body}')


def is_right(printed):
    return agrees(np.frombuffer(printed, np.float32).reshape(37, 70), expectation(LAYER, sample_inputs(LAYER))).all()


def test_a_shared_library_needs_no_toolchain_and_exports_only_its_two_functions(tool, tmp_path, monkeypatch):
    nm, strip = tool("nm"), tool("strip")
    monkeypatch.setenv("PATH", str(tmp_path))
    library, header = export_layer(tmp_path / "layer", emit="shared")
    assert (library.name, header.name) == ("layer.so", "layer.h")
    assert subprocess.check_output([nm, "-D", "--defined-only", library]).split()[2::3] == [
        b"layer",
        b"layer_supported",
    ]
    subprocess.run([strip, library], check=True)
    arrays = sample_inputs(LAYER)["a"], np.empty((37, 70), np.float32), np.empty(1 << 20, np.uint8)
    assert ctypes.CDLL(library).layer(*(ctypes.c_void_p(x.ctypes.data) for x in arrays)) == 0
    assert is_right(arrays[1].tobytes())


@pytest.mark.thorough
def test_a_shared_library_for_the_other_architecture_links_and_runs(tool, tmp_path):
    other, target = ("x86_64", "x86_64-v3") if HOST == "aarch64" else ("aarch64", "aarch64-neoverse-v1")
    export_layer(tmp_path / "layer", emit="shared", target=target)
    write_main(tmp_path)
    subprocess.run([tool(f"{other}-linux-gnu-gcc"), "main.c", "./layer.so", "-o", "main"], cwd=tmp_path, check=True)
    emulated = [tool(f"qemu-{other}"), "-cpu", "max", "-L", f"/usr/{other}-linux-gnu", "./main"]
    assert is_right(subprocess.check_output(emulated, cwd=tmp_path))


@pytest.mark.thorough
def test_an_export_for_several_targets_runs_on_each_and_is_refused_by_an_older_processor(tool, tmp_path):
    arguments = []
    for name in ("b", "bias"):
        np.save(tmp_path / f"{name}.npy", sample_inputs(LAYER)[name])
        arguments += ["--constant", f"{name}={tmp_path / name}.npy"]
    targets = [word for level in (3, 2, 4) for word in ("--target", f"x86_64-v{level}")]
    cli("compile", LAYER, "-o", tmp_path / "layer", "--threads", 2, *targets, *arguments)
    body = call_from_c(tmp_path, "layer", [sample_inputs(LAYER)["a"]], [np.empty((37, 70), np.float32)])
    fused, unfused = (run_c(tool, tmp_path, body, ["layer"], "x86_64", cpu) for cpu in ("Haswell", "Nehalem"))
    assert is_right(fused) and is_right(unfused)
    assert fused != unfused, "only the better target has a fused multiply-add"
    refused = 'static float x[9999]; printf("%d %d", layer_supported(), layer(x, x + 5000, x));'
    assert run_c(tool, tmp_path, refused, ["layer"], "x86_64", "core2duo") == b"0 -1"


def test_a_model_for_several_targets_holds_the_constants_that_they_pack_alike_once(tmp_path):
    table = np.random.default_rng(0).random((300, 300), np.float32)
    levels = ["x86_64-v2", "x86_64-v3"] if HOST == "x86_64" else ["aarch64-generic", "aarch64-neoverse-n1"]
    library, _ = tw.export(lambda x: x * table, tmp_path / "net", inputs=(table,), target=levels, emit="shared")
    assert library.read_bytes().count(table.tobytes()) == 1
    arrays = table, np.empty_like(table), np.empty(1 << 20, np.uint8)
    assert ctypes.CDLL(library).net(*(ctypes.c_void_p(x.ctypes.data) for x in arrays)) == 0
    assert (arrays[1] == table * table).all()


def test_two_architectures_in_one_export_are_refused(tmp_path):
    with pytest.raises(tw.Error, match="export each on its own"):
        tw.export("matmul:8x8x8", tmp_path / "out" / "k", target=["x86_64-v3", "aarch64-generic"])
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize("emit", ["obj", "shared"])
@pytest.mark.thorough
def test_cmake_and_pkg_config_find_an_export_that_was_moved(tool, tmp_path, emit):
    export_layer(tmp_path / "first" / "layer", emit=emit)
    moved = (tmp_path / "first").rename(tmp_path / "moved")
    write_main(tmp_path)
    environment = os.environ | {"PKG_CONFIG_PATH": str(moved)}
    flags = subprocess.check_output([tool("pkg-config"), "--cflags", "--libs", "layer"], env=environment).split()
    subprocess.run([tool("cc"), "main.c", *flags, "-o", "main"], cwd=tmp_path, check=True)
    (tmp_path / "CMakeLists.txt").write_text(
        "cmake_minimum_required(VERSION 3.13)\nproject(app C)\nfind_package(layer REQUIRED)\n"
        "add_executable(main main.c)\ntarget_link_libraries(main layer::layer)\n"
    )
    for step in (["-S", ".", "-B", "build", f"-DCMAKE_PREFIX_PATH={moved}"], ["--build", "build"]):
        subprocess.run([tool("cmake"), *step], cwd=tmp_path, check=True)
    for program in ("./main", "build/main"):
        assert is_right(subprocess.check_output([program], cwd=tmp_path))

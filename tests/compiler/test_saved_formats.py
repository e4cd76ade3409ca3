"""Files of every format that a release has written still load. Run this file to add those of a new format."""

import gzip
import os
import sys
import tempfile
from pathlib import Path

import numpy as np
import pytest

import tilewright as tw
from tilewright.compiler.model_file import FORMAT, read_file

FOLDER = Path(__file__).with_name("saved")
ARCHITECTURES = ("x86_64", "aarch64")
TABLE = np.arange(160, dtype="f").reshape(10, 16) / 64
WEIGHTS = np.arange(256, dtype="f").reshape(16, 16) % 7 - 3

each_format = pytest.mark.parametrize("version", range(1, FORMAT + 1))


def path_of(version, architecture):
    return FOLDER / f"format-{version}-{architecture}.tw.gz"


def unpacked(version, architecture, folder):
    (path := folder / "model.tw").write_bytes(gzip.decompress(path_of(version, architecture).read_bytes()))
    return path


@each_format
@pytest.mark.parametrize("architecture", ARCHITECTURES)
def test_its_manifest_is_read(version, architecture, tmp_path):
    contents = read_file(unpacked(version, architecture, tmp_path))
    assert contents.requirements.architecture == architecture and contents.pool
    assert [each.name for each in contents.description.inputs] == ["ids"]


@each_format
@pytest.mark.skipif(sys.platform != "linux", reason="only models for Linux are saved")
def test_it_runs(version, tmp_path):
    model = tw.load(unpacked(version, os.uname().machine, tmp_path))
    for length in (1, 5, 20_000):
        ids = np.arange(length) % 10
        np.testing.assert_array_equal(model(ids), TABLE[ids] @ WEIGHTS)
    assert "matmul" in model.explain() and len(model.profile(ids, rounds=1)) == len(model.kernels())
    with pytest.raises(tw.Error, match="outside the range"):
        model(np.array([10]))


if __name__ == "__main__":
    from onnx import numpy_helper, parser

    source = parser.parse_model(
        """<ir_version: 9, opset_import: ["" : 17]>
        net (int64[n] ids) => (float[n, 16] y) { rows = Gather(table, ids)  y = MatMul(rows, weights) }"""
    )
    source.graph.initializer.extend(map(numpy_helper.from_array, (TABLE, WEIGHTS), ("table", "weights")))
    for each in ARCHITECTURES:
        if not (path := path_of(FORMAT, each)).exists():
            options = {"target": f"{each}-generic", "threads": 2, "db": "none.db"}
            with tempfile.TemporaryDirectory() as folder:
                saved = tw.compile(source, shapes={"n": range(1, 20_001)}, **options).save(Path(folder, "model.tw"))
                path.write_bytes(gzip.compress(saved.read_bytes(), mtime=0))

"""Measures compiling MiniLM in fresh processes, first with an empty cache: `compiling.py MODEL DATABASE`."""

import os
import statistics
import subprocess
import sys
import tempfile

SCRIPT = """
import sys, time, onnx, tilewright as tw
compile, start = tw.compile, time.perf_counter()
model = compile(sys.argv[1], shapes={"input_ids": (1, 128)}, db=sys.argv[2], threads=1)
print(time.perf_counter() - start, model.explain().splitlines()[2].strip())
"""

with tempfile.TemporaryDirectory() as cache:
    command, environment = (
        [sys.executable, "-P", "-c", SCRIPT, *sys.argv[1:3]],
        os.environ | {"TILEWRIGHT_CACHE": cache},
    )
    first, *later = (subprocess.check_output(command, env=environment, text=True).split(maxsplit=1) for _ in range(6))
cached = statistics.median(float(seconds) for seconds, _ in later)
print(f"{float(first[0]):.2f} s, and {cached:.2f} s from the cache; {first[1]}", end="")

"""A stored schedule compiles to the code that was measured, or else its backend's version has gone up.

generated_code.json pins two digests for each of some schedules: of the LLVM IR, and of the machine code. One of them
must hold, since a new LLVM changes only the second, and a harmless change to a generator only the first. Run this
file to pin them again.
"""

import hashlib
import json
import random
from pathlib import Path

import pytest

from tilewright.backends.registry import backend_for
from tilewright.ir.spec import parse_spec
from tilewright.targets.catalog import parse_target
from tilewright.targets.gpus import GPUS

RECORD = Path(__file__).with_name("generated_code.json")
TARGETS = {each.name: each for each in GPUS}
CASES = {
    "x86_64-icelake-server": [
        "matmul:70x200x900:bias:gelu",
        "matmul:33x70x131:int8:const",
        "matmul:3x2x700:f64:tb",
        "conv2d:1x16x14x14:filters=16:kernel=3:pad=1:nhwc:const:fast",
        "softmax:9x100",
        "attention:1x2x40x16:causal",
    ],
    "x86_64-znver3": [
        "matmul:40x30x300:ta:batch=2",
        "matmul:20x64x64:f16:const:format=16x2xf16",
        "conv2d:1x8x9x9:filters=24:kernel=3:stride=2:pad=1:residual:relu",
        "conv2d:1x16x9x9:filters=16:kernel=3:groups=16:nhwc:const",
        "layernorm:5x70",
        "loops:9x20:x=f32[20,9]:y=int32[20]:out=bf16(tanh(x[j,i])+log(f32(y[j]%7)))",
    ],
    "aarch64-neoverse-v1": ["matmul:20x30x50:relu", "matmul:20x30x50:bf16:const"],
    "cuda-sm_80": ["attention:1x2x40x32:bf16:causal"],
    "cuda-sm_90": ["matmul:64x64x96:bf16:bias", "matmul:33x70x200", "loops:40:x=f32[40,300]:out=sum(x[i,r],r=300)"],
}


def compiled(name, spec, knobs):
    target, workload = TARGETS.get(name) or parse_target(name), parse_spec(spec)
    backend = backend_for(target)
    space = backend.space(workload, target, 2)
    schedule = space.read(knobs) if knobs else space.sample(random.Random(spec))
    source = backend.source(workload, schedule, target)
    text = source if isinstance(source, str) else source[0]
    return {
        "target": name,
        "workload": spec,
        "version": backend.version,
        "ir": hashlib.sha256(str(text).encode()).hexdigest()[:16],
        "code": backend.compile(workload, schedule, target).code_hash[:16],
        "schedule": schedule.knobs(),
    }


def pinned():
    rows = json.loads(RECORD.read_text()) if RECORD.exists() else []
    return {(row["target"], row["workload"]): row for row in rows}


def is_same_code(old, new):
    return old["ir"] == new["ir"] or old["code"] == new["code"]


@pytest.mark.parametrize("name", CASES)
def test_a_generator_does_not_change_without_its_version(name):
    for spec in CASES[name]:
        old = pinned()[name, spec]
        new = compiled(name, spec, old["schedule"])
        assert new["version"] == old["version"], "run `python tests/codegen/test_generator_version.py`"
        assert is_same_code(old, new), f"{spec} compiles to other code: raise its backend's VERSION"


if __name__ == "__main__":
    before, rows = pinned(), []
    for case in ((name, spec) for name, specs in CASES.items() for spec in specs):
        old = before.get(case)
        rows.append(new := compiled(*case, old and old["schedule"]))
        assert not old or is_same_code(old, new) or new["version"] > old["version"], f"{case}: raise VERSION first"
    RECORD.write_text("[\n" + ",\n".join(map(json.dumps, rows)) + "\n]\n")

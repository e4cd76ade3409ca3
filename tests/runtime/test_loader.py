import gc
import weakref

import llvmlite.binding as llvm
import numpy as np

import tilewright as tw
from tilewright.codegen.machine import emit_object
from tilewright.runtime.loader import LIBRARIES_PER_JIT, load
from tilewright.targets.host import host_target


def test_unloaded_libraries_leave_nothing_behind_and_loaded_ones_stay(monkeypatch):
    """A JIT remembers each library that it has loaded, so the libraries of the JITs that still live are counted."""
    kept = tw.compile("matmul:2x2x2")
    target = host_target()
    code = emit_object([f'target triple = "{target.triple}"\ndefine void @nothing() {{ ret void }}'], target)
    linked_into, link = [], llvm.JITLibraryBuilder.link

    def noting_link(builder, jit, name):
        linked_into.append(weakref.ref(jit))
        return link(builder, jit, name)

    monkeypatch.setattr(llvm.JITLibraryBuilder, "link", noting_link)
    for _ in range(8 * LIBRARIES_PER_JIT):
        load(code, "nothing")
    gc.collect()
    remembered = sum(jit() is not None for jit in linked_into)
    assert remembered <= 2 * LIBRARIES_PER_JIT
    assert (kept(np.ones((2, 2), "f"), np.ones((2, 2), "f")) == 2).all()

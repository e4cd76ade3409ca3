"""The run-time test, in an export or a saved model, of whether this processor has the features that the code needs."""

from collections.abc import Mapping, Sequence

from tilewright.ir.errors import TargetError
from tilewright.targets.catalog import X86_64
from tilewright.targets.target import CpuTarget

from .builder import Function, Module
from .values import I32, I64, PTR, VOID, Pointer, Value

_CPUID = "tilewright_cpuid"

# llvmlite assembles inline code for the host's architecture only, so this function is given as bytes.
# void cpuid(int leaf, int subleaf, uint32_t registers[4]), with a negative leaf meaning xgetbv.
_CPUID_CODE = bytes.fromhex(
    "53"  # push rbx
    "4989d0"  # mov r8, rdx
    "89f8"  # mov eax, edi
    "89f1"  # mov ecx, esi
    "85c0"  # test eax, eax
    "7804"  # js over the next two
    "0fa2"  # cpuid
    "eb03"  # jmp over the next one
    "0f01d0"  # xgetbv
    "418900"  # mov [r8], eax
    "41895804"  # mov [r8 + 4], ebx
    "41894808"  # mov [r8 + 8], ecx
    "4189500c"  # mov [r8 + 12], edx
    "5b"  # pop rbx
    "c3"  # ret
)
_EAX, _EBX, _ECX, _EDX = range(4)
_XGETBV = -1
_OSXSAVE = (1, 0, _ECX, 1 << 27)

# The leaf, subleaf, register and bits that must be set, in an order in which each query is safe.
_X86_TESTS: Mapping[str, tuple[tuple[int, int, int, int], ...]] = {
    "sse4.2": ((1, 0, _ECX, 1 << 20),),
    "avx": ((1, 0, _ECX, 1 << 28), _OSXSAVE, (_XGETBV, 0, _EAX, 0x06)),
    "f16c": ((1, 0, _ECX, 1 << 29),),
    "fma": ((1, 0, _ECX, 1 << 12),),
    "avx2": ((7, 0, _EBX, 1 << 5),),
    "avx512f": ((7, 0, _EBX, 1 << 16), _OSXSAVE, (_XGETBV, 0, _EAX, 0xE6)),
    "avx512vl": ((7, 0, _EBX, 1 << 31),),
    "avx512bw": ((7, 0, _EBX, 1 << 30),),
    "avx512dq": ((7, 0, _EBX, 1 << 17),),
    "avx512vnni": ((7, 0, _ECX, 1 << 11),),
    "avx512bf16": ((7, 1, _EAX, 1 << 5),),
    "avxvnni": ((7, 1, _EAX, 1 << 4),),
}

_MACOS_NAMES = {"dotprod": "FEAT_DotProd", "i8mm": "FEAT_I8MM", "bf16": "FEAT_BF16"}


def by_preference(targets: Sequence[CpuTarget]) -> list[CpuTarget]:
    """Those with more features come first, and equals keep their order. All must be for one kind of system."""
    if other := next((each for each in targets if each.triple != targets[0].triple), None):
        raise TargetError(f"one file cannot hold code for both {targets[0]} and {other}; export each on its own")
    return sorted(dict.fromkeys(targets), key=lambda each: -len(each.features))


def generate_choice(targets: Sequence[CpuTarget], name: str) -> list[str]:
    """Modules that define `int name(void)`: the place of the first target that this processor can run, or -1.

    The answer is kept, since under a hypervisor each question to the processor takes microseconds.
    """
    module = Module(targets[0])
    tests = [
        _generate_test(module, required_features(target), f"tilewright_can_run{place}")
        for place, target in enumerate(targets)
    ]
    fn = module.function(name, [], I32, exported=True, baseline=True)
    # The word holds the answer plus 2, so that 0 means not asked yet. Threads that race to it write the same.
    kept = Pointer(fn.value(module.variable("tilewright_chosen", I32, 1, 4)), I32)
    with fn.when(kept.load(aligned=True).equals(0)):
        chosen = fn.value(I32(-1))
        for place, test in reversed(list(enumerate(tests))):
            chosen = fn.call(test, I32).equals(1).select(place, chosen)
        kept.store(chosen + 2, aligned=True)
    fn.ret(kept.load(aligned=True) - 2)
    return _with_cpuid(module)


def required_features(target: CpuTarget) -> list[str]:
    """Those that the code needs, and that some processors of its architecture lack."""
    return [feature for feature in target.architecture.features[1:] if feature in target.features]


def generate_missing_features(target: CpuTarget, name: str) -> list[str]:
    """Modules that define `uint64_t name(void)`. Bit `i` is set if this processor lacks required feature `i`."""
    module = Module(target)
    features = required_features(target)
    tests = [_generate_test(module, [feature], f"tilewright_has{bit}") for bit, feature in enumerate(features)]
    fn = module.function(name, [], I64, exported=True, baseline=True)
    missing = fn.index(0)
    for bit, test in enumerate(tests):
        missing |= fn.call(test, I32).equals(0).convert("zext", I64) << bit
    fn.ret(missing)
    return _with_cpuid(module)


def _with_cpuid(module: Module) -> list[str]:
    if module.target.architecture != X86_64:
        return [str(module)]
    code = "".join(f"\\{byte:02x}" for byte in _CPUID_CODE)
    cpuid = (
        f'target triple = "{module.target.triple}"\n'
        f"define void @{_CPUID}(i64 %leaf, i64 %subleaf, ptr %registers) naked noinline "
        f'prologue [{len(_CPUID_CODE)} x i8] c"{code}" {{ unreachable }}'
    )
    return [str(module), cpuid]


def _generate_test(module: Module, features: list[str], name: str) -> str:
    fn = module.function(name, [], I32, baseline=True)
    target = module.target
    if target.architecture == X86_64:
        _test_x86(fn, features)
    elif "apple" in target.triple:
        _test_macos(fn, features)
    else:
        for feature, entry, bit in target.architecture.hwcaps:
            if feature in features:
                _require(fn, (fn.call("getauxval", I64, entry) >> bit & 1).equals(1))
    fn.ret(1)
    return name


def _test_x86(fn: Function, features: list[str]) -> None:
    registers = fn.local(I32, 4)

    def query(leaf: int, subleaf: int, register: int) -> Value:
        fn.call(_CPUID, VOID, leaf, subleaf, registers)
        return (registers + register).load().convert("zext", I64)

    highest_leaf = query(0, 0, _EAX)
    for leaf, subleaf, register, bits in dict.fromkeys(test for name in features for test in _X86_TESTS[name]):
        _require(fn, highest_leaf >= leaf)
        _require(fn, (query(leaf, subleaf, register) & bits).equals(bits))


def _test_macos(fn: Function, features: list[str]) -> None:
    answer, size, null = fn.local(I32, 1), fn.local(I64, 1), fn.value(PTR(None))
    for feature in features:
        name = fn.module.constant(f"tilewright_{feature}", f"hw.optional.arm.{_MACOS_NAMES[feature]}\0".encode())
        answer.store(0)
        size.store(4)
        fn.call("sysctlbyname", I32, fn.value(name), answer, size, null, 0)
        _require(fn, answer.load() > 0)


def _require(fn: Function, condition: Value) -> None:
    with fn.when(~condition):
        fn.ret(0)

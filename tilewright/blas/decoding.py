"""Putting the arguments of any interface, integer width and storage order in one form: a row-major call."""

from llvmlite import ir

from tilewright.codegen.builder import Function, Module
from tilewright.codegen.values import I8, I32, I64, Index, Pointer, Value

from .entries import ABSENT, ENTRY, MAX_WORDS, PARAMETERS
from .interfaces import ARRAYS, COLUMN_MAJOR, LEADING, OPTIONS, ROW_MAJOR, SCALARS, SIZES, STRIDES, Flag
from .words import WORD, Fields, Layout, constant, function, is_set, pointer, widened

CALL = Layout("code", *SIZES, *LEADING, *STRIDES, *ARRAYS, *SCALARS, *(f"list_{name}" for name in ARRAYS))
"""`code` is the routine's with the call's flags. Alpha and beta are addresses. A size that a routine lacks is 1, and
any other parameter 0. In a grouped call, each `list_` is the address of this group's pointers."""

SHAPE = ("code", *SIZES)

ZERO, ONE, OTHER = range(3)
"""The kinds of scalar that libraries treat differently."""

_BAD_OPTION = 255


def generate_decoding(module: Module) -> None:
    _generate_decode(module)
    _generate_scalar_kind(module)


def count_groups(fn: Function, entry: Fields, arguments: Value, is_wide: Value) -> Value:
    """A call that is not grouped counts as one group."""
    groups = [fn.index(1)]
    with fn.when(is_set(entry["is_grouped"]), groups):
        word = arguments + _place(entry.place("row_major").address, "groups") * WORD
        groups[0] = _integer(fn, is_set(entry["is_cblas"]).select(word, pointer(word).load()), is_wide)
    return groups[0]


def sum_of_sizes(fn: Function, entry: Fields, arguments: Value) -> Value:
    """The low 32 bits of m + n + k, of those that a routine has. Neither the order nor the integers' width matters."""
    total, is_cblas = [fn.value(I32(0))], is_set(entry["is_cblas"])
    for name in ("m", "n", "k"):
        with fn.when(~(place := _place(entry.place("row_major").address, name)).equals(ABSENT), total):
            word = arguments + place * WORD
            total[0] = total[0] + pointer(is_cblas.select(word, pointer(word).load()), I32).load()
    return total[0].convert("zext", I64)


def decode(
    fn: Function, entry: Fields, arguments: Value, is_wide: Value, group: Index, first: Index, call: Fields
) -> Value:
    """Fill `call` with one group, whose matrices begin at `first` in the lists. False if an option is not BLAS's."""
    return is_set(fn.call("decode", I64, entry.address, arguments, is_wide, group, first, call.address))


def scalar_kind(fn: Function, entry: Fields, call: Fields, name: str) -> Value:
    return fn.call("scalar_kind", I64, call[name], entry["part_bytes"], entry[f"{name}_parts"])


def _generate_decode(module: Module) -> None:
    fn = function(module, "decode", 6)
    entry_address, arguments, is_wide, group, first, call_address = fn.arguments
    entry, call = ENTRY.at(entry_address), CALL.at(call_address)
    is_cblas, is_grouped = is_set(entry["is_cblas"]), is_set(entry["is_grouped"])

    order = is_cblas.select(widened(pointer(arguments, I32).load()), COLUMN_MAJOR)
    is_row_major = order.equals(ROW_MAJOR)
    with fn.when(~is_row_major & ~order.equals(COLUMN_MAJOR)):
        fn.ret(0)
    places = is_row_major.select(entry.place("row_major").address, entry.place("column_major").address)
    is_by_reference = ~is_cblas | is_grouped

    def address_of_element(place: Value, element_bytes: Value) -> Value:
        word = arguments + place * WORD
        return is_by_reference.select(pointer(word).load() + group * element_bytes, word)

    flags = [fn.index(0)]
    for name in OPTIONS:
        with fn.when(~(place := _place(places, name)).equals(ABSENT), flags):
            address = address_of_element(place, is_cblas.select(fn.index(4), 1))
            flags[0] = flags[0] | _option(fn, name, address, is_cblas)
    is_refused = (flags[0] & int(Flag.TA | Flag.CONJA)).equals(entry["refused_transa"])
    with fn.when(flags[0].equals(_BAD_OPTION) | is_refused):
        fn.ret(0)
    call["code"] = entry["code"] | (flags[0] ^ is_row_major.select(0, entry["flips"])) & entry["kept_flags"]

    integer_bytes = is_set(is_wide).select(fn.index(8), 4)
    for name in (*SIZES, *LEADING, *STRIDES):
        call[name] = int(name in SIZES)
        with fn.when(~(place := _place(places, name)).equals(ABSENT)):
            call[name] = _integer(fn, address_of_element(place, integer_bytes), is_wide)
    for name in (*ARRAYS, *SCALARS):
        call[name] = 0
        with fn.when(~(place := _place(places, name)).equals(ABSENT)):
            word = arguments + place * WORD
            call[name] = (place >= MAX_WORDS).select(word, pointer(word).load())
    with fn.when(is_grouped & (call["batch"] > 0)):
        _enter_group(fn, entry, call, group, first)
    fn.ret(1)


def _enter_group(fn: Function, entry: Fields, call: Fields, group: Value, first: Value) -> None:
    """Turn lists of pointers into a first matrix and a stride, and mark the call as scattered if they have none."""
    number_bytes = entry["number_bytes"]
    for name in SCALARS:
        call[name] = call[name] + group * number_bytes
    for name, stride in zip(ARRAYS, STRIDES, strict=True):
        call[f"list_{name}"] = call[name] + first * WORD
        matrices = pointer(call[f"list_{name}"])
        call[name] = matrices.load()
        spacing = (matrices + widened(call["batch"] > 1)).load() - call[name]
        call[stride] = spacing.binary(number_bytes, "sdiv")
        is_even = [(spacing >= 0) & (call[stride] * number_bytes).equals(spacing)]
        for index in fn.loop(2, call["batch"], carry=is_even):
            is_even[0] = is_even[0] & ((matrices + index).load() - call[name]).equals(spacing * index)
        with fn.when(~is_even[0]):
            call["code"] = call["code"] | int(Flag.SCATTERED)
    with fn.when(is_set(call["code"] & int(Flag.SCATTERED))):
        for stride in STRIDES:
            call[stride] = 0


def _place(places: Value, parameter: str) -> Value:
    return widened((Pointer(places, I8) + PARAMETERS.index(parameter)).load())


def _integer(fn: Function, address: Value, is_wide: Value) -> Value:
    value = [widened(pointer(address, I32).load())]
    with fn.when(is_set(is_wide), value):
        value[0] = pointer(address).load()
    return value[0]


def _option(fn: Function, name: str, address: Value, is_cblas: Value) -> Value:
    """An option's flags, from a table of 256 letters and then 256 numbers."""
    table = bytearray([_BAD_OPTION] * 512)
    for letter, number, flags in OPTIONS[name]:
        table[ord(letter)] = table[ord(letter.lower())] = table[256 + number] = flags
    index = [widened(pointer(address, I8).load())]
    with fn.when(is_cblas, index):
        is_a_byte = widened(pointer(address, I32).load()).equals(index[0])
        index[0] = is_a_byte.select(index[0] + 256, 0)
    return widened(pointer(constant(fn, f"option.{name}", bytes(table)) + index[0], I8).load())


def _generate_scalar_kind(module: Module) -> None:
    fn = function(module, "scalar_kind", 3)
    address, part_bytes, parts = fn.arguments
    with fn.when(address.equals(0)):  # The triangular routines have no beta.
        fn.ret(ZERO)
    for size, element in ((4, ir.FloatType()), (8, ir.DoubleType())):
        with fn.when(part_bytes.equals(size)):
            with fn.when(parts > 1), fn.when(~(pointer(address, element) + 1).load().equals(0.0)):
                fn.ret(OTHER)
            real = pointer(address, element).load()
            fn.ret(real.equals(0.0).select(ZERO, real.equals(1.0).select(fn.index(ONE), OTHER)))
    fn.builder.unreachable()

import codecs
import os
import random
from pathlib import Path

import pytest

from tilewright.ir import text
from tilewright.ir.text import MAX_LINE, LongLineError, read_lines


@pytest.mark.parametrize(
    ("mark", "encoding"),
    [
        (b"", "utf-8"),
        (codecs.BOM_UTF8, "utf-8"),
        (codecs.BOM_UTF16_LE, "utf-16-le"),
        (codecs.BOM_UTF16_BE, "utf-16-be"),
    ],
)
@pytest.mark.parametrize("ending", ["\n", "\r\n", "\r"])
def test_lines_are_the_same_wherever_the_blocks_end(tmp_path, monkeypatch, mark, encoding, ending):
    rng = random.Random(0)
    lines = ["".join(rng.choices("a,1ü€\U0001d465\x0c\u2028", k=rng.randint(0, 6))) for _ in range(30)] + ["last"]
    for block_bytes in (1, 2, 3, 7, 4096):
        monkeypatch.setattr(text, "_BLOCK_BYTES", block_bytes)
        for last_ending in ("", ending):
            (tmp_path / "file").write_bytes(mark + (ending.join(lines) + last_ending).encode(encoding))
            assert list(read_lines(tmp_path / "file")) == lines


def test_a_pipes_lines_arrive_before_it_closes():
    reading, writing = os.pipe()
    lines = read_lines(Path(f"/dev/fd/{reading}"))
    for line in ("first", "second"):
        os.write(writing, f"{line}\n".encode())
        assert next(lines) == line
    os.close(writing)
    assert list(lines) == []
    os.close(reading)


def test_the_limit_on_a_line_is_exact_and_ends_an_endless_one(tmp_path):
    (tmp_path / "file").write_text(f"{'x' * MAX_LINE}\r\n{'x' * (MAX_LINE + 1)}\n")
    with pytest.raises(LongLineError, match="line 2"):
        list(read_lines(tmp_path / "file"))
    with pytest.raises(LongLineError, match="line 1"):
        list(read_lines(Path("/dev/zero")))

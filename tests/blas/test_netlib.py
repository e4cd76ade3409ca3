"""Netlib's own testers, with their own inputs, while our kernels serve every routine with every flag."""

import itertools
import json
import os
import re
import subprocess

import pytest
from blas_programs import NETLIB, decree, netlib
from helpers import COMMAND

from tilewright.ir.routines import ROUTINES
from tilewright.ir.update import NUMBERS

SIZES = {"m": 5, "n": 9, "k": 3}
"""The testers try all sizes from 0, 1, 2, 3, 5 and 9."""


def every_flag(number):
    for routine in ROUTINES.values():
        if routine.operator != "gemv" and (number.is_complex or not routine.needs_complex):
            for values in itertools.product([False, True], repeat=len(routine.flags)):
                flags = dict(zip(routine.flags, values, strict=True))
                # BLAS conjugates only what it also transposes.
                if all(flags[f"t{x}"] or not flags.get(f"conj{x}") for x in "ab" if f"t{x}" in flags):
                    yield routine(**{name: SIZES[name] for name in routine.sizes}, **flags, number=number)


@pytest.mark.parametrize("letter", NUMBERS)
@pytest.mark.thorough
def test_the_level_3_testers_pass_with_our_kernels_serving(tmp_path, letter):
    workloads = set(map(str, every_flag(NUMBERS[letter])))
    assert len(workloads) == (73 if letter in "cz" else 44)
    decree(tmp_path / "won.db", workloads, netlib())
    routines = 9 if letter in "cz" else 6
    for tester, inputs, orders in (
        (f"xblat3{letter}", f"{letter}blat3.in", 1),
        (f"x{letter}cblat3", f"{letter}in3", 2),
    ):
        printed = subprocess.run(
            [*COMMAND, "run", "--db", "won.db", "--stats", "stats.json", "--", netlib(tester)],
            input=netlib(inputs).read_text(),
            env=os.environ | {"LD_LIBRARY_PATH": str(NETLIB)},
            cwd=tmp_path,
            capture_output=True,
            text=True,
            check=True,
        ).stdout
        report = printed if orders == 2 else (tmp_path / f"{letter}blat3.out").read_text()
        assert "****" not in report and "END OF TESTS" in report, report
        assert report.count("PASSED THE TESTS OF ERROR-EXITS") == routines
        assert len(re.findall(r"PASSED THE (\S+ +)?COMPUTATIONAL TESTS", report)) == orders * routines

        # Each flag is served for both alphas that are not 0, for all three betas, and in each storage order.
        served = json.loads((tmp_path / "stats.json").read_text())["workloads"]
        assert served.keys() == workloads
        assert all(count >= orders * (2 if spec.startswith("tr") else 6) for spec, count in served.items())

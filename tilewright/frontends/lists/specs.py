"""Making the many workloads of a long list quickly. They differ in their sizes, and have few sets of options."""

import contextlib
import re
from dataclasses import replace
from functools import lru_cache

from tilewright.ir.errors import SpecError
from tilewright.ir.matmul import Matmul
from tilewright.ir.spec import parse_spec
from tilewright.ir.workload import Workload

# With sizes of up to five digits and so short a spec, a product with no batch is within every limit of the parser.
_MODEST_PRODUCT = re.compile(r"matmul:([1-9][0-9]{0,4})x([1-9][0-9]{0,4})x([1-9][0-9]{0,4})(:.{1,300}|)")


def listed_workload(spec: str) -> Workload:
    """The same as `parse_spec`, but it reads each set of a product's options only once."""
    if product := _MODEST_PRODUCT.fullmatch(spec):
        with contextlib.suppress(SpecError):  # The parser below names the mistake with the right sizes.
            pattern = _smallest_product(product[4])
            if isinstance(pattern, Matmul) and pattern.batch == 1:
                return replace(pattern, m=int(product[1]), n=int(product[2]), k=int(product[3]))
    return parse_spec(spec)


@lru_cache(maxsize=1024)
def plainest_options(options: str) -> str:
    """A type and an epilogue, with options such as `bias` in place of a formula, which takes longer to read."""
    workload = _smallest_product(f":{options}")
    printed = str(workload).split(":")[2:]
    return ":".join(printed) or workload.inputs[0].dtype.name


@lru_cache(maxsize=1024)
def _smallest_product(options: str) -> Workload:
    return parse_spec(f"matmul:1x1x1{options}")

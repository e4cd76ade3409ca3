"""Refusing an option that takes one value and is given several, where the parser would silently keep the last."""

import copy
from typing import Any

from typer.core import TyperCommand, TyperOption

from tilewright.ir.errors import Error, quote


class SingleValuedCommand(TyperCommand):
    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        given = list(args)  # Parsing consumes its list.
        rest = super().parse_args(ctx, args)
        singles = [each for each in self.params if isinstance(each, TyperOption) and not each.multiple]
        values = self._all_values(ctx, given)
        for option in singles:
            distinct = list(dict.fromkeys(values.get(option.name, ())))
            if len(distinct) > 1 and option.is_flag:
                raise Error(f"{option.opts[0]} and {option.secondary_opts[0]} contradict each other; give only one")
            if len(distinct) > 1:
                raise Error(
                    f"{option.opts[-1]} takes one value, but was given {' and '.join(map(quote, distinct))}; "
                    "give it once, or run the command once for each"
                )
        return rest

    def _all_values(self, ctx: Any, args: list[str]) -> dict[Any, Any]:
        """Parse the command line again, as if every option could be repeated."""
        repeatable = [copy.copy(each) for each in self.params]
        for each in repeatable:
            each.multiple = isinstance(each, TyperOption)
        values, _, _ = TyperCommand(self.name, params=repeatable).make_parser(ctx).parse_args(args)
        return values

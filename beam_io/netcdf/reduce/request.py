"""The arguments of `Reduce`, parsed and checked."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Literal, Self, get_args

import pandas as pd

from beam_io.errors import InvalidArgument
from beam_io.netcdf.compute.periods import Partial, Rule, Side
from beam_io.quiet import quiet
from beam_io.text import check_choice
from beam_io.values import JSON

How = Literal["mean", "sum", "min", "max", "std", "count"]
Cycle = Literal["month", "dayofyear", "hour", "season"]


@dataclass(frozen=True)
class Request:
    """What to reduce over, and how. With neither a `rule` nor a `cycle`, it is all of `dim`."""

    by: str
    hows: tuple[How, ...]
    suffixed: bool
    """Whether each result's name ends in its statistic, like `tas_mean`."""
    partial: Partial
    rule: Rule | None = None
    cycle: str | None = None
    dim: str | None = None
    """The dimension, unless the request is a frequency, which names none."""

    @classmethod
    def of(
        cls, by: str, how: How | Sequence[How], partial: Partial, closed: Side, label: Side
    ) -> Self:
        hows = tuple(dict.fromkeys(how)) if isinstance(how, list | tuple) else (how,)
        for one in hows or (how,):
            check_choice(one, How, "how")
        check_choice(partial, Partial, "partial")
        for option, side in (("closed", closed), ("label", label)):
            if side is not None:
                check_choice(side, Literal["left", "right"], option)
        if not isinstance(by, str) or not by:
            raise InvalidArgument(f"by={by!r} is none of these: {FORMS}.")
        common = by, hows, not isinstance(how, str), partial
        if _is_frequency(by):
            return cls(*common, rule=Rule(by, closed, label))
        if closed or label or partial == "drop":
            raise InvalidArgument(
                f'closed, label and partial="drop" are for a frequency such as "MS", and {by!r} '
                "takes every step.\nLeave them out, and select the steps before Reduce."
            )
        dim, dot, cycle = by.rpartition(".")
        if dot:
            check_choice(cycle, Cycle, "the cycle")
        return cls(*common, cycle=cycle if dot else None, dim=dim or by)

    def name_of(self, variable: str, how: How) -> str:
        return f"{variable}_{how}" if self.suffixed else variable

    def options(self) -> dict[str, JSON]:
        """Returns the request as a manifest records it, with `reduce` as the command's flag."""
        # A comma after one statistic says that it is a list.
        comma = "," if self.suffixed and len(self.hows) == 1 else ""
        rule = self.rule or Rule("")
        flag = f"{self.by}:{','.join(self.hows)}{comma}"
        partial = None if self.partial == "error" else self.partial
        return {"reduce": flag, "partial": partial, "closed": rule.closed, "label": rule.label}


def parse_flag(text: str) -> dict[str, Any]:
    """Returns the arguments `by` and `how` of a flag like "MS", "MS:max" or "time:mean,std"."""
    by, _, how = text.partition(":")
    return {"by": by, "how": how.removesuffix(",").split(",") if "," in how else how or "mean"}


FORMS = (
    'a frequency such as "MS", "YS" or "6h", a cycle such as "time.month" (or '
    f'{", ".join(get_args(Cycle)[1:])}), or a dimension such as "time"'
)


def _is_frequency(text: str) -> bool:
    """Returns whether pandas takes the text as a frequency.

    A bare word must be pandas' own name for it. pandas 2 also takes "y" and "t", which are
    dimensions here.
    """
    try:
        with quiet():
            offset = pd.tseries.frequencies.to_offset(text)
    except ValueError:
        return False
    return offset.n > 0 and (not text.isalpha() or offset.rule_code.partition("-")[0] == text)

"""This module parses and evaluates `keep_cells` and `keep_genes`, which are pandas expressions over
the values of one cell or one gene."""

import ast
import re
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Literal, Self

import numpy as np
import pandas as pd

from beam_io.errors import InvalidArgument

INDEX = "index"
"""The name under which an expression refers to the names of the cells or genes."""
Option = Literal["keep_cells", "keep_genes"]
_EXAMPLES = {
    "keep_cells": "Write it like 'n_genes_by_counts >= 200 and pct_counts_mt < 10'.",
    "keep_genes": """Write it like "feature_types == 'Gene Expression'".""",
}
_QUOTED = re.compile(r"""('(?:\\.|[^'\\])*'|"(?:\\.|[^"\\])*")|`([^`]*)`""")
"""Matches text in quotes (group 1) or a column's name in backticks (group 2)."""
_MADS = re.compile(rf"{_QUOTED.pattern}|(?<![\w.])mads\s*\(\s*(?:`([^`]*)`|([^\W\d]\w*))\s*\)")
"""Matches what `_QUOTED` does, or else a call of mads with its column (group 3 or 4)."""
_SYNTAX = (
    *(ast.BoolOp, ast.BinOp, ast.UnaryOp, ast.Compare, ast.Call, ast.Attribute, ast.keyword),
    *(ast.Name, ast.Constant, ast.List, ast.Tuple),
)
_FUNCTIONS = ("abs", "exp", "log", "log10", "log1p", "sqrt")
_METHODS = (
    *("abs", "between", "isin", "isna", "isnull", "notna", "notnull", "str"),
    *("contains", "endswith", "fullmatch", "len", "lower", "match", "startswith", "upper"),
)
_USE_MADS = " To compare a cell with the others of its file, give mads the name of one column."
_MISFITS = (TypeError, ValueError, AttributeError, ArithmeticError, NotImplementedError, re.error)
"""The errors that pandas raises when an expression does not fit the types of its columns."""


@dataclass(frozen=True)
class Expression:
    """An expression whose syntax has been checked."""

    option: Option
    text: str
    names: tuple[str, ...]
    """The names of the columns that it uses."""
    matched: tuple[tuple[str, object], ...] = ()
    """The (column, constant) pairs that it tests for equality."""
    compared: tuple[str, ...] = ()
    """The columns that it passes to `mads`. With any, it must see all of an input's cells at
    once."""

    @classmethod
    def parse(cls, text: str, option: Option = "keep_cells") -> Self:
        """Checks the text. Cells are filtered a band at a time, so anything but `mads` that depends
        on other cells, such as a mean, is refused."""
        quoted: dict[str, str] = {}
        example, item = _EXAMPLES[option], _item(option)

        def as_name(match: re.Match[str]) -> str:
            if match[1] is None:
                quoted[name := f"_quoted_{len(quoted)}"] = match[2]
            return match[1] or name

        try:
            text = " ".join(line.strip() for line in text.strip().splitlines())
            plain, compared = _without_mads(text) if option == "keep_cells" else (text, {})
            nodes = list(ast.walk(ast.parse(_QUOTED.sub(as_name, plain), mode="eval")))
        except (SyntaxError, ValueError, AttributeError):
            raise InvalidArgument(f"{option}={text!r} is no expression. {example}") from None
        quoted |= compared
        called = [node.func for node in nodes if isinstance(node, ast.Call)]
        for node in nodes:
            if node not in called and (dotted := _dotted_name(node)):
                raise InvalidArgument(
                    f"{option} cannot use {dotted!r} as it stands.\n"
                    f"If that is a column's name, put it in backticks: `{dotted}`."
                )
            if isinstance(node, ast.expr | ast.keyword) and not _is_per_cell(node, node in called):
                raise InvalidArgument(
                    f"{option} cannot use {ast.unparse(node)!r}, as it judges each {item} by "
                    f"itself. {example}\nIt may compare, calculate, and call "
                    f"{', '.join(sorted({*_FUNCTIONS, *_METHODS} - {'str'}))}."
                    + _USE_MADS
                    * (option == "keep_cells")
                )
        names = (node.id for node in nodes if isinstance(node, ast.Name) and node not in called)
        used = tuple(dict.fromkeys(quoted.get(name, name) for name in names))
        pairs = (pair for node in nodes for pair in _matched(node) if pair[0] not in compared)
        matched = tuple((quoted.get(name, name), value) for name, value in pairs)
        return cls(option, text, used, matched, tuple(dict.fromkeys(compared.values())))

    def holds(self, rows: pd.DataFrame) -> np.ndarray:
        """Returns a mask of the rows for which it is true. A missing result counts as false."""
        for name, value in self.matched:
            self._check_kind(name, rows[name], value)
        text, compared = _without_mads(self.text) if self.compared else (self.text, {})
        try:
            with np.errstate(all="ignore"):
                rows = rows.assign(**{own: mads(rows[name]) for own, name in compared.items()})
                found = rows.eval(text, engine="python", local_dict={}, global_dict={})
        except _MISFITS as error:
            raise InvalidArgument(
                f"{self.option}={self.text!r} does not fit its columns: {error}\n"
                "Compare numbers with numbers, and text with text in quotes."
            ) from None
        if not isinstance(found, pd.Series) or not _is_boolean(found):
            raise InvalidArgument(
                f"{self.option}={self.text!r} is not true or false of each {_item(self.option)}. "
                f"{_EXAMPLES[self.option]}"
            )
        return found.astype("boolean").to_numpy(bool, na_value=False)

    def _check_kind(self, name: str, column: pd.Series, value: object) -> None:
        """Refuses to compare text with a number. pandas finds them unequal without an error, so
        `leiden != 3` would keep every cell."""
        present = column.dropna()
        if present.empty:
            return
        first = present.iloc[0]
        if isinstance(first, str) and type(value) in (int, float):
            holds, remedy = f"text, like {str(first)!r}", f"Put {value} in quotes."
        elif isinstance(value, str) and not isinstance(first, str):
            holds, remedy = f"values like {first}", f"Compare it with one of those, not {value!r}."
        else:
            return
        raise InvalidArgument(
            f"{self.option}={self.text!r} does not fit its columns: {name!r} holds {holds}.\n"
            f"{remedy}"
        )


def mads(column: pd.Series) -> np.ndarray:
    """Returns each value's signed distance from the median, in median absolute deviations.

    Missing values stay missing, and count for neither median. If the deviation is 0, a value at the
    median is 0 away from it, and any other infinitely far.
    """
    if any(isinstance(value, str) for value in column.dropna().iloc[:1]):
        raise TypeError(f"mads needs numbers, and {column.name!r} holds text.")
    values = column.astype("Float64").to_numpy(np.float64, na_value=np.nan)
    if not (present := ~np.isnan(values)).any():
        return values
    with np.errstate(all="ignore"):
        distances = values - np.median(values[present])
        return np.where(distances == 0, 0, distances / np.median(abs(distances[present])))


def _without_mads(text: str) -> tuple[str, dict[str, str]]:
    """Returns the text with a new name in the place of each call of `mads`, and the column that
    each such name measures."""
    compared: dict[str, str] = {}

    def as_name(match: re.Match[str]) -> str:
        if (column := match[3] or match[4]) is None:
            return match[0]
        compared[name := f"_mads_{len(compared)}"] = column
        return f" {name} "

    return _MADS.sub(as_name, text).strip(), compared


def _item(option: Option) -> str:
    return "cell" if option == "keep_cells" else "gene"


def _matched(node: ast.AST) -> Iterator[tuple[str, object]]:
    """Yields the (column, constant) pairs that one node compares with `==`, `!=`, `in` or
    `isin`."""
    match node:
        case (
            ast.Compare(ast.Name(name), [ast.Eq() | ast.NotEq() | ast.In() | ast.NotIn()], [other])
            | ast.Compare(other, [ast.Eq() | ast.NotEq()], [ast.Name(name)])
            | ast.Call(ast.Attribute(ast.Name(name), "isin"), [other])
        ):
            values = other.elts if isinstance(other, ast.List | ast.Tuple) else [other]
            yield from ((name, v.value) for v in values if isinstance(v, ast.Constant))


def _dotted_name(node: ast.AST) -> str | None:
    """Returns the node's text if it looks like a column's name with a dot, as Seurat's percent.mt
    does."""
    if isinstance(node, ast.Attribute) and node.attr not in _METHODS:
        return text if re.fullmatch(r"[\w.]+", text := ast.unparse(node)) else None
    return None


def _is_boolean(values: pd.Series) -> bool:
    return values.dtype.kind == "b" or pd.api.types.infer_dtype(values.dropna().astype(object)) in (
        "boolean",
        "empty",
    )


def _is_per_cell(node: ast.AST, called: bool) -> bool:
    """Whether a node is syntax that looks at one cell only. `called` says that it is being called
    as a function."""
    if isinstance(node, ast.Attribute):
        return node.attr in _METHODS
    if isinstance(node, ast.Call) and getattr(node.func, "attr", "") == "isin":
        return all(isinstance(argument, ast.List | ast.Tuple) for argument in node.args)
    if isinstance(node, ast.Compare) and isinstance(node.ops[0], ast.In | ast.NotIn):
        return isinstance(node.comparators[0], ast.List | ast.Tuple)
    return getattr(node, "id", "") in _FUNCTIONS if called else isinstance(node, _SYNTAX)

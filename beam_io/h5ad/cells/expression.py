"""This module parses and evaluates `keep_cells`, a pandas expression over each cell's own
values."""

import ast
import re
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Self

import numpy as np
import pandas as pd

from beam_io.errors import InvalidArgument

_EXAMPLE = "Write it like 'n_genes_by_counts >= 200 and pct_counts_mt < 10'."
_QUOTED = re.compile(r"""('(?:\\.|[^'\\])*'|"(?:\\.|[^"\\])*")|`([^`]*)`""")
"""Matches text in quotes (group 1) or a column's name in backticks (group 2)."""
_SYNTAX = (
    *(ast.BoolOp, ast.BinOp, ast.UnaryOp, ast.Compare, ast.Call, ast.Attribute, ast.keyword),
    *(ast.Name, ast.Constant, ast.List, ast.Tuple),
)
_FUNCTIONS = ("abs", "exp", "log", "log10", "log1p", "sqrt")
_METHODS = (
    *("abs", "between", "isin", "isna", "isnull", "notna", "notnull", "str"),
    *("contains", "endswith", "fullmatch", "len", "lower", "match", "startswith", "upper"),
)
_MISFITS = (TypeError, ValueError, AttributeError, ArithmeticError, NotImplementedError, re.error)
"""The errors that pandas raises when an expression does not fit the types of its columns."""


@dataclass(frozen=True)
class Expression:
    """A `keep_cells` expression whose syntax has been checked."""

    text: str
    names: tuple[str, ...]
    """The names of the columns that it uses."""
    matched: tuple[tuple[str, object], ...] = ()
    """The (column, constant) pairs that it tests for equality."""

    @classmethod
    def parse(cls, text: str) -> Self:
        """Checks the text. Cells are filtered a band at a time, so anything that depends on other
        cells, such as a mean, is refused."""
        quoted: dict[str, str] = {}

        def as_name(match: re.Match[str]) -> str:
            if match[1] is None:
                quoted[name := f"_quoted_{len(quoted)}"] = match[2]
            return match[1] or name

        try:
            text = " ".join(line.strip() for line in text.strip().splitlines())
            nodes = list(ast.walk(ast.parse(_QUOTED.sub(as_name, text), mode="eval")))
        except (SyntaxError, ValueError, AttributeError):
            raise InvalidArgument(f"keep_cells={text!r} is no expression. {_EXAMPLE}") from None
        called = [node.func for node in nodes if isinstance(node, ast.Call)]
        for node in nodes:
            if node not in called and (dotted := _dotted_name(node)):
                raise InvalidArgument(
                    f"keep_cells cannot use {dotted!r} as it stands.\n"
                    f"If that is a column's name, put it in backticks: `{dotted}`."
                )
            if isinstance(node, ast.expr | ast.keyword) and not _is_per_cell(node, node in called):
                raise InvalidArgument(
                    f"keep_cells cannot use {ast.unparse(node)!r}, as it judges each cell by "
                    f"itself. {_EXAMPLE}\nIt may compare, calculate, and call "
                    f"{', '.join(sorted({*_FUNCTIONS, *_METHODS} - {'str'}))}."
                )
        names = (node.id for node in nodes if isinstance(node, ast.Name) and node not in called)
        used = tuple(dict.fromkeys(quoted.get(name, name) for name in names))
        matched = (pair for node in nodes for pair in _matched(node))
        return cls(text, used, tuple((quoted.get(name, name), value) for name, value in matched))

    def holds(self, cells: pd.DataFrame) -> np.ndarray:
        """Returns a mask of the cells for which it is true. A missing result counts as false."""
        for name, value in self.matched:
            self._check_kind(name, cells[name], value)
        try:
            with np.errstate(all="ignore"):
                found = cells.eval(self.text, engine="python", local_dict={}, global_dict={})
        except _MISFITS as error:
            raise InvalidArgument(
                f"keep_cells={self.text!r} does not fit its columns: {error}\n"
                "Compare numbers with numbers, and text with text in quotes."
            ) from None
        if not isinstance(found, pd.Series) or not _is_boolean(found):
            raise InvalidArgument(
                f"keep_cells={self.text!r} is not true or false of each cell. {_EXAMPLE}"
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
            f"keep_cells={self.text!r} does not fit its columns: {name!r} holds {holds}.\n{remedy}"
        )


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

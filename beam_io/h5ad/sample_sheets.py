"""This module reads sample sheets: tables with a row for each file, whose columns go into obs."""

import csv
import io
import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from datetime import datetime
from functools import partial
from typing import Self

import pandas as pd

from beam_io.errors import InvalidArgument, SchemaConflict
from beam_io.from_name import NamePattern
from beam_io.storage.backend import Options
from beam_io.storage.listing import read_text
from beam_io.storage.location import Location
from beam_io.storage.matrix_names import is_matrix, sample_name
from beam_io.storage.member_names import without_query
from beam_io.text import as_utf8, listed

Constants = Mapping[str, pd.api.extensions.ExtensionArray]
"""Columns of obs that have one value for all cells of a file, each as an array of that value."""

_MISSING = {"", "na", "n/a", "#n/a", "nan", "null", "none", "-"}
_WHOLE = r"[+-]?(0|[1-9]\d{0,17})"
_DECIMAL = rf"({_WHOLE}\.\d*|[+-]?\.\d+)([eE][+-]?\d+)?|{_WHOLE}([eE][+-]\d+)?|-?[Ii]nf"
"""The pattern of a decimal number. It excludes a leading zero, and an E with neither a point nor a
sign (the well 2E3), since those mark IDs."""
_GROUPED = r"[+-]?[1-9]\d{0,2}(\.\d{3})+"
"""The pattern of a number with points between its thousands."""
_ERROR_MARK = r"#[^\s\d#][^\s#]*[!?]|#{3,}|#NV|Err:\d+"
"""What spreadsheets put in a cell that they cannot compute, such as #DIV/0!, in any language."""
_reader = partial(csv.reader, skipinitialspace=True)


@dataclass(frozen=True, eq=False)
class Sheet:
    """A sample sheet that has been read and checked."""

    name: str
    urls: tuple[str, ...]
    columns: Constants
    """Every column but `path`, with a value for each file."""
    rows: Mapping[str, int]
    """The row of each file, under the name that `_lookup_name` gives it."""

    @classmethod
    def of(cls, samples: object, options: Options | None = None) -> Self:
        """Reads a sheet from a DataFrame, or from the path or URL of a CSV or TSV file."""
        if isinstance(samples, pd.DataFrame):
            name, folder = "The sample sheet", ""
            table = samples.reset_index(drop=not _is_path(samples.index.name)).rename(columns=str)
        else:
            location = Location.of(samples, options)
            name, folder = location.name, location.url.partition("?")[0].rpartition("/")[0] + "/"
            text = read_text(location, remedy="Save the sample sheet as CSV or TSV.")
            table = _parse(text, name)
        heads = ["path" if _is_path(head) else head for head in table]
        if twice := [head for head in heads if heads.count(head) > 1]:
            raise InvalidArgument(f"{name} has two columns named {twice[0]!r}.\nRename one.")
        if "path" not in heads or table.empty:
            raise _no_paths(name, heads)
        table = table.set_axis(heads, axis=1)
        urls, rows = [], dict[str, int]()
        for row, path in enumerate(table.pop("path")):
            if not isinstance(path, str | os.PathLike) or not str(path).strip():
                raise InvalidArgument(
                    f"{name} has no path in row {row + 1}.\nFill in or remove it."
                )
            urls.append(_url(os.fsdecode(path).strip(), folder))
            if rows.setdefault(_lookup_name(file := Location.of(urls[-1]).name), row) != row:
                raise InvalidArgument(f"{name} lists {file} twice.\nGive each file one row.")
        # scanpy's prefix of an mtx sample ends with the separator, and the sample's name does not.
        rows = {own.removesuffix("_"): row for own, row in rows.items()} | rows
        return cls(name, tuple(urls), {head: table[head].array for head in table}, rows)

    def constants(self, source: str) -> Constants:
        """Returns the row of the source with this name, or else of its archive or its folder."""
        address, query = without_query(_lookup_name(source))
        parts = address.split("/")
        above = ("/".join(parts[:end]) + query for end in range(len(parts) - 1, 0, -1))
        rows = (self.rows[name] for name in above if name in self.rows)
        shared = next((row for row in rows if not is_matrix(self.urls[row])), None)
        if (row := self.rows.get(address + query, shared)) is None:
            raise SchemaConflict(
                f"{self.name} has no row for {source}.\nAdd one, or take the file off the list. "
                f"The paths that it has are like {Location.of(self.urls[0]).name}."
            )
        return {name: _storable(values[row : row + 1]) for name, values in self.columns.items()}


def constants(sheet: Sheet | None, pattern: NamePattern | None, source: str) -> Constants:
    """Returns the columns that a file adds to obs, from its row in the sheet and from its name."""
    known = sheet.constants(source) if sheet else {}
    fields = pattern.fields(as_utf8(source)) if pattern else {}
    if both := known.keys() & fields.keys():
        raise InvalidArgument(f"samples and from_name both give {listed(both)}.\nRename one.")
    return {**known, **{name: _storable(pd.Series([v]).array) for name, v in fields.items()}}


def _storable(one: pd.api.extensions.ExtensionArray) -> pd.api.extensions.ExtensionArray:
    """Turns one text or date into a categorical with that value as its only category, so that a
    change to other rows of the sheet cannot change this file's digest. Numbers stay as they are."""
    if getattr(one, "ordered", False) or pd.api.types.is_numeric_dtype(one.dtype):
        return one
    if pd.isna(value := one[0]):
        return pd.Categorical([None], pd.Index([], dtype=object))
    if isinstance(one, pd.Categorical) and not isinstance(value, str):
        return one.remove_unused_categories()
    text = value.isoformat().removesuffix("T00:00:00") if isinstance(value, datetime) else value
    return pd.Categorical([str(text)])


def _is_path(head: object) -> bool:
    return str(head).strip().lower() == "path"


def _no_paths(name: str, heads: Sequence[str]) -> InvalidArgument:
    return InvalidArgument(
        f"{name} lists no file under a column named path. It has: {listed(heads, 20) or 'nothing'}."
        "\nName the files' column path, and separate columns by commas, tabs or semicolons."
    )


def _url(path: str, folder: str) -> str:
    """Returns the URL of a path in the sheet. A relative path starts at the sheet's own folder."""
    if "://" in path or path.startswith(("/", "~")):
        return Location.of(path).url
    return Location.of(folder + path.replace("\\", "/").removeprefix("./")).url


def _lookup_name(name: str) -> str:
    """Returns one spelling for all paths to a source: without links, and an mtx file's sample."""
    name = sample_name(name)
    return name.rstrip("/") if "://" in name else os.path.realpath(name)


def _parse(text: str, name: str) -> pd.DataFrame:
    """Parses the text of a sheet. Its header is the first line with a cell that says "path", and
    that line also shows the separator. Lines above it are taken to be a title."""
    lines = [line.lstrip("\ufeff") for line in io.StringIO(text.rstrip("\x1a"), newline=None)]
    for number, line in enumerate(lines):
        splits = {mark: _cells(next(_reader([line], delimiter=mark), [])) for mark in ",\t;"}
        if marks := [mark for mark, cells in splits.items() if any(map(_is_path, cells))]:
            mark = max(marks, key=lambda mark: len(splits[mark]))
            return _table(lines, number, mark, name)
    raise _no_paths(name, [line.strip() for line in lines if line.strip()][:1])


def _cells(row: Sequence[str]) -> list[str]:
    """Strips the white space and zero-width spaces that spreadsheets leave in cells."""
    return [cell.replace("\u200b", "").strip() for cell in row]


def _table(lines: Sequence[str], first: int, mark: str, name: str) -> pd.DataFrame:
    """Reads the table whose header is line `first` and whose separator is `mark`. It skips blank
    lines, comments and repeated headers, and refuses rows that do not fit the header."""
    trimmed = (line.rstrip(" \n") + "\n" for line in lines[first:])
    reader, rows = _reader(trimmed, delimiter=mark, strict=True), {}
    try:
        heads = _cells(next(reader))
        for cells in map(_cells, reader):
            is_comment = any(cells) and cells[0].startswith("#") and not any(cells[1:])
            if any(cells) and cells != heads and not is_comment:
                rows[first + reader.line_num] = cells
    except csv.Error as error:
        raise InvalidArgument(
            f"Line {first + reader.line_num} of {name} cannot be read ({error}).\n"
            "Check that each quote there and above is closed."
        ) from None
    for line, cells in rows.items():
        if len(cells) <= max(i for i, head in enumerate(heads) if head):
            raise InvalidArgument(
                f"Line {line} of {name} has fewer cells than the header.\n"
                f"Give it one {mark!r} between each two columns, even empty ones, or remove it."
            )
    columns = []
    for i, cells in pd.DataFrame(list(rows.values()), list(rows), dtype=object).fillna("").items():
        if head := heads[i] if i < len(heads) else "":
            typed = cells if _is_path(head) else _typed(cells, mark, f"{head!r} in {name}")
            columns.append(typed.rename(head))
        # pandas and R write their row numbers in a first column without a name.
        elif (filled := cells[cells != ""]).size and (i or not cells.str.isdigit().all()):
            raise InvalidArgument(
                f"Line {filled.index[0]} of {name} has a value in column {i + 1}, which has no "
                f"name.\nName the column, or put quotes around a value that holds {mark!r}."
            )
    return pd.concat(columns, axis=1) if columns else pd.DataFrame(columns=heads)


def _typed(cells: pd.Series, separator: str, what: str) -> pd.Series:
    """Returns a column as numbers or truth values if all its cells are such, and otherwise as text.

    It refuses ambiguous numbers and a spreadsheet's error marks. `separator` is the character
    between the sheet's columns, and `what` names the column in messages.
    """
    given = cells[~cells.str.lower().isin(_MISSING)].str.replace("\u2212", "-")
    given = given.str.replace("[\u00a0\u202f]", "", regex=True)  # Between thousands.
    # Spreadsheets write semicolons where the comma is the decimal mark.
    plain = given.str.replace(",", ".") if separator == ";" else given
    other = r"\." if separator == ";" else ","
    marked = given[given.str.contains(other)]
    digits = given.str.replace("[.,]", "", regex=True).str.fullmatch(r"[+-]?\d+").all()
    if digits and marked.size and (separator != ";" or marked.str.fullmatch(_GROUPED).all()):
        raise InvalidArgument(
            f"{what} has {marked.iloc[0]!r} in line {marked.index[0]}, which can be read in "
            "several ways.\nWrite numbers like 1234 or 1.5, or give the sheet as a DataFrame."
        )
    errors = given[given.str.fullmatch(_ERROR_MARK)]
    typed = _numbers(plain.drop(errors.index))
    if errors.size and (typed is not None or errors.size == given.size):
        raise InvalidArgument(
            f"{what} has {errors.iloc[0]!r} in line {errors.index[0]}, where a spreadsheet failed "
            "to give a value.\nMend that cell, or empty it."
        )
    # 1.1 and 1.10 are IDs, which as numbers would be one.
    if typed is None or (typed.dtype != bool and typed.nunique() < plain.nunique()):
        # Labels that look the same must be one category.
        return cells.str.normalize("NFC").str.replace("\u00a0", " ").where(cells != "")
    if typed.size < cells.size and typed.dtype.kind != "f":
        typed = typed.convert_dtypes()
    return typed.reindex(cells.index)


def _numbers(cells: pd.Series) -> pd.Series | None:
    """Returns the cells as truth values, integers or floats, or None if they are not all of one
    kind."""
    if cells.empty:
        return None
    if cells.str.lower().isin(["true", "false"]).all():
        return cells.str.lower() == "true"
    if cells.str.fullmatch(_WHOLE).all():
        return cells.map(int)
    return cells.map(float) if cells.str.fullmatch(_DECIMAL).all() else None

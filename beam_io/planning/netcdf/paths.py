"""Where in the store each group and variable lies."""

from collections.abc import Iterable

from beam_io.planning.chunking import base_name
from beam_io.planning.layout import safe_name
from beam_io.planning.netcdf.description import Description
from beam_io.planning.netcdf.pieces import Target


class Paths:
    def __init__(self, files: Iterable[Description]) -> None:
        self.groups = sorted({group for file in files for group, _ in file.attrs} | {""})

    def of(self, name: str) -> str:
        """A slash means a group only where the files declare one."""
        group = max((g for g in self.groups if not g or name.startswith(g + "/")), key=len)
        parts = [*group.split("/"), name[len(group) + 1 :]] if group else [name]
        return "/".join(map(safe_name, parts))

    def is_index(self, target: Target) -> bool:
        return [base_name(self.of(dim)) for dim in target.dims] == [base_name(target.path)]

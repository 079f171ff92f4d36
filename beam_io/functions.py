"""A user's function: finding it by name, and telling whether it has changed."""

import importlib
import os
import site
import sys
import sysconfig
import types
from collections.abc import Callable, Iterator
from typing import Any

import cloudpickle
import xxhash

from beam_io.errors import InvalidArgument
from beam_io.text import did_you_mean

_LIBRARIES = (sysconfig.get_path("stdlib"), *site.getsitepackages(), site.getusersitepackages())


def load(name: str) -> Callable[..., Any]:
    """Imports the function that "module:function" names, looking in the working folder first.

    The modules that it brings from there are pickled by value, so that workers need not have them.
    """
    module_name, _, attribute = name.rpartition(":")
    if not module_name or not attribute:
        raise InvalidArgument(f"--apply {name} is not like module:function.")
    module_name = module_name.removesuffix(".py").removeprefix("./").replace("/", ".")
    before, folder = set(sys.modules), os.getcwd()
    sys.path.insert(0, folder)
    try:
        module = importlib.import_module(module_name)
    except ModuleNotFoundError as error:
        raise InvalidArgument(
            f"--apply {name}: there is no module {error.name!r} in {folder} or among the "
            "installed packages."
        ) from None
    finally:
        sys.path.remove(folder)
    for new in (sys.modules[key] for key in sys.modules.keys() - before):
        if _is_users(new) and (new.__file__ or "").startswith(folder + os.sep):
            cloudpickle.register_pickle_by_value(new)
    if not callable(function := getattr(module, attribute, None)):
        raise InvalidArgument(
            f"--apply {name}: {module.__file__} has no function {attribute!r}."
            + did_you_mean(attribute, vars(module))
        )
    return function


def token(function: object) -> str:
    """A digest of the function's code and captured values, and of the user's code that it calls.

    A library's function counts by its name. Comments and line numbers do not count.
    """
    state = xxhash.xxh3_128()
    _Hasher(types.SimpleNamespace(write=state.update)).dump(function)
    return state.hexdigest()


class _Hasher(cloudpickle.Pickler):
    """Pickles a function to bytes that change only if its code or the values that it uses do."""

    def __init__(self, file: object) -> None:
        super().__init__(file, protocol=4)
        self._seen: set[int] = set()

    def persistent_id(self, part: object) -> object:
        """What stands for a part whose pickle would vary from run to run, or would be its name."""
        if isinstance(part, set | frozenset):
            return sorted(map(token, part))
        if isinstance(part, types.CodeType):
            return part.co_code, part.co_consts, part.co_names
        if isinstance(part, types.ModuleType):
            return part.__name__
        if not isinstance(part, types.FunctionType | type):
            return None
        if id(part) in self._seen or not _is_users(sys.modules.get(part.__module__)):
            closure = () if id(part) in self._seen else _captured(part)
            self._seen.add(id(part))
            return part.__module__, part.__qualname__, closure
        self._seen.add(id(part))
        if isinstance(part, type):
            members = {k: v for k, v in vars(part).items() if callable(v) or not k.startswith("_")}
            return part.__bases__, members
        names = sorted(set(_names(part.__code__)))
        used = [part.__globals__[name] for name in names if name in part.__globals__]
        for module in [m for m in used if isinstance(m, types.ModuleType) and _is_users(m)]:
            used += [vars(module)[name] for name in names if name in vars(module)]
        return part.__code__, part.__defaults__, part.__kwdefaults__, _captured(part), used


def _captured(part: object) -> list[object]:
    """The values in a function's closure."""
    # An empty cell cannot be read, and equals any other empty one.
    cells = getattr(part, "__closure__", None) or ()
    return [cell.cell_contents for cell in cells if cell != types.CellType()]


def _names(code: types.CodeType) -> Iterator[str]:
    """The global and attribute names that the code, or code nested in it, refers to."""
    yield from code.co_names
    for inner in code.co_consts:
        if isinstance(inner, types.CodeType):
            yield from _names(inner)


def _is_users(module: types.ModuleType | None) -> bool:
    """Whether the module is the user's own, and not of the standard or an installed library."""
    if module is None or module.__name__ == "__main__":
        return True
    path = getattr(module, "__file__", None)
    return path is not None and not path.startswith(_LIBRARIES)

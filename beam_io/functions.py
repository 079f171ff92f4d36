"""A user's function: finding it by name, and telling whether it has changed."""

import collections
import contextlib
import dis
import functools
import importlib
import importlib.util
import itertools
import os
import pathlib
import pickle
import re
import site
import sys
import sysconfig
import types
from collections.abc import Callable, Iterable, Iterator
from typing import Any, Self, TypeGuard

import cloudpickle
import xxhash

from beam_io.errors import InvalidArgument
from beam_io.text import MiB, did_you_mean
from beam_io.values import digest

_LIBRARIES = (sysconfig.get_path("stdlib"), *site.getsitepackages(), site.getusersitepackages())
_CACHED = type(functools.cache(len))
"""The type of a function under `functools.cache`, which would be pickled by its name alone."""
_DEFINITIONS = (int, float, str, property, classmethod, functools.cached_property)
"""The kinds of private member of a class that count, besides callables. Others may be its state."""
_DATA_FILE = re.compile(r"\.\w{1,8}$")
_MOST_TEXTS = 10_000
_MOST_SIDE_FILES = 32
_SIDE_FILE_MIB = 256
"""So much of a side file is read, which keeps a launch quick. The rest counts by its size."""


def load(name: str, flag: str = "--apply") -> Callable[..., Any]:
    """Imports the function that "module:function" names, looking in the working folder first.

    The modules that it brings from there are pickled by value, so that workers need not have them.
    """
    module_name, _, attribute = name.rpartition(":")
    if not module_name or not attribute:
        raise InvalidArgument(f"{flag} {name} is not like module:function.")
    module_name = module_name.removesuffix(".py").removeprefix("./").replace("/", ".")
    before, folder = set(sys.modules), os.getcwd()
    sys.path.insert(0, folder)
    try:
        module = importlib.import_module(module_name)
    except ModuleNotFoundError as error:
        raise InvalidArgument(
            f"{flag} {name}: there is no module {error.name!r} in {folder} or among the "
            "installed packages."
        ) from None
    finally:
        # It stays for imports within the function, but last, where it hides no library.
        sys.path.remove(folder)
        sys.path += [folder] * (folder not in sys.path)
    for new in (sys.modules[key] for key in sys.modules.keys() - before):
        if _is_users(new) and (new.__file__ or "").startswith(folder + os.sep):
            cloudpickle.register_pickle_by_value(new)
    if not callable(function := getattr(module, attribute, None)):
        raise InvalidArgument(
            f"{flag} {name}: {module.__file__} has no function {attribute!r}."
            + did_you_mean(attribute, vars(module))
        )
    return function


def token(function: object) -> str:
    """A digest of the function's code and captured values, and of the user's code that it calls.

    A library's function counts by its name. Comments and line numbers do not count.
    """
    return _Hasher.of(function).state.hexdigest()


def side_files(function: object) -> dict[str, str]:
    """Digests, by their names, the local files that the function's code or captured values name.

    A name is looked for in the working folder, beside the user's modules, and in the folders that
    the function names, so that `os.path.join(HERE, "mask.nc")` is found too.
    """
    texts, modules = (seen := _Hasher.of(function)).texts, sorted(seen.modules)
    folders = dict.fromkeys(["", *map(os.path.dirname, modules), *filter(os.path.isdir, texts)])
    names = [text for text in texts if _DATA_FILE.search(text)]
    # An f-string leaves "/mask.nc" of f"{HERE}/mask.nc".
    paths = (f"{folder}/{name}" if folder else name for name in names for folder in folders)
    found = dict.fromkeys(os.path.abspath(path) for path in paths if os.path.isfile(path))
    digests = collections.defaultdict(set)
    for path in itertools.islice((own for own in found if own not in modules), _MOST_SIDE_FILES):
        with contextlib.suppress(OSError), open(path, "rb") as file:
            state = xxhash.xxh3_128(seed=os.path.getsize(path))
            for block in itertools.islice(iter(lambda: file.read(MiB), b""), _SIDE_FILE_MIB):
                state.update(block)
            digests[os.path.basename(path)].add(state.hexdigest())
    return {name: digest(sorted(own)) for name, own in sorted(digests.items())}


class _Hasher(cloudpickle.Pickler):
    """Pickles a function to bytes that change only if its code or the values that it uses do."""

    def __init__(self) -> None:
        self.state = xxhash.xxh3_128()
        super().__init__(types.SimpleNamespace(write=self.state.update), protocol=4)
        self._seen: set[int] = set()
        self.texts: dict[str, None] = {}
        """The texts and paths that it has met, in order."""
        self.modules: set[str] = set()
        """The files of the user's functions that it has met."""

    @classmethod
    def of(cls, function: object) -> Self:
        hasher = cls()
        hasher.dump(function)
        return hasher

    def reducer_override(self, part: object) -> object:
        """Lets what cannot be pickled, such as a lock or a connection, count by its type."""
        reduce = self.dispatch_table.get(type(part))
        try:
            return reduce(part) if reduce else part.__reduce_ex__(4)
        except (TypeError, RuntimeError, pickle.PicklingError):
            return str, (type(part).__qualname__,)

    def persistent_id(self, part: object) -> object:
        """What stands for a part whose pickle would vary from run to run, or would be its name."""
        if isinstance(part, str | pathlib.PurePath) and len(self.texts) < _MOST_TEXTS:
            self.texts[str(part)] = None
        if isinstance(part, set | frozenset):
            return sorted(map(token, part))
        if isinstance(part, types.CodeType):
            return part.co_code, part.co_consts, part.co_names
        if isinstance(part, types.ModuleType):
            return part.__name__
        if isinstance(part, _CACHED) and _is_users(sys.modules.get(part.__module__)):
            return (part.__wrapped__,)
        if not isinstance(part, types.FunctionType | type):
            return None
        if id(part) in self._seen or not _is_users(sys.modules.get(part.__module__)):
            closure = () if id(part) in self._seen else _captured(part)
            self._seen.add(id(part))
            return part.__module__, part.__qualname__, closure
        self._seen.add(id(part))
        if isinstance(part, type):
            return part.__bases__, {k: v for k, v in vars(part).items() if _counts(k, v)}
        self.modules.add(os.path.abspath(part.__code__.co_filename))
        return part.__code__, part.__defaults__, part.__kwdefaults__, _captured(part), _used(part)


def _counts(name: str, member: object) -> bool:
    """Whether a member of a class is part of what the class does."""
    if callable(member) or not name.startswith("_"):
        return True
    return not name.endswith("_") and isinstance(member, _DEFINITIONS)


def _used(function: types.FunctionType) -> list[object]:
    """The values that a function may name, among its globals and in the user's own modules."""
    codes = list(_with_nested(function.__code__))
    names = sorted({name for code in codes for name in code.co_names})
    used = [function.__globals__[name] for name in names if name in function.__globals__]
    used += [module for code in codes for module in _imported(code, function.__globals__)]
    used += [value for value in _captured(function) if _is_users_module(value)]
    visited = set()
    for value in used:  # It grows meanwhile, so that the modules within a package are visited too.
        if _is_users_module(value) and value not in visited:
            visited.add(value)
            used += [vars(value)[name] for name in names if name in vars(value)]
    return used


def _imported(code: types.CodeType, scope: dict[str, Any]) -> Iterator[types.ModuleType]:
    """Imports and yields the user's own modules that the code imports as it runs."""
    steps = [step for step in dis.get_instructions(code) if step.opname != "EXTENDED_ARG"]
    for level, members, step in zip(steps, steps[1:], steps[2:], strict=False):
        if step.opname == "IMPORT_NAME" and (level.argval or _is_users_package(step.argval)):
            # A module that only workers can import cannot be seen into from here.
            with contextlib.suppress(Exception):
                yield __import__(step.argval, scope, None, members.argval or (), level.argval)


def _captured(part: object) -> list[object]:
    """The values in a function's closure."""
    # An empty cell cannot be read, and equals any other empty one.
    cells = getattr(part, "__closure__", None) or ()
    return [cell.cell_contents for cell in cells if cell != types.CellType()]


def _with_nested(code: types.CodeType) -> Iterator[types.CodeType]:
    """Yields the code, and that of the functions and classes which are defined within it."""
    yield code
    for inner in code.co_consts:
        if isinstance(inner, types.CodeType):
            yield from _with_nested(inner)


def _is_users_package(name: str) -> bool:
    """Whether importing the name would run the user's own code. This imports nothing."""
    if (top := name.partition(".")[0]) in sys.modules:
        return _is_users_module(sys.modules[top])
    if (spec := importlib.util.find_spec(top)) is None:
        return False
    return _any_is_users([spec.origin] if spec.has_location else spec.submodule_search_locations)


def _is_users_module(value: object) -> TypeGuard[types.ModuleType]:
    return isinstance(value, types.ModuleType) and _is_users(value)


def _is_users(module: types.ModuleType | None) -> bool:
    """Whether the module is the user's own, and not of the standard or an installed library."""
    if module is None or module.__name__ == "__main__":
        return True
    # A folder without __init__.py is a package that has no file.
    path = getattr(module, "__file__", None)
    return _any_is_users([path] if path else getattr(module, "__path__", None))


def _any_is_users(paths: Iterable[str | None] | None) -> bool:
    return any(path and not path.startswith(_LIBRARIES) for path in paths or ())

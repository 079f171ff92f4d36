"""A function's token follows the user's own code, however the function reaches it."""

import importlib
import sys

import pytest

from beam_io.functions import side_files, token
from tests.support import climate
from tests.support.command import beam_io as command

HELPER = "def k():\n    return FACTOR\n"
WAYS = {
    "cached": {
        "own.py": f"import functools\n@functools.cache\n{HELPER}def f(x):\n    return x * k()\n"
    },
    "imported within": {
        "own.py": "def f(x):\n    import conf\n    return x * conf.k()\n",
        "conf.py": HELPER,
    },
    "a name imported within": {
        "own.py": "def f(x):\n    from pkg.conf import k\n    return x * k()\n",
        "pkg/conf.py": HELPER,
    },
    "imported relatively": {
        "own.py": "from pkg.inner import f\n",
        "pkg/__init__.py": "",
        "pkg/inner.py": "def f(x):\n    from . import conf\n    return x * conf.k()\n",
        "pkg/conf.py": HELPER,
    },
    "through a package": {
        "own.py": "import pkg.conf\ndef f(x):\n    return x * pkg.conf.k()\n",
        "pkg/conf.py": HELPER,
    },
    "in a captured module": {
        "own.py": "def make():\n    import conf\n    return lambda x: x * conf.k()\nf = make()\n",
        "conf.py": HELPER,
    },
    "beside a lock": {
        "own.py": "def f(x):\n    import conf\n    with conf.lock:\n        return conf.k()\n",
        "conf.py": f"import threading\nlock = threading.Lock()\n{HELPER}",
    },
    "a private constant": {"own.py": "class C:\n    _K = FACTOR\ndef f(x):\n    return x * C._K\n"},
}


def token_of(folder, files, factor, digested=token):
    for name, text in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text.replace("FACTOR", str(factor)))
    with pytest.MonkeyPatch.context() as patch:
        patch.syspath_prepend(folder)
        patch.setattr(sys, "dont_write_bytecode", True)
        try:
            return digested(importlib.import_module("own").f)
        finally:
            for name in [n for n in sys.modules if n.split(".")[0] in ("own", "conf", "pkg")]:
                del sys.modules[name]


@pytest.mark.parametrize("files", WAYS.values(), ids=WAYS)
def test_the_token_changes_with_a_helper_and_not_with_its_folder(tmp_path, files):
    first = token_of(tmp_path / "a", files, 2)
    assert token_of(tmp_path / "b", files, 2) == first
    assert token_of(tmp_path / "b", files, 1000) != first


def test_an_import_that_only_workers_have_is_passed_over(tmp_path):
    files = {"own.py": "def f(x):\n    import elsewhere\n    return x * FACTOR\n"}
    assert token_of(tmp_path, files, 2) != token_of(tmp_path, files, 3)


@pytest.mark.parametrize(
    "path",
    [
        "'aux/k.txt'",
        "os.path.join(HERE, 'aux', 'k.txt')",
        "f'{HERE}/aux/k.txt'",
        "AUX / 'k.txt'",
        "WHOLE",
    ],
)
def test_a_side_file_counts_by_its_contents(tmp_path, monkeypatch, path):
    own = (
        "import os, pathlib\nHERE = os.path.dirname(__file__)\nAUX = pathlib.Path(HERE, 'aux')\n"
        f"WHOLE = AUX / 'k.txt'\ndef f(x):\n    return x * float(open({path}).read())\n"
    )
    files = {"own.py": own, "aux/k.txt": "FACTOR"}
    monkeypatch.chdir(tmp_path)
    first = token_of(tmp_path, files, 2, side_files)
    assert list(first) == ["k.txt"]
    assert token_of(tmp_path, files, 2, side_files) == first
    assert token_of(tmp_path, files, 3, side_files) != first


@pytest.mark.slow
def test_the_command_follows_an_import_within_the_function(tmp_path, monkeypatch):
    def job(file, factor, status):
        for name, text in WAYS["imported within"].items():
            (tmp_path / name).write_text(text.replace("FACTOR", str(factor)))
        flags = "--apply", "own:f", "--target", "out.zarr", "--if-exists", "append"
        return command("netcdf", file, *flags, "--workers", "2", status=status).err

    monkeypatch.chdir(tmp_path)
    first, second = climate.series(tmp_path / "in", [3, 3])
    job(first, 2, status=0)
    assert "another function" in job(second, 1000, status=1)
    climate.assert_same_values(climate.stored("out.zarr").tas, climate.maps(0, 3).tas * 2)

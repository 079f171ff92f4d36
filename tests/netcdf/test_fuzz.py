"""Any file gives the netCDF library's values or a clear refusal, in bounded time and memory.

BEAM_IO_EXAMPLES sets how many files each property tries.
"""

import contextlib
import signal
import uuid

import h5py
import pytest
from hypothesis import example, given
from hypothesis import strategies as st

from tests.faults import capped, fuzzing
from tests.faults.capped import Broke, Capped
from tests.faults.fuzzing import CLASSIC


class Readers(contextlib.ExitStack):
    def __init__(self, folder):
        super().__init__()
        self._folder = folder
        self.sound = {f: fuzzing.write_sound(folder / f, f) for f in (*CLASSIC, "NETCDF4")}
        # The library often fails, and starting our reader afresh each time would be slow.
        self.call, self._call_library = self.enter_context(Capped()), self.enter_context(Capped())

    def file(self, data):
        (path := self._folder / f"{uuid.uuid4().hex}.nc").write_bytes(data)
        return path

    def judge(self, path):
        """The refusal, if there is one."""
        found = self.call(fuzzing.by_beam_io, path)
        if isinstance(found, str):
            assert path.name in found
            assert "\n" in found, "it gives no remedy"
            return found
        try:
            fuzzing.assert_agree(found, self._call_library(fuzzing.by_netcdf, path))
        except Broke as error:
            if h5py.is_hdf5(path):
                fuzzing.assert_values_of_h5py(found, path)
            elif "UnicodeDecodeError" not in str(
                error
            ):  # Its Python binding takes no Latin-1 name.
                raise
        return None


@pytest.fixture(scope="module")
def readers(tmp_path_factory):
    with Readers(tmp_path_factory.mktemp("fuzz")) as made:
        yield made


@pytest.mark.parametrize("format", [*CLASSIC, "NETCDF4"])
def test_the_sound_files_are_read(readers, format):
    assert readers.judge(readers.file(readers.sound[format])) is None


@given(st.sampled_from(CLASSIC), fuzzing.byte_edits)
@example(CLASSIC[0], [(8, 4, bytes(4))]).via("a list with another tag")
@example(CLASSIC[0], [(356, 4, bytes(4))]).via("values inside the header")
@example(CLASSIC[0], [(364, 4, bytes(4))]).via("an empty name")
@example(CLASSIC[1], [(24, 4, (4).to_bytes(4))]).via("records with fixed offsets")
@example(CLASSIC[2], [(28, 4, (2).to_bytes(4))]).via("a name with its zero")
def test_a_classic_file_with_damaged_bytes(readers, format, edits):
    readers.judge(readers.file(fuzzing.edit_bytes(readers.sound[format], edits)))


@given(fuzzing.byte_edits)
def test_a_netcdf4_file_with_damaged_bytes(readers, edits):
    readers.judge(readers.file(fuzzing.edit_bytes(readers.sound["NETCDF4"], edits)))


@pytest.mark.slow
@given(fuzzing.structure_edits)
@example([("delete", "x")])
@example([("attribute", "x", "_Netcdf4Dimid", [1, 9])])
@example([("attribute", "a", "_Netcdf4Coordinates", [0, 0])])
@example([("resize", "a", 2**40)])
@example([("link", "l", "g")])
@example([("link", "g/l", "/")])
def test_an_hdf5_file_that_bends_the_conventions_of_netcdf4(readers, edits):
    fuzzing.edit_structure(path := readers.file(readers.sound["NETCDF4"]), edits)
    readers.judge(path)


def test_links_that_multiply_are_refused(readers):
    with h5py.File(path := readers.file(b""), "w") as file:
        group = file
        for _ in range(40):
            group["b"] = group.create_group("a")
            group = group["a"]
    assert "links lead to the group" in readers.judge(path)


def test_the_cap_on_memory_holds(readers):
    with pytest.raises(Broke, match="MemoryError"):
        readers.call(bytearray, 2 * capped.BYTES)


@pytest.mark.slow
def test_the_cap_on_time_holds(readers):
    with pytest.raises(Broke, match=f"ended with {-signal.SIGXCPU}"):
        readers.call(sum, range(2**60))

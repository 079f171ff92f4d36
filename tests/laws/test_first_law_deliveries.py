"""Nothing is lost, however the files are packed, and a damaged delivery gives no wrong store."""

import gzip

import anndata
import numpy as np
import pytest
import scanpy

from beam_io import BeamIOError, ListFiles
from tests.support import cells, serial, slow
from tests.support.formats import Archive
from tests.support.packing import FORMS, mtx, pack


def deliver(random, samples, folder):
    """Packs runs of samples, each a list of files, and returns the archives."""
    cuts = np.flatnonzero(random.random(len(samples) - 1) < 0.4) + 1
    archives = []
    for number, some in enumerate(np.split(np.arange(len(samples)), cuts)):
        members = {"README": b"About", "__MACOSX/._x": b"?"}
        for at in random.permutation(some):
            place, gzipped = f"{at}/" * random.integers(1, 3), random.random() < 0.3
            for file in samples[at]:
                data = file.read_bytes()
                members[place + file.name + ".gz" * gzipped] = (
                    gzip.compress(data) if gzipped else data
                )
        form = str(random.choice(FORMS))
        archives.append(pack(folder / f"{number}.{random.choice([form, 'nc'])}", members, form))
    return archives


@pytest.mark.parametrize("seed", [0, *map(slow, range(1, 8))])
@pytest.mark.parametrize("damage", [None, slow("cut"), slow("flipped")])
@pytest.mark.parametrize("what", [slow("netcdf"), slow("h5ad"), "mtx"])
def test_a_delivery_is_stored_whole_or_refused(tmp_path, target, what, damage, seed):
    random = np.random.default_rng([seed, *f"{what}{damage}".encode()])
    if what == "mtx":
        samples = [mtx(tmp_path / str(i), version=2, gzipped=False, seed=i) for i in range(4)]
    else:
        files = Archive.make(what, tmp_path / "files")
        samples = [[file] for file in files.files]
    archive = deliver(random, samples, tmp_path / "in")[-1]
    data = bytearray(archive.read_bytes())
    at = random.integers(1, len(data))
    if damage == "cut":
        del data[at:]
    elif damage and b"ustar" not in data:  # A plain tar has no checksum of its members.
        data[at] ^= 1 << random.integers(8)
    archive.write_bytes(data)
    convert = serial.netcdf if what == "netcdf" else serial.h5ad
    try:
        convert(list(serial.Pipeline() | ListFiles(tmp_path / "in")), target)
    except BeamIOError:
        assert damage
        return
    if what == "mtx":
        expected = anndata.concat([scanpy.read_10x_mtx(own[0].parent) for own in samples])
        np.testing.assert_array_equal(cells.stored(target).X.toarray(), expected.X.toarray())
        assert list(cells.stored(target).obs_names) == list(expected.obs_names)
    else:
        files.assert_stored(target)

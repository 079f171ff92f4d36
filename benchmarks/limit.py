"""Bare scripts: two processes that only inflate, rearrange, compress and write the main array.

    python benchmarks/limit.py SOURCE_FOLDER TARGET CHUNKS_AS_JSON

There is no Beam, no check, no checksum and no metadata. It knows how inputs.py writes its files.
"""

import itertools
import json
import multiprocessing
import sys
from pathlib import Path

import deflate
import h5py
import numcodecs
import numpy as np

LZ4 = numcodecs.Blosc("lz4", 5, numcodecs.Blosc.SHUFFLE)
numcodecs.blosc.use_threads = False
Step = tuple[Path, int]


def inflate(dataset: h5py.Dataset, start: tuple[int, ...], out: np.ndarray, shuffle: bool) -> None:
    data = deflate.zlib_decompress(dataset.id.read_direct_chunk(start)[1], out.nbytes)
    raw, into = np.frombuffer(data, "u1"), out.reshape(-1).view("u1")
    if not shuffle:
        into[:] = raw
        return
    for byte, plane in enumerate(raw.reshape(out.itemsize, -1)):
        into[byte :: out.itemsize] = plane


def _maps(file: h5py.File) -> h5py.Dataset:
    return file["tas" if "tas" in file else "sst"]


def _read(steps: list[Step], length: int) -> np.ndarray:
    out, rows = None, itertools.count()
    for path, own in itertools.groupby(steps, key=lambda step: step[0]):
        with h5py.File(path) as file:
            maps = _maps(file)
            out = np.zeros((length, *maps.shape[1:]), maps.dtype) if out is None else out
            for _, step in own:
                inflate(maps, (step, 0, 0), out[next(rows)], shuffle=True)
    return out


def _steps(path: Path) -> list[Step]:
    if path.name.startswith("sst"):
        return [(path, 0)]
    with h5py.File(path) as file:
        return [(path, step) for step in range(len(_maps(file)))]


def _block(steps: list[Step], length: int, key: Path) -> None:
    key.write_bytes(LZ4.encode(_read(steps, length)))


def _scatter(steps: list[Step], lat: int, scratch: Path) -> tuple[int, ...]:
    values = _read(steps, len(steps))
    for band, start in enumerate(range(0, values.shape[1], lat)):
        values[:, start : start + lat].copy().tofile(f"{scratch}-{band}")
    return values.shape


def _gather(parts: list[Path], shape: tuple[int, ...], lon: int, key: Path) -> None:
    band, at = np.empty(shape, "f4"), 0
    for part in parts:
        with part.open("rb") as file:
            at += file.readinto(band.reshape(-1).view("u1")[at:])
        part.unlink()
    for index, start in enumerate(range(0, shape[2], lon)):
        Path(f"{key}.{index}").write_bytes(LZ4.encode(band[:, :, start : start + lon].copy()))


def _matrix(path: Path, target: Path) -> None:
    with h5py.File(path) as file:
        for name in ("data", "indices"):
            dataset = file["X"][name]
            (size,), (chunk,) = dataset.shape, dataset.chunks
            values = np.empty((-(-size // chunk), chunk), dataset.dtype)
            for index, out in enumerate(values):
                inflate(dataset, (index * chunk,), out, shuffle=False)
            (target / f"{path.stem}.{name}").write_bytes(LZ4.encode(values.reshape(-1)[:size]))


def main(folder: Path, target: Path, chunks: dict[str, int]) -> None:
    files = sorted(folder.iterdir())
    target.mkdir()
    with multiprocessing.get_context("fork").Pool(2) as pool:
        if not chunks:
            pool.starmap(_matrix, [(path, target) for path in files], 1)
        elif (length := chunks["time"]) > 0:
            steps = [step for path in files for step in _steps(path)]
            blocks = enumerate(steps[at : at + length] for at in range(0, len(steps), length))
            pool.starmap(_block, [(own, length, target / f"{n}.0.0") for n, own in blocks], 1)
        else:
            lat, scratch = chunks["lat"], [target / path.stem for path in files]
            tasks = [(_steps(path), lat, own) for path, own in zip(files, scratch, strict=True)]
            shapes = pool.starmap(_scatter, tasks, 1)
            shape = sum(own[0] for own in shapes), lat, shapes[0][2]
            bands = [
                ([Path(f"{own}-{n}") for own in scratch], shape, chunks["lon"], target / f"0.{n}")
                for n in range(shapes[0][1] // lat)
            ]
            pool.starmap(_gather, bands, 1)


if __name__ == "__main__":
    main(Path(sys.argv[1]), Path(sys.argv[2]), json.loads(sys.argv[3]))

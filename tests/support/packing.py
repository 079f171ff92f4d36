"""Archives and mtx samples, written by the standard library and by SciPy."""

import gzip
import io
import tarfile
import zipfile
from pathlib import Path

import numpy as np
import scipy.io
import scipy.sparse

FORMS = ("zip", "tar", "tar.gz", "tar.bz2", "tar.xz")


def pack(path, members, form=None, method=zipfile.ZIP_DEFLATED):
    """Writes an archive of files, or of a mapping from names to files or bytes."""
    form = form or path.name.partition(".")[2]
    named = members if isinstance(members, dict) else {file.name: file for file in members}
    data = {n: own.read_bytes() if isinstance(own, Path) else own for n, own in named.items()}
    path.parent.mkdir(parents=True, exist_ok=True)
    if form == "zip":
        with zipfile.ZipFile(path, "w", method) as file:
            for name, own in data.items():
                file.writestr(name, own)
        return path
    with tarfile.open(path, "w:" + form.partition(".")[2]) as file:
        for name, own in data.items():
            (info := tarfile.TarInfo(name)).size = len(own)
            file.addfile(info, io.BytesIO(own))
    return path


def mtx(folder, prefix="", suffix="", version=3, gzipped=True, seed=0, cells=7, genes=5):
    """Writes one sample, and returns its matrix, barcodes and features files."""
    counts = np.random.default_rng(seed).poisson(0.8, (genes, cells))
    scipy.io.mmwrite(matrix := io.BytesIO(), scipy.sparse.coo_matrix(counts), symmetry="general")
    kinds = ["\tAntibody Capture", *["\tGene Expression"] * genes] if version == 3 else [""] * genes
    texts = {
        "matrix{}.mtx": matrix.getvalue(),
        "barcodes{}.tsv": "".join(f"ACGT{seed}_{i}-1\n" for i in range(cells)).encode(),
        ("features{}.tsv" if version == 3 else "genes{}.tsv"): "".join(
            f"ENSG{i:05}\t{'NA' if i == 1 else f'G{i}'}{kinds[i]}\n" for i in range(genes)
        ).encode(),
    }
    folder.mkdir(parents=True, exist_ok=True)
    paths = [folder / (prefix + name.format(suffix) + ".gz" * gzipped) for name in texts]
    for path, text in zip(paths, texts.values(), strict=True):
        path.write_bytes(gzip.compress(text) if gzipped else text)
    return paths

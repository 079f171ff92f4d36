"""The files of several stores, in either format, and a job that writes them all."""

from dataclasses import dataclass
from pathlib import Path

import pytest

import beam_io
from tests.support import cells, climate, repositories, serial
from tests.support.formats import Archive

FROM_NAME = "{model}_{}"


@dataclass
class Catalogue:
    kind: str
    folder: Path
    archives: dict[str, Archive]

    @classmethod
    def make(cls, kind, folder, models="abc", count=3):
        """Each model's files have the same steps or cells as the others', and other values."""
        archives = {}
        (folder / "in").mkdir(parents=True)
        for seed, model in enumerate(models):
            made = Archive.make(kind, folder / f"made{seed}", count, seed=10 * seed)
            files = [file.rename(folder / "in" / f"{model}_{file.name}") for file in made.files]
            archives[model] = Archive(kind, files)
        return cls(kind, folder, archives)

    @property
    def out(self):
        return self.folder / "out"

    @property
    def files(self):
        return [file for archive in self.archives.values() for file in archive.files]

    def opened(self, files=None, pipeline=None, **options):
        urls = (pipeline or serial.Pipeline()).create(list(map(str, files or self.files)))
        return urls | Archive(self.kind, []).opener(**{"from_name": FROM_NAME} | options)

    def writer(self, target=None, **options):
        return Archive(self.kind, []).writer(target or self.out / "{model}.zarr", **options)

    def write(self, files=None, target=None, **options):
        return finish(self.opened(files) | self.writer(target, **options))

    def spoil(self, model):
        """Gives a model a file that conflicts with its others."""
        last = self.archives[model].files[-1]
        if self.kind == "netcdf":
            dataset = climate.read(last)
            dataset.tas.attrs["units"] = "degC"
            climate.save(dataset, last)
        else:
            cells.save(cells.sample("x", genes="WXYZ"), last)

    def assert_stored(self, model, files=None, place=None, icechunk=False):
        place = place or self.out / f"{model}.zarr"
        files = files or self.archives[model].files
        if self.kind == "netcdf":
            found = (repositories.dataset if icechunk else climate.stored)(place)
            climate.assert_equal(found.drop_vars("model", errors="ignore"), climate.joined(files))
        else:
            found = (repositories.atlas if icechunk else cells.stored)(place)
            found.obs = found.obs.drop(columns="model", errors="ignore")
            cells.assert_concatenation(found, cells.concatenated(files))


def finish(results):
    """Runs a job with many stores to its end, and returns the results by their stores' names."""
    found = {Path(result.target).stem: result for result in results}
    results.pipeline.steps["Conclude"].once()
    return found


def failure(results, kind=beam_io.BeamIOError):
    """Runs a job in which some stores fail, and returns its error's text."""
    with pytest.raises(kind) as raised:
        finish(results)
    return str(raised.value)

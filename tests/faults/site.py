"""Where one process runs its schedules: sources, a web server, a disk and a bucket."""

import contextlib
import functools
import os
import shutil

import fsspec

from tests.faults import hooks, jobs, repository
from tests.faults.judge import Judge
from tests.support import services
from tests.support.server import Server


class Disk:
    """The folder that holds the target, with whatever a job puts beside that."""

    options = None

    def __init__(self, folder):
        self._folder, self.target = folder, str(folder / "store.zarr")

    def url(self, name):
        return str(self._folder / name)

    def save(self):
        """Returns each file's bytes, and None for each folder."""
        found = {}
        for parent, folders, names in os.walk(self._folder):
            prefix = f"{parent}/"[len(str(self._folder)) + 1 :]
            found |= {prefix + name: None for name in folders}
            for name in names:
                with open(f"{parent}/{name}", "rb") as file:
                    found[prefix + name] = file.read()
        return found

    def restore(self, saved):
        shutil.rmtree(self._folder, ignore_errors=True)
        self._folder.mkdir()
        for key, data in saved.items():
            path = self._folder / key
            path.mkdir() if data is None else path.write_bytes(data)


class Bucket:
    def __init__(self, options):
        self.options = options
        self._fs = fsspec.filesystem("gs", use_listings_cache=False, **options)
        self._fs.mkdir("out")

    def url(self, name):
        return f"gs://out/{name}"

    def save(self):
        paths = self._fs.find("out")
        found = self._fs.cat_ranges(paths, None, None, on_error="raise") if paths else []
        return {path.removeprefix("out/"): data for path, data in zip(paths, found, strict=True)}

    def restore(self, saved):
        for path in self._fs.find("out"):
            self._fs.rm_file(path)
        for key, data in saved.items():
            self._fs.pipe_file(f"out/{key}", data)


class Site(contextlib.ExitStack):
    def __init__(self, root):
        super().__init__()
        self.root, self._disk, self.memo = root, Disk(root / "out"), {}
        jobs.write_sources(originals := root / "originals")
        self.judge = Judge(originals)
        shutil.copytree(originals, root / "in")
        self._server = self.enter_context(Server(root / "in"))
        self.enter_context(hooks.installed(root, self._disk.target))

    @functools.cached_property
    def _bucket(self):
        return Bucket(self.enter_context(services.fake_gcs(self.root)))

    def place(self, job):
        return self._bucket if job.in_bucket else self._disk

    def url(self, name, over_http):
        return self._server.url(name) if over_http else str(self.root / "in" / name)

    def serve(self, timeout=30, **misbehaviour):
        """Sets how the next download goes."""
        os.environ["BEAM_IO_TIMEOUT"] = str(timeout)
        self._server.requests.clear()
        self._server.before = lambda request: vars(request).update(
            misbehaviour if request.method == "GET" else {}
        )

    def put_source(self, name, version, job):
        """Overwrites a source in place, so that a reader that has it open gets a mixture."""
        suffix = job.suffixes[-1]
        original = self.root / "originals" / f"{version}.{suffix}"
        shutil.copy2(original, self.root / "in" / f"{name}.{suffix}")

    def reset(self, job, saved):
        self.serve()
        self.place(job).restore(saved)
        shutil.rmtree(self.root / "staging", ignore_errors=True)
        for name in jobs.SWAPPED:
            self.put_source(name, name, job)

    def objects(self, job):
        """Returns the objects of the target, or of its main branch."""
        if job.icechunk:
            commits = repository.history(target := self.place(job).target)
            return repository.objects(target, commits[0].id) if commits else {}
        saved = self.place(job).save().items()
        if job.references == "json":
            return {key: data for key, data in saved if key == job.store}
        inside = f"{job.store}/"
        return {
            k.removeprefix(inside): v for k, v in saved if k.startswith(inside) and v is not None
        }

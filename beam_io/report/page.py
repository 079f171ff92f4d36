"""This module renders the page. All text is cleared of secrets on its way there, and then
escaped."""

from collections.abc import Mapping

import jinja2

from beam_io.engine.layout import WARNING
from beam_io.manifest.sources import SourceRecord
from beam_io.quiet import quiet
from beam_io.report import tables
from beam_io.report.atlas import Atlas
from beam_io.report.coordinates import Dataset
from beam_io.report.previews import Previews
from beam_io.report.sampling import Sampler
from beam_io.report.timeline import make_timeline
from beam_io.storage.backend import Options
from beam_io.storage.location import Location
from beam_io.storage.secrets import scrub
from beam_io.targets.stored import CommittedStore
from beam_io.targets.stores import open_store
from beam_io.text import count, format_size

_LONGEST_TEXT = 2000
_MOST_NOTES = 100


@quiet()  # Libraries remark on odd values and calendars, which the page simply shows.
def render(location: Location, source_options: Options | None = None) -> tuple[bytes, list[str]]:
    """Returns the page about a store, and its warnings. `source_options` are the storage options
    for the files that references point into."""
    stored = open_store(location)
    manifest, sampler = stored.manifest, Sampler(stored, location, source_options)
    folder, sources = tables.source_files(stored.sources)
    # The page names the sources' folder once.
    said = [note.replace(folder, "") if len(folder) > 1 else note for note in manifest.result.notes]
    notes = [note for note in said if not note.startswith(WARNING)]
    warnings = [note.removeprefix(WARNING) for note in said if note.startswith(WARNING)]
    if earlier := len(set(manifest.skipped) - set(manifest.result.skipped)):
        warnings.append(
            f"Earlier jobs skipped {count(earlier, 'file')} that the store still lacks."
        )
    own: Mapping[str, object]
    if manifest.format == "h5ad":
        template, own = "atlas.html", {"atlas": Atlas(stored, sampler, warnings)}
    else:
        template, own = "dataset.html", _dataset(stored, sampler, sources, warnings)
    warnings = list(dict.fromkeys(warnings))
    page = _templates().get_template(template)
    text = page.render(
        own,
        name=stored.name,
        manifest=manifest,
        warnings=warnings,
        notes=notes,
        most_notes=_MOST_NOTES,
        arrays=tables.array_rows(stored),
        size=sum(array.nbytes for array in stored.arrays.values()),
        stored_size=sum(size for size, _ in manifest.objects.values()),
        virtual=any(array.virtual for array in stored.arrays.values()),
        folder=folder,
        sources=sources,
        source_size=sum(source.size or 0 for source in sources),
        most_sources=tables.MOST_SOURCES,
        decoded=sampler.decoded,
    )
    return text.encode(errors="replace"), warnings


def _dataset(
    stored: CommittedStore, sampler: Sampler, sources: list[SourceRecord], warnings: list[str]
) -> Mapping[str, object]:
    """Returns the values that `dataset.html` needs, and adds a warning if the timeline has gaps."""
    dataset = Dataset(stored, sampler, warnings)
    timeline = make_timeline(dataset, sources, getattr(stored.state, "filled", {}))
    # The last job has warned only of the gaps that it made.
    if timeline and timeline.gaps:
        gaps = f"{timeline.dim!r} has {count(timeline.gaps, 'gap')}"
        if not any(warning.startswith(gaps) for warning in warnings):
            warnings.append(f"{gaps}, which the timeline shows.")
    title = str(stored.groups[""].get("title", ""))
    return {"title": title, "timeline": timeline, "variables": Previews(dataset)}


def _fit_to_show(value: object) -> object:
    """Removes secrets from text and shortens it. Attributes may quote a signed URL, or be very
    long."""
    if type(value) is not str:
        return value
    text = scrub(value[: 10 * _LONGEST_TEXT])
    return text if len(text) <= _LONGEST_TEXT else text[:_LONGEST_TEXT] + "…"


def _templates() -> jinja2.Environment:
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("beam_io.report"),
        autoescape=True,
        finalize=_fit_to_show,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters.update(counted=count, size=format_size)
    return environment

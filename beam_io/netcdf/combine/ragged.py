"""CF's ragged arrays, where files add both instances (such as trajectories) and their samples."""

from collections.abc import Sequence

from beam_io.engine.combiner import Findings
from beam_io.netcdf.combine.variants import Datasets
from beam_io.netcdf.description import DatasetDescription, base_name
from beam_io.text import listed


def growing_together(files: Sequence[DatasetDescription]) -> list[str]:
    """Names the dimensions that each file adds to, those of instances first.

    Samples that name their instance need no new ones where all files have the same stations.
    """
    links = sorted({link for file in files for link in file.ragged})
    dims = [
        link.instance_dim
        for link in links
        if link.counts or any(o.name == link.name and o.instances != link.instances for o in links)
    ]
    return list(dict.fromkeys(map(base_name, dims + [link.sample_dim for link in links])))


def check_ragged(datasets: Datasets, findings: Findings) -> None:
    """Refuses ragged arrays whose samples would belong to the wrong instances once joined."""
    files, growing, followers = datasets.listed, datasets.growing, datasets.followers
    if any(file.input.exact for file in files):
        return  # Pieces of one dataset, whose counts and indexes are right as they are.
    for file in {file.variables_id: file for file in files if followers}.values():
        for v in file.variables:
            if len(set(growing).intersection(map(base_name, v.dims))) > 1:
                findings.conflict(
                    f"{v.name!r} in {file.input.name} has more than one of the dimensions "
                    f"{listed(growing)}, which grow together in a ragged array.",
                    f"Leave it out with drop_variables (--drop-variables {v.name}).",
                )
    for link in sorted({link for file in files for link in file.ragged}):
        instances, samples = (base_name(d) in growing for d in (link.instance_dim, link.sample_dim))
        if link.counts and instances != samples:
            findings.conflict(
                f"{link.name!r} counts the steps of {link.sample_dim!r} for each "
                f"{link.instance_dim!r}, and the files would be joined along only one of them.",
                "Write a new store, without concat_dim.",
            )
        elif link.counts and samples and link.unused and len(files) > 1:
            findings.conflict(
                f"{link.name!r} does not add up to the size of {link.sample_dim!r} in "
                f"{listed(f.input.name for f in files if link in f.ragged)}, so later samples "
                f"would go to the wrong {link.instance_dim!r}.",
                "Cut off the unused steps in a step before the writer.",
            )

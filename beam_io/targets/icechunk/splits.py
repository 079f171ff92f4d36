"""Cutting a large array's references into several of Icechunk's manifests.

Left alone, Icechunk keeps them in one, which cannot exceed 2 GiB, and which a reader loads whole.
"""

import re
from typing import Any
from urllib.parse import quote

import icechunk

from beam_io.engine import grid
from beam_io.engine.byte_ranges import chunk_count
from beam_io.engine.grid import Shape
from beam_io.engine.layout import Layout
from beam_io.limits import LIMITS
from beam_io.targets.virtual_arrays import reference_count

_REFERENCE_BYTES, _URL_COPIES = 600, 4
"""What a reference costs the commit, which also holds its file's URL that many times."""

Splits = tuple[tuple[str, Shape], ...]
"""The paths of arrays, each with the number of chunks that a manifest spans along each axis."""


def splits_of(layout: Layout) -> Splits:
    """Chooses a split for each virtual array that has too many references for one manifest."""
    return tuple(
        (
            a.path,
            grid.trailing_box(
                tuple(map(grid.ceil_div, a.shape, a.chunks)), LIMITS.manifest_references
            ),
        )
        for a in layout.arrays
        if a.virtual and chunk_count(a.shape, a.chunks) > LIMITS.manifest_references
    )


def commit_bytes(layout: Layout) -> int:
    """Estimates the commit's memory.

    One process holds all references, and a manifest's worth again while it writes that.
    """
    longest = max((len(quote(file.url)) for file in layout.referenced_files), default=0)
    total = reference_count(layout)
    return (total + min(total, LIMITS.manifest_references)) * (
        _REFERENCE_BYTES + _URL_COPIES * longest
    )


def manifest_settings(splits: Splits) -> icechunk.ManifestConfig | None:
    """Returns the splits as Icechunk's settings.

    Icechunk 1 merges only sessions that share them.
    """
    sizes: dict[icechunk.ManifestSplitCondition, dict[Any, int]] = {
        icechunk.ManifestSplitCondition.path_matches(f"^/{_literal(path)}$"): {
            icechunk.ManifestSplitDimCondition.Axis(axis): size for axis, size in enumerate(box)
        }
        for path, box in splits
    }
    if not sizes:
        return None
    return icechunk.ManifestConfig(splitting=icechunk.ManifestSplittingConfig.from_dict(sizes))


def _literal(text: str) -> str:
    """Escapes text for a regular expression in Rust, which refuses some escapes of `re.escape`."""
    return re.sub(r"[\\.+*?()|\[\]{}^$]", r"\\\g<0>", text)

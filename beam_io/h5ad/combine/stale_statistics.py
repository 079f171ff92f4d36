"""These rules leave out the statistics that inputs bring along, once they are untrue of the store.

scanpy and an earlier job keep them in var, though they describe one set of cells. Stacking or
filtering gives another set, and scanpy would go on using them: its PCA takes the genes that
`highly_variable` marks without being asked.
"""

from collections.abc import Callable, Collection, Iterator
from dataclasses import replace

import pandas as pd

from beam_io.h5ad.cells import metrics, variable_genes
from beam_io.h5ad.cells.scale import SCALED
from beam_io.h5ad.column_conversion import as_pandas
from beam_io.h5ad.combine.draft import AtlasDraft
from beam_io.h5ad.combine.existing import ExistingAtlas
from beam_io.h5ad.combine.genes import GeneOrder
from beam_io.h5ad.description import Genes, SampleDescription
from beam_io.text import listed

_METRICS = (
    *("n_cells_by_counts", "mean_counts", "log1p_mean_counts", "pct_dropout_by_counts"),
    *("total_counts", "log1p_total_counts"),
)
_MARKS = (
    *("highly_variable", "means", "dispersions", "dispersions_norm", "variances", "variances_norm"),
    *("residual_variances", "highly_variable_rank", "highly_variable_nbatches"),
    "highly_variable_intersection",
)
_MOMENTS = ("mean", "std")
"""Each family of columns is known by its first, since the others have names that anyone may use."""
_MAKE_ANEW = "qc and n_top_genes compute such columns for the store's own cells."


def leave_out(draft: AtlasDraft) -> None:
    """Takes the stale columns out of the files' descriptions, and has an append withdraw those that
    the store took from its files."""
    columns = set(_stale_logarithms(draft))
    own = {column.name for file in draft.files for column in file.frames[0].columns}
    if names := sorted(columns & own):
        draft.findings.note(f"Left out {listed(names)} of obs, as qc replaces the metrics in them.")
    stale = {}
    if draft.existing is None:
        for path, found in draft.holders(lambda file: file.genes).items():
            stale[path] = _stale_in_files(draft, path, [genes for genes, _ in found])
            if stale[path]:
                draft.findings.note(
                    f"Left out statistics in {path} that need not be true of the store: "
                    f"{listed(stale[path], 20)}. {_MAKE_ANEW}"
                )
        # Left in, the columns that the job replaces would be merged, and their conflicts noted.
        brought = {found.column.name for file in draft.files for found in file.var.columns}
        for name in sorted(brought & _made(draft)):
            draft.replaces(f"var[{name!r}]")
            stale["var"].append(name)
    else:
        for path in draft.existing.genes:
            if names := _stale_in_store(draft, draft.existing, path):
                draft.existing = draft.existing.without(path, names)
                draft.findings.warn(
                    f"The store's {path} loses {listed(names, 20)} from its first files, which the "
                    f"new cells do not count for. In a new store, {_MAKE_ANEW}"
                )
    if any(stale.values()) or columns & own:
        draft.files = [_without(file, columns, stale) for file in draft.files]


def _stale_logarithms(draft: AtlasDraft) -> Iterator[str]:
    """Yields the `log1p_` forms of the cell metrics that the job makes without them. A store that
    has such a column keeps it."""
    made = metrics.stored_cell_metrics(draft.options)
    stored = draft.existing.frames["obs"].columns if draft.existing else ()
    kept = {*made, *(column.name for column in stored)}
    if made:
        yield from (name for name in metrics.cell_metrics(draft.options) if name not in kept)


def _stale_in_files(draft: AtlasDraft, path: str, frames: list[Genes]) -> list[str]:
    """Returns the stale columns of the files' var or raw/var."""
    distinct = list(dict.fromkeys(frames))

    def shared(names: list[str]) -> bool:
        versions = {
            (genes.names, frozenset(c for c in genes.columns if c.column.name in names))
            for genes in distinct
        }
        return len(versions) == 1

    own = dict.fromkeys(found.column.name for genes in distinct for found in genes.columns)
    return list(_stale(draft, path, own, shared))


def _stale_in_store(draft: AtlasDraft, existing: ExistingAtlas, path: str) -> list[str]:
    """Returns the columns of the store's var or raw/var that an append makes stale."""
    order = GeneOrder(existing.genes[path].names)
    frames = {genes for file in draft.files for genes in file.genes if genes.path == path}

    def agrees(genes: Genes, name: str) -> bool:
        stored = existing.gene_arrays.get(f"{path}/{name}")
        found = next((c for c in genes.columns if c.column.name == name), None)
        if stored is None or found is None or not order.measured(genes.names).all():
            return False
        own = as_pandas(found.column, 0, found.values.array(), found.missing.array())
        own = own if (at := order.taken(genes.names)) is None else own.take(at)
        return pd.Index(own).equals(pd.Index(stored.read()[0]))

    def shared(names: list[str]) -> bool:
        return all(agrees(genes, name) for genes in frames for name in names)

    return list(_stale(draft, path, existing.column_order(path), shared))


def _stale(
    draft: AtlasDraft, path: str, own: Collection[str], shared: Callable[[list[str]], bool]
) -> Iterator[str]:
    """Yields the stale ones among a frame's `own` columns, but for those that the job replaces.

    Statistics that are `shared` by all files were computed before the cells were cut into files,
    and stay.
    """
    options, is_var = draft.options, path == "var"
    made = _made(draft) if is_var else set()
    filtered = options.keep_cells is not None
    other_values = options.rescales or any(f.x not in (None, "X") for f in draft.files)
    # Beside a scaled X, the moments say how it was scaled. That holds for any of its cells.
    scaled = any(p == "X" and SCALED in s.kinds for f in draft.files for p, s in f.scales)
    outdated = {
        _METRICS: filtered,
        _MARKS: False,  # They are a choice of genes, on which the file's PCA rests.
        _MOMENTS: (filtered and not scaled) or (is_var and other_values),
    }
    for family, changed in outdated.items():
        known = set(family) <= set(own) if family is _MOMENTS else family[0] in own
        names = [name for name in own if name in family and name not in made]
        if known and names and (changed or family[0] in made or not shared(names)):
            yield from names


def _made(draft: AtlasDraft) -> set[str]:
    """Returns the columns of var that the job computes."""
    counted = metrics.gene_columns(draft.options) if draft.options.qc else []
    return {column.name for column in (*counted, *variable_genes.columns(draft.options))}


def _without(
    file: SampleDescription, in_obs: Collection[str], in_genes: dict[str, list[str]]
) -> SampleDescription:
    """Returns the description without these columns. `uns["hvg"]` goes with the marks."""
    obs, *others = file.frames
    obs = replace(obs, columns=tuple(c for c in obs.columns if c.name not in in_obs))
    genes = []
    for frame in file.genes:
        stale = in_genes.get(frame.path, ())
        kept = tuple(found for found in frame.columns if found.column.name not in stale)
        genes.append(replace(frame, columns=kept))
    unmarked = _MARKS[0] in in_genes.get("var", ())
    extras = (e for e in file.extras if not (unmarked and f"{e.path}/".startswith("uns/hvg/")))
    return replace(file, frames=(obs, *others), genes=tuple(genes), extras=tuple(extras))

"""These rules leave out the statistics that inputs bring along, once they are untrue of the store.

scanpy and an earlier job keep them in var, though they describe one set of cells. Stacking or
filtering gives another set, and scanpy would go on using them: its PCA takes the genes that
`highly_variable` marks without being asked.
"""

from collections.abc import Collection, Iterator
from dataclasses import replace

from beam_io.h5ad.cells import metrics, variable_genes
from beam_io.h5ad.cells.scale import SCALED
from beam_io.h5ad.combine.draft import AtlasDraft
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
    """Takes the stale columns out of the files' descriptions. An append cannot take any out of the
    store, and warns of them."""
    columns = set(_stale_logarithms(draft))
    own = {column.name for file in draft.files for column in file.frames[0].columns}
    if names := sorted(columns & own):
        draft.findings.note(f"Left out {listed(names)} of obs, as qc replaces the metrics in them.")
    stale = {}
    if draft.existing is None:
        for path, found in draft.holders(lambda file: file.genes).items():
            stale[path] = list(_stale_in_genes(draft, [genes for genes, _ in found]))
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
    elif names := _inherited(draft):
        draft.findings.warn(
            f"The store's var has {listed(names, 20)} from its first files, which the new cells do "
            f"not count for. In a new store, {_MAKE_ANEW}"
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


def _stale_in_genes(draft: AtlasDraft, frames: list[Genes]) -> Iterator[str]:
    """Yields the stale columns of the files' var or raw/var, but for those that the job replaces.

    Statistics that all files share were computed before the cells were cut into files, and stay.
    """
    options, is_var = draft.options, frames[0].path == "var"
    distinct = list(dict.fromkeys(frames))
    own = dict.fromkeys(found.column.name for genes in distinct for found in genes.columns)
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
        known = set(family) <= own.keys() if family is _MOMENTS else family[0] in own
        versions = {
            (genes.names, frozenset(c for c in genes.columns if c.column.name in family))
            for genes in distinct
        }
        if known and (changed or len(versions) > 1 or family[0] in made):
            yield from (name for name in own if name in family and name not in made)


def _made(draft: AtlasDraft) -> set[str]:
    """Returns the columns of var that the job computes."""
    counted = metrics.gene_columns(draft.options) if draft.options.qc else []
    return {column.name for column in (*counted, *variable_genes.columns(draft.options))}


def _inherited(draft: AtlasDraft) -> list[str]:
    """Returns the gene metrics and moments that the existing store only copied from its files."""
    assert draft.existing is not None
    names = draft.existing.groups["var"]["column-order"]
    assert isinstance(names, list)
    own = set(names) - _made(draft)
    families = (family for family in (_METRICS, _MOMENTS) if own.issuperset(family[:2]))
    return [name for family in families for name in family if name in own]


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

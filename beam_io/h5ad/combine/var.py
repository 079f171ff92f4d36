"""The part of the schema that has no cell axis: var, varm, varp and uns."""

import collections
from collections.abc import Iterator, Sequence

import numpy as np

from beam_io.engine import grid
from beam_io.engine.layout import ArrayGroup, Derivation, Piece
from beam_io.h5ad import nodes
from beam_io.h5ad.cells import metrics, variable_genes
from beam_io.h5ad.combine import aligned
from beam_io.h5ad.combine.arrays import StoreArrays, plain_columns, specs
from beam_io.h5ad.combine.draft import AtlasDraft
from beam_io.h5ad.combine.genes import GeneOrder, positions
from beam_io.h5ad.description import MEASURED, Column, GeneColumn, Genes
from beam_io.values import Values

MEASURED_FILES = "uns/measured_files"


def add_genes(store: StoreArrays, draft: AtlasDraft, genes: Genes, cells: int) -> None:
    """Adds var or raw/var, with the columns that the options make.

    In an append, the columns of `genes` have values only for the genes that the store lacks.
    """
    path, (size,), existing = genes.path, genes.names.shape, draft.existing
    counted = _add_derived(store, draft, size, cells) if path == "var" else []
    if existing and path in existing.shortened:
        store.groups[path] = dict(existing.groups[path])
    if existing and genes.names.shape == existing.genes[path].names.shape:
        return

    own = {found.column.name: found for found in genes.columns}
    flags = list(_qc_flags(draft, genes.names)) if path == "var" else []
    for column in (*counted, *(flag.column for flag in flags)):
        if own.pop(column.name, None):
            draft.replaces(f"var[{column.name!r}]")
    columns = [*own.values(), *flags]
    if existing:
        index = nodes.array(f"{path}/{genes.index_name}", object, (size,))
        store.add_known([index], genes.names.array())
    elif node := store.add_index(genes, [*(found.column for found in columns), *counted], size):
        store.add_known([node], genes.names.array())
    for found in columns:
        parts = store.add_groups(nodes.column(f"{path}/{found.column.name}", found.column, size))
        if found.column.categories is not None:
            store.add_known([parts.pop()], found.column.categories.array())
        store.add_known(parts, *(found.values.array(), found.missing.array())[: len(parts)])


def _add_derived(store: StoreArrays, draft: AtlasDraft, size: int, cells: int) -> list[Column]:
    """Adds the columns of var that follow from sums over X, and returns them. An append adds its
    sums to those of the store."""
    options, existing, added = draft.options, draft.existing, list[Column]()

    def padded(sums: np.ndarray) -> np.ndarray:
        return np.pad(sums, ((0, 0), (0, size - sums.shape[1])))

    def add(columns: Sequence[Column], derivation: Derivation) -> None:
        arrays = specs(plain_columns("var", columns, size), (max(size, 1),))
        store.rewrite(ArrayGroup(arrays, derivation=derivation))
        added.extend(columns)

    if options.qc:
        counted = metrics.gene_columns(options)
        earlier = padded(existing.gene_totals if existing else np.zeros((2, 0)))
        add(counted, metrics.GeneMetrics(*store.counts, cells, [c.name for c in counted], earlier))
    if wanted := options.n_top_genes:
        earlier = padded(existing.gene_moments if existing else np.zeros((4, 0)))
        derivation = variable_genes.VariableGenes(*store.counts, cells, wanted, earlier)
        add(variable_genes.columns(options), derivation)
    return added


def _qc_flags(draft: AtlasDraft, names: Values) -> Iterator[GeneColumn]:
    """Yields a boolean column for each of `qc_vars`, which is true for the genes that match. A gene
    goes by its symbol in the first file that has it, or else by its name."""
    for name, pattern in (draft.options.qc_vars or {}).items():
        flags = metrics.matching(pattern, names).array().copy()
        for var in reversed(dict.fromkeys(file.var for file in draft.files)):
            own, at = metrics.members(pattern, var).array(), positions(var.names, names)
            at = np.arange(len(flags)) if at is None else at
            flags[at[at >= 0]] = own[at >= 0]
        yield GeneColumn(Column(name, flags.dtype.str), Values.of(flags), Values.of(flags & False))


def add_marks(store: StoreArrays, draft: AtlasDraft) -> None:
    """Adds the entries of uns by which scanpy knows what was done to X, in the place of any that
    the files have. An append finds them in the store."""
    options = draft.options
    if draft.existing is not None:
        return
    untrue = ["uns/log1p/"] * options.rescales + ["uns/hvg/"] * bool(options.n_top_genes)
    draft.extras = [e for e in draft.extras if not f"{e.path}/".startswith(tuple(untrue))]
    if options.log1p:
        store.add_groups([nodes.group("uns/log1p")])
        store.add_known([nodes.array("uns/log1p/base", bool, (), "null")], np.array(False))
    if options.n_top_genes:
        store.add_groups([nodes.group("uns/hvg")])
        flavour = np.array(variable_genes.FLAVOUR, object)
        store.add_known([nodes.array("uns/hvg/flavor", object, ())], flavour)


def add_measured(store: StoreArrays, draft: AtlasDraft, path: str, order: GeneOrder) -> bool:
    """Adds a matrix that says which file measured which gene, and says whether it did.

    It is needed only if some file lacks genes, since a zero in X may then mean "not measured".
    """
    own = [next((g.names for g in f.genes if g.path == path), order.names) for f in draft.files]
    masks = {names: order.measured(names)[:, None] for names in set(own)}
    existing, size, name = draft.existing, order.size, f"{path}m/{MEASURED}"
    earlier = existing.state.measured if existing else []
    before = (existing.genes[path].names.shape[0], len(existing.labels)) if existing else (size, 0)
    tracked = path in earlier
    if not tracked and before[0] == size and all(mask.all() for mask in masks.values()):
        return False
    if not tracked and (name in store.stored or (MEASURED_FILES in store.stored and not earlier)):
        draft.findings.note(f"Which file measured which gene is not recorded, as {name} is taken.")
        return False

    node = nodes.array(name, bool, (size, before[1] + len(own)))
    group = store.add(ArrayGroup(specs([node], (max(size, 1), 64))))
    if not tracked or before[0] < size:
        # An array cannot be continued along two axes, so its chunks are all written again.
        store.array_groups[-1] = group.keeping((0, 0))
        known = existing.measured[path] if existing and tracked else np.array(True)
        store.constants.append(Piece.filled(name, grid.whole(before), known))
        store.constants.append(
            Piece.filled(name, ((before[0], size), (0, before[1])), np.array(False))
        )
    for i, names in enumerate(own, before[1]):
        store.constants.append(Piece.filled(name, ((0, size), (i, i + 1)), masks[names]))
    draft.findings.note(
        f"{name} says which file measured which gene. {MEASURED_FILES} names its columns."
    )
    return True


def add_extras(
    store: StoreArrays, draft: AtlasDraft, order: GeneOrder, loaded: Sequence[aligned.Loaded]
) -> dict[str, Values | None]:
    """Adds the elements of varm, varp and uns.

    It returns the arrays that the first input supplies, each with the genes to take of it, or with
    None to take all.
    """
    made = {group.path for group in store.array_groups}
    genes = order.taken(draft.files[0].var.names)
    supplied, parts = {}, collections.defaultdict(list)
    for part in loaded:
        parts[part.path].append(part)
    for extra in draft.extras:
        if extra.path in made:
            draft.replaces(extra.path)
            continue
        steps = extra.path.split("/")
        parents = ("/".join(steps[:n]) for n in range(1, len(steps)))
        store.add_groups([nodes.group(path) for path in parents if path not in store.groups])
        found, taken = extra.nodes, None
        if genes is not None and aligned.sparse_arrays(extra):
            sparse, values = aligned.take_sparse(extra, genes, parts)
            for node, own in zip(store.add_groups(sparse), values, strict=True):
                store.add_known([node], own)
            continue
        if genes is not None and aligned.follows_var(extra):
            found, taken = tuple(aligned.take_nodes(extra, len(genes))), Values.of(genes)
        for node in store.add_groups(found):
            store.add_known([node])
            supplied[node.path] = taken if aligned.gene_axes(extra, node) else None
    return supplied

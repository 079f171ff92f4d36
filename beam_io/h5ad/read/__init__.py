"""This package opens h5ad files as handles or AnnData, and turns either into blocks."""

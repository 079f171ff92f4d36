"""netCDF and h5ad: opening a file, describing a dataset, and reading a region."""

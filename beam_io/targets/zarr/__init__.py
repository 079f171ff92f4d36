"""A plain Zarr store as a target."""

"""Zarr objects, receipts, the commit, and verification."""

"""Bytes, wherever they lie: locations, listing, pinned reads, staging, folders and checks."""

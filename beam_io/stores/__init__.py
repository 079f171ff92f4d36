"""Zarr stores and Icechunk repositories as sources, for both data models.

A store is never staged. `pinning` fixes its version, and any worker opens that version as a
`Store`, whose groups and arrays are in `nodes`. Every chunk comes through `objects`, which has a
class for each way in which storage can tell that a store has changed.
"""

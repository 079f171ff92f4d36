"""Pinned sources, staged copies, targets, and the checks on all three."""

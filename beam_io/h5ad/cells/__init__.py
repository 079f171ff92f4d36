"""This package measures cells and genes, and filters them by the results."""

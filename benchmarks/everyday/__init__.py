"""Everyday jobs, on inputs of other kinds than the four copy jobs have, each beside its peer."""

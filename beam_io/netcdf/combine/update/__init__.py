"""Appending to a store and updating it: what it has of the listed files, and what changes."""

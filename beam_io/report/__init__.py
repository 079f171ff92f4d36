"""This package makes one HTML page about a store, from its manifest and a sample of its values."""

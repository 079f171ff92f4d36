"""The beam-io command."""

"""The PTransforms. Wiring only: the work is done by plain functions in the other folders."""

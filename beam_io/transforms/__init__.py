"""The PTransforms. They only wire together plain functions from the other folders."""

"""What is measured of cells and genes, and the filters that go by it."""

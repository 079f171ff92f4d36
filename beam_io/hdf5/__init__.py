"""Reading HDF5 files, for both formats: opening them, their chunks, and reusing their headers."""

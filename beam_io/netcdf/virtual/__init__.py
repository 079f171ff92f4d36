"""References to the chunks of netCDF files, in place of a copy of their values."""

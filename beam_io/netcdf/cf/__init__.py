"""The CF conventions: packing, missing values, valid ranges, times and units."""

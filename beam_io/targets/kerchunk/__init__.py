"""kerchunk's references as a target, in JSON or Parquet."""

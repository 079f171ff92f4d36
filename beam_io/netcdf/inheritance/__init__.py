"""What a dataset inherits from its file, and what is still true of that after users' steps.

xarray keeps attributes through almost every operation, so `ds - 273.15` still says kelvin. The
opener therefore records what each variable was (`lineage`), and the writer compares that with what
arrives (`review`).
"""

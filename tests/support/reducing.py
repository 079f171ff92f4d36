"""What xarray makes of a whole archive in memory, to compare `Reduce` with."""

import numpy as np
import xarray as xr

from tests.support.climate import assert_same_values

BOUNDS = {"time_bnds", "climatology_time", "climatology_bounds"}


def reduced_by_xarray(*args, **options):
    with xr.set_options(use_flox=False):  # flox counts missing dates.
        return _reduced(*args, **options)


def _reduced(whole, by, how="mean", **sides):
    """Static variables stay as they are, where xarray would repeat them."""
    dim = by.partition(".")[0] if by.partition(".")[0] in whole.dims else "time"
    static = whole.drop_dims(dim)
    fields = whole.drop_vars([*static.data_vars, *BOUNDS], errors="ignore")
    if by != dim:
        fields = fields.groupby(by) if "." in by else fields.resample({dim: by}, **sides)
    if isinstance(how, str):
        return getattr(fields, how)(dim).assign(static.data_vars)
    parts = ((one, getattr(fields, one)(dim)) for one in how)
    named = {f"{name}_{one}": own for one, part in parts for name, own in part.items()}
    return xr.Dataset(named).assign(static.data_vars)


def assert_reduced(found, expected):
    assert set(found.variables) - BOUNDS == set(expected.variables)
    for name, variable in expected.variables.items():
        own = found[name].variable.transpose(*variable.dims)
        if variable.dtype.kind == "f":
            assert own.dtype == variable.dtype, name
            close = 1e-5 if variable.dtype == "f4" else 1e-7 if "std" in name else 1e-12
            np.testing.assert_allclose(own, variable, close, 100 * close + 1e-6, err_msg=name)
        elif variable.dtype == object and own.dtype.kind == "f":  # Booleans with a gap.
            np.testing.assert_array_equal(own, variable.astype(float), name)
        else:
            assert own.dtype == variable.dtype or variable.dtype.kind not in "biu", name
            assert_same_values(own, variable, name)

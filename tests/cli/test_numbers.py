"""The ways in which the command lets a whole number be written."""

import pytest

from beam_io.cli.arguments import build_parser


def parsed(command, *flags):
    return build_parser().parse_args([command, "in", "--target", "out.zarr", *flags])


def test_a_whole_number_may_have_an_exponent():
    found = parsed("h5ad", "--n-top-genes", "2e3", "--min-cells", "3.0", "--percent-top", "50,1e2")
    assert repr((found.n_top_genes, found.min_cells, found.percent_top)) == "(2000, 3, [50, 100])"
    assert (
        repr(parsed("netcdf", "--chunks", "time=1e3,lat=-1").chunks) == "{'time': 1000, 'lat': -1}"
    )


@pytest.mark.parametrize("text", ["2.5", "1e-3", "0e3", "inf", "nan", "many"])
def test_any_other_number_is_refused(text, capsys):
    with pytest.raises(SystemExit):
        parsed("h5ad", "--n-top-genes", text)
    assert "is not a whole number of at least 1" in capsys.readouterr().err

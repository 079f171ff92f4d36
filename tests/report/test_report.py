"""beam-io report: what the page says, against the sources as other libraries read them."""

import base64
import io
import json
import tarfile
from pathlib import Path

import bs4
import numpy as np
import pytest
import xarray as xr
from PIL import Image

# `progress` keeps the stderr that it is imported under, which must not be one that capsys closes.
from beam_io.cli import main, progress, report  # noqa: F401
from beam_io.report import atlas, previews, sampling, tables
from beam_io.report.page import render
from beam_io.storage.location import Location
from tests.support import ROOT, browser, cells, climate, serial, studies
from tests.support.command import beam_io

HOSTILE = '</title></style>"><img src=x onerror=alert(1)><script>alert(2)</script>$\\frac{$ {{7*7}}'


def page_of(target):
    return bs4.BeautifulSoup(render(Location.of(target))[0], "html.parser")


def texts(page, selector):
    return [" ".join(found.get_text(" ").split()) for found in page.select(selector)]


def rows(chart):
    return dict(zip(texts(chart, ".label"), texts(chart, ".value"), strict=True))


def first_picture(page):
    data = base64.b64decode(page.select_one("img")["src"].partition(",")[2])
    return np.asarray(Image.open(io.BytesIO(data)).convert("RGB"))


def test_the_timeline_names_the_files_at_a_gap_and_an_overlap(tmp_path, target):
    parts = [climate.maps(start, 4, ny=1, nx=1) for start in (0, 3, 10)]
    serial.netcdf(climate.save_all(parts, tmp_path / "in"), target, overlap="last")
    page = page_of(target)
    assert texts(page, ".findings li") == [
        "Nothing between 2000-01-07 (f1.nc) and 2000-01-11 (f2.nc).",
        "2000-01-04 is in f0.nc, f1.nc.",
    ]
    assert [section["id"] for section in page.select("section")][:2] == ["warnings", "notes"]
    assert texts(page, "#warnings h2") == ["1 warning"]
    # Of fourteen days, the eighth to the tenth are missing.
    assert page.select_one(".track .gap")["style"] == "left:50.0%;width:21.4%"
    assert texts(page, "#sources .name") == ["f0.nc", "f1.nc", "f2.nc"]
    assert len(page.select("article img")) == 1


def test_a_thinned_line_does_not_bridge_a_gap(tmp_path, target):
    parts = [climate.maps(start, 1500, ny=1, nx=1) for start in (0, 4500)]
    serial.netcdf(climate.save_all(parts, tmp_path / "in"), target)
    red, _, blue = first_picture(page_of(target)).T.astype(int)
    coloured = (blue - red > 40).any(axis=1)
    assert coloured[130:180].any()
    assert not coloured[250:370].any()


def test_files_of_other_variables_are_no_overlap(tmp_path, target):
    parts = [climate.maps(at, 3, [name], 1, 1) * 0 for name in "uv" for at in (0, 3)]
    serial.netcdf(climate.save_all(parts, tmp_path / "in"), target)
    assert texts(page_of(target), "#timeline .key") == ["no gaps"]


def test_a_map_shows_decoded_values_with_north_up(tmp_path, target):
    data = climate.maps(0, 5, ny=4).isel(lat=slice(None, None, -1)).transpose("time", "lon", "lat")
    data["tas"] = (data.tas * 0 + 250 + (data.lat > 0) * 30).assign_attrs(units="K")
    data.tas[2, 0] = np.nan
    packing = {"dtype": "i2", "scale_factor": 0.5, "add_offset": 200, "_FillValue": -1}
    serial.netcdf([climate.save(data, tmp_path / "a.nc", tas=packing)], target)
    page = page_of(target)
    assert texts(page, "article h3") == ["tas K"]
    assert texts(page, "figcaption") == [
        "First step: 2000-01-01 250 to 280, 0% missing",
        "Middle step: 2000-01-03 250 to 280, 25% missing",
        "Last step: 2000-01-05 250 to 280, 0% missing",
    ]
    red = first_picture(page)[:, 280, 0]
    assert red[130] > 200 > 100 > red[200]  # Yellow is high, and purple is low.


def test_a_step_without_values_is_a_warning(target, monkeypatch):
    monkeypatch.setattr(previews, "MOST_PICTURES", 0)
    data = climate.maps(names=("u", "v", "w"))
    data.u[-1], data.v[:], data.w[:] = np.nan, np.nan, np.inf
    serial.datasets([(0, data)], target)
    assert texts(page_of(target), "#warnings li") == [
        "Every sampled value is missing in 'u' (last step: 2000-01-03), 'v'."
    ]


def test_it_reads_no_more_than_its_budget_and_says_so(tmp_path, target, monkeypatch):
    data = climate.maps(0, 3, ny=12, nx=12) * 0
    serial.netcdf([climate.save(data, tmp_path / "a.nc")], target, chunks={"lat": 2, "lon": 2})
    monkeypatch.setattr(sampling, "BUDGET", 7 * 2**20)
    for chunk in (target / "tas/c/0/0").iterdir():
        chunk.unlink()
    page = page_of(target)
    assert "Only the middle" in texts(page, "article .aside")[0]
    assert texts(page, "#warnings h2") == ["No warnings"]


def test_a_long_line_is_sampled_at_its_start_middle_and_end(target, monkeypatch):
    monkeypatch.setattr(previews, "MOST_VALUES", 30)
    monkeypatch.setattr(previews, "MOST_PICTURES", 0)
    serial.datasets([(0, xr.Dataset({"n": ("time", np.arange(100))}))], target)
    page = page_of(target)
    assert "Stretches of 10 of its 100 steps. The page has no room" in texts(page, "article")[0]
    ranges = [text.split(" ", 5)[5] for text in texts(page, "figcaption")]
    assert ranges == [f"{at} to {at + 9}, 0% missing" for at in (0, 45, 90)]


def test_of_too_many_samples_the_poor_and_the_small_are_shown(target, monkeypatch):
    monkeypatch.setattr(atlas, "MOST_SAMPLES", 2)
    monkeypatch.setattr(tables, "MOST_SOURCES", 2)
    given = {"a": (3, 9), "b": (2, 9), "c": (5, 1), "d": (4, 9)}
    samples = [(n, cells.sample(n, k, X=np.full((k, 4), x, "f4"))) for n, (k, x) in given.items()]
    serial.atlas(samples, target)
    page = page_of(target)
    assert rows(page.select_one("#cells")) == {"c": "5", "b": "2"}
    assert texts(page, "#warnings li")[-1].startswith("Counts per cell are low in c:")
    assert texts(page, "#sources .name") == ["a", "d"]
    assert "2 more sources" in texts(page, "#sources")[0]


@pytest.mark.parametrize("zarr_format", [3, 2])
def test_a_lost_chunk_is_a_warning_and_not_missing_values(tmp_path, target, zarr_format):
    serial.netcdf(climate.series(tmp_path / "in"), target, zarr_format=zarr_format)
    (target / ("tas/c/0/0/0" if zarr_format == 3 else "tas/0.0.0")).unlink()
    page = page_of(target)
    assert "is lost. Run beam-io verify" in texts(page, "#warnings li")[0]
    assert not page.select("figcaption")


@pytest.mark.parametrize("options", [{"label": "sample", "qc": True}, {"shuffle": 1}])
def test_an_atlas_by_sample(tmp_path, target, options):
    samples = [
        cells.sample(name, size, genes, obs={"good": np.arange(size) >= bad})
        for name, size, bad, genes in [("a", 9, 2, "ABCD"), ("b", 8, 5, "BCDE"), ("c", 7, 0, "CDE")]
    ]
    samples[1].X *= 7
    files = cells.save_all(samples, tmp_path / "in")
    serial.h5ad(files[:2], target, keep_cells="good", **options)
    serial.h5ad(files, target, if_exists="append")
    page = page_of(target)
    assert rows(page.select_one("#cells")) == {
        "s0": "7 of 9 (77.8%)",
        "s1": "3 of 8 (37.5%)",
        "s2": "7",
    }
    assert "More than half of the cells were dropped from s1." in texts(page, "#warnings li")
    kept = {f"s{i}": data.X.toarray()[data.obs["good"]] for i, data in enumerate(samples)}
    genes, counts = map(rows, page.select("#metrics .chart"))
    assert genes == {name: f"{np.median((x > 0).sum(1)):g}" for name, x in kept.items()}
    assert counts == {name: f"{np.median(x.sum(1)):g}" for name, x in kept.items()}
    assert texts(page, "#genes > p") == ["2 of the store's 5 genes are in all 3 files."]
    sharing, _ = map(rows, page.select("#genes .chart"))
    assert sharing == {"In every file": "2", "In 2 files": "2", "In 1 file": "1"}


def test_an_atlas_of_studies_shows_their_matrices_and_variable_genes(tmp_path, target):
    truths = [studies.counts_of(name, 20) for name in "abc"]
    files = cells.save_all(map(studies.published, truths, studies.STYLES), tmp_path)
    studies.convert(files, target, normalize=1e4, log1p=True, n_top_genes=30, **studies.READING)
    page = page_of(target)
    assert texts(page, "#matrices p") == ["X : s0", "layers/counts : s1", "raw : s2"]
    marked = cells.stored(target).var["highly_variable"].sum()
    assert f"{marked} genes marked" in texts(page, "#variable figcaption")[0]
    red, _, blue = first_picture(page).astype(int).T
    assert (blue - red > 50).sum() > marked
    assert "Genes per cell" in page.get_text()
    assert "Counts per cell" not in page.get_text()


def test_an_inner_join_says_what_each_file_lost(tmp_path, target):
    samples = [cells.sample("a", layout="dense"), cells.sample("b", genes="CDE", layout="dense")]
    serial.h5ad(cells.save_all(samples, tmp_path / "in"), target, join="inner")
    page = page_of(target)
    assert "The inner join left out 3 more" in texts(page, "#genes > p")[0]
    assert rows(page.select_one("#genes")) == {"s0": "2 of 4 (50%)", "s1": "2 of 3 (66.7%)"}


@pytest.mark.slow
@pytest.mark.parametrize("zarr_format", [3, 2])
def test_it_serves_released_stores(tmp_path, zarr_format):
    with tarfile.open(ROOT / "tests/stores/version-1-jobs.tar.xz") as archive:
        wanted = [member for member in archive if f"-staged-{zarr_format}" in member.name]
        archive.extractall(tmp_path, wanted, filter="data")
    page = page_of(store := tmp_path / f"netcdf-staged-{zarr_format}")
    assert "the axis alone" in texts(page, "#timeline")[0]
    assert rows(page.select_one("#timeline")) == {
        "The store": f"{climate.stored(store).sizes['time']} steps"
    }
    page = page_of(store := tmp_path / f"h5ad-staged-{zarr_format}")
    sizes = cells.stored(store).obs["file"].value_counts()
    assert rows(page.select_one("#cells")) == {name: str(n) for name, n in sizes.items()}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "flags"),
    [("a", ["--icechunk"]), ("a.json", ["--virtual"]), ("a", ["--virtual", "--icechunk"])],
)
def test_it_serves_repositories_and_references(tmp_path, name, flags):
    files = climate.series(tmp_path / "in", (3, 3))
    beam_io("netcdf", *files, "--target", tmp_path / name, "--workers", 1, *flags)
    last = climate.read(files[1]).tas[-1]
    assert texts(page_of(tmp_path / name), "figcaption")[-1] == (
        f"Last step: 2000-01-06 {last.min():.4g} to {last.max():.4g}, 0% missing"
    )


def test_the_command_and_its_refusals(tmp_path, target, monkeypatch, capsys):
    def run(*arguments):
        return main.main(["report", *map(str, arguments)]), "".join(capsys.readouterr())

    monkeypatch.chdir(tmp_path)
    serial.atlas([("a", cells.sample())], target)
    assert run(target) == (0, f"Wrote {tmp_path}/store.report.html\n")
    assert b"5 cells" in (tmp_path / "store.report.html").read_bytes()
    status, said = run(target, "--output", target / "zarr.json")
    assert (status, "is part of the store" in said) == (2, True)
    assert json.loads((target / "zarr.json").read_bytes())
    xr.Dataset({"a": 1}).to_zarr("other.zarr", consolidated=False)
    status, said = run("other.zarr")
    assert (status, "has no beam_io manifest" in said) == (1, True)
    monkeypatch.setattr(report, "is_installed", lambda: False)
    assert 'pip install "beam-io[report]"' in run(target)[1]


@pytest.mark.slow
def test_the_demo_ends_by_naming_a_report(tmp_path):
    named = beam_io("demo", "--keep", tmp_path / "demo").out.splitlines()[-1].strip()
    assert "1,096 steps" in Path(named).read_text()


def hostile_page(kind, tmp_path, server):
    if kind == "netcdf":
        data = climate.maps().assign_attrs(title="From https://me:hunter22@host/a?token=hunter22")
        data.tas.attrs = {"units": HOSTILE, "long_name": HOSTILE}
        data.lat.attrs = {"units": HOSTILE}
        climate.save(data, tmp_path / "<i>a.nc")
        serial.netcdf([server.url("<i>a.nc") + "?sig=hunter22"], tmp_path / "<u>.zarr")
    else:
        samples = [(HOSTILE, cells.sample("a")), ("b", cells.sample("b", genes="CDE"))]
        serial.atlas(samples, tmp_path / "<u>.zarr", label="sample")
    return render(Location.of(tmp_path / "<u>.zarr"))[0]


def assert_inert(page):
    assert HOSTILE in texts(page, ".units, .label")
    assert texts(page, "h1") == ["<u>.zarr"]
    assert not page.select("script, u, [onerror]")
    addresses = [tag.get("src") or tag["href"] for tag in page.select("[src], [href]")]
    assert all(address.startswith("data:") for address in addresses)


def test_text_stays_text_and_no_secret_appears(kind, tmp_path, server):
    html = hostile_page(kind, tmp_path, server)
    assert b"hunter22" not in html
    assert_inert(bs4.BeautifulSoup(html, "html.parser"))


@pytest.mark.slow
def test_a_browser_renders_it_and_requests_nothing(kind, tmp_path, server):
    seen = browser.visit(hostile_page(kind, tmp_path, server), tmp_path, width=400)
    assert seen.events == ["request of the page"]
    assert_inert(bs4.BeautifulSoup(seen.html, "html.parser"))
    assert seen.image_widths == [572] * 3 * (kind == "netcdf")
    assert seen.bars > 0
    assert seen.width == 400

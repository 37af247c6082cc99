"""stored/results-1.json is from a real run, and stands for the files that users keep."""

import csv
import json
import math
import shutil
from dataclasses import replace
from pathlib import Path

import pytest
from matplotlib.figure import Figure

import accel
from accel.tools.benchmarking import chart

STORED = Path(__file__).parent / "stored" / "results-1.json"


@pytest.fixture
def results():
    return accel.Benchmark.load(STORED)


def test_version_1_opens_and_prints(results):
    rows = {row.contender: row for row in results.rows}
    assert [rows[name].status for name in ("eager", "2: +16-bit", "ipex")] == [
        "ok",
        "skipped",
        "failed",
    ]
    assert rows["4: +compile"].psnr == math.inf
    assert rows["4: +compile"].parts["unet"].backend == "inductor"
    assert "4: +compile 41.5 ms 2.75 ms 1.25x 13 31.2 s" in " ".join(repr(results).split())
    assert "ipex: The ipex backend is not available" in repr(results)


def test_json_is_standard_and_reads_back_equal(results, tmp_path):
    file = results.save(tmp_path / "new" / "results.json")
    json.loads(file.read_text(), parse_constant=pytest.fail)
    assert accel.Benchmark.load(file) == results


def test_csv_has_each_row_and_part_in_seconds(results, tmp_path):
    with results.save(tmp_path / "results.csv").open(encoding="utf-8", newline="") as file:
        lines = {(line["contender"], line["part"]): line for line in csv.DictReader(file)}
    eager = results.rows[0]
    assert float(lines["eager", "end to end"]["median_seconds"]) == eager.time.median
    assert float(lines["eager", "unet"]["iqr_seconds"]) == eager.parts["unet"].time.iqr
    assert lines["ipex", "end to end"]["status"] == "failed"


def test_the_chart_names_rows_without_a_time(results, tmp_path):
    drawing = results.save(tmp_path / "chart.svg").read_text(encoding="utf-8")
    assert all(text in drawing for text in ("41.5 ms, 1.25x", "skipped", "failed"))


def test_an_unknown_format_writes_nothing(results, tmp_path):
    with pytest.raises(accel.AccelError, match="json, csv, html"):
        results.save(tmp_path / "results.xlsx")
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ('"version": 1', '"version": 2', "Upgrade accel"),
        ("accel-benchmark", "other", "not a benchmark's results"),
        ('"median"', '"middle"', r"damaged at rows\.0\.time\.median"),
        ("}", "", "Cannot read"),
    ],
)
def test_another_file_is_refused_with_the_cause(tmp_path, old, new, message):
    (tmp_path / "a.json").write_text(STORED.read_text().replace(old, new))
    with pytest.raises(accel.AccelError, match=message):
        accel.Benchmark.load(tmp_path / "a.json")


@pytest.mark.parametrize("suffix", ["json", "csv", "html", "png", "svg", "pdf"])
def test_only_earlier_results_are_replaced_unasked(results, tmp_path, suffix):
    file = tmp_path / f"mine.{suffix}"
    if suffix in chart.FORMATS:
        figure = Figure(dpi=110)
        figure.subplots().barh(["eager", "tvm"], [2, 1])
        figure.savefig(file)
    else:
        mine = {"json": '{"rows": []}', "csv": "case,contender\n1,2\n", "html": "<!DOCTYPE html>"}
        file.write_text(mine[suffix])
    mine = file.read_bytes()
    with pytest.raises(accel.AccelError, match=f"mine.{suffix} exists.*overwrite=True"):
        results.save(file)
    assert file.read_bytes() == mine

    first = results.save(file, overwrite=True).read_bytes()
    assert mine != first != replace(results, rows=results.rows[:1]).save(file).read_bytes()


@pytest.mark.parametrize("name", ["results-1.json", "chart-1.png", "chart-1.pdf"])
def test_what_earlier_releases_saved_is_replaced(results, tmp_path, name):
    file = shutil.copyfile(STORED.with_name(name), tmp_path / name)
    assert results.save(file).read_bytes() != STORED.with_name(name).read_bytes()


@pytest.mark.parametrize("name", ["a.json", "a.csv", "a.html"])
def test_results_that_the_user_has_added_to_are_kept(results, tmp_path, name):
    with results.save(tmp_path / name).open("a") as file:
        file.write("measured on battery\n")
    with pytest.raises(accel.AccelError, match="exists"):
        results.save(tmp_path / name)

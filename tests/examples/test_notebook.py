import copy
import re
from pathlib import Path

import nbformat
from nbclient import NotebookClient

from tests import models

SMALL = """
MODEL, CALL = "model", {"batch_size": 1, "num_inference_steps": 2}
BACKENDS, TUNING = ["tvm"], {"trials": 1}
"""


def test_the_tour_shows_tables_and_pictures_with_its_cells_run_twice(tmp_path, monkeypatch):
    monkeypatch.setenv("IPYTHONDIR", str(tmp_path))
    models.ddpm().save_pretrained(tmp_path / "model")
    notebook = nbformat.read(Path(__file__).parents[2] / "examples" / "tour.ipynb", as_version=4)
    cells = []
    for cell in notebook.cells:
        tags = cell.metadata.get("tags", [])
        cell.source += SMALL if "parameters" in tags else ""
        # The benchmark works on copies, and starting its processes again would only take time.
        cells += [cell] if "benchmark" in tags else [cell, copy.deepcopy(cell)]
    notebook.cells = cells

    NotebookClient(notebook, timeout=900).execute(cwd=tmp_path)

    def shown(code, kind):
        outputs = [out for cell in cells if code in cell.source for out in cell.get("outputs", [])]
        return [out.data[kind] for out in outputs if kind in out.get("data", {})]

    reports = shown("accel.report(", "text/plain")
    counts = [re.search(r"unet +tvm +auto +\d+ +\d+ +[1-9]\d* +0 ", each) for each in reports]
    assert sum(map(bool, counts)) == 4
    first, again = shown("make_image_grid(", "image/png")
    assert first == again
    (table,) = shown("accel.benchmark(", "text/html")
    assert table.count(">ok<") == 2 and " dB<" in table
    assert shown("accel.benchmark(", "application/vnd.jupyter.widget-view+json")
    assert len(shown("results.chart(", "image/png")) == 2
    for code in ("accel.profile(", "accel.tune("):
        assert ["<table" in each for each in shown(code, "text/html")] == [True, True]

"""The files' format, which every later release must still read."""

import json

import pytest
from accel_backends.tvm import records
from accel_backends.tvm.records import Task, winners
from accel_backends.tvm.tuned import TunedChoices

from tests.backends.tuning import jobs

TARGET = "znver3-avx2"
# As the first release wrote it. Never edit this line: add another for a new format.
FORMAT_1 = (
    '{"format": 1, "target": "znver3-avx2", "operator": "dense", "shape": {"arithmetic": "int16", '
    '"channels": 36, "columns": 40, "parts": 1, "rows": 50}, "seconds": 0.001, "default_seconds": '
    '0.002, "error": null, "use": true, "machine": {"address": "local", "model": "znver3", '
    '"threads": 2}, "choice": {"kernel": "gemm", "block": 18, "strip": 64}}'
)
VERDICT = json.loads(FORMAT_1)


def read(work_dir):
    return records.read(work_dir / "tuning", TARGET, records.VERDICTS)


def key(work_dir):
    return TunedChoices(work_dir / "tuning", TARGET).key


def test_format_1_is_read_whole_and_written_the_same(tmp_path):
    jobs.write(tmp_path, records.VERDICTS, VERDICT | {"added by a later release": 1})
    (record,), skipped = read(tmp_path)
    assert (record.task, skipped) == (Task.of("dense", VERDICT["shape"]), 0)
    assert (record.choice, record.ratio, record.use) == (VERDICT["choice"], 0.5, True)
    records.Log(tmp_path / "new" / "tuning", TARGET).append(records.VERDICTS, record)
    assert jobs.lines(tmp_path / "new", records.VERDICTS) == [VERDICT]


@pytest.mark.parametrize(
    "damaged",
    [
        FORMAT_1[:100].encode(),
        b"\x00\xff\xfe",
        b"[]",
        b"null",
        *(
            json.dumps(VERDICT | change).encode()
            for change in (
                {"format": 2},
                {"seconds": 0},
                {"seconds": float("nan")},
                {"seconds": "fast"},
                {"choice": None},
                {"operator": []},
            )
        ),
    ],
)
def test_a_bad_line_costs_only_itself_and_is_kept(tmp_path, damaged):
    jobs.write(tmp_path, records.VERDICTS, VERDICT)
    (path,) = tmp_path.rglob(records.VERDICTS)
    content = b"\n".join([FORMAT_1.encode(), damaged, FORMAT_1.encode(), damaged])
    path.write_bytes(content)
    found, skipped = read(tmp_path)
    assert (len(found), skipped, path.read_bytes()) == (2, 2, content)


def test_records_in_the_wrong_targets_folder_are_not_used(tmp_path):
    jobs.write(tmp_path, records.VERDICTS, VERDICT | {"target": "haswell-avx2"})
    (tmp_path / "tuning/tvm/haswell-avx2").rename(tmp_path / "tuning/tvm" / TARGET)
    assert read(tmp_path) == ([], 0)


def test_merged_jobs_rank_by_gain_and_one_verdict_against_is_enough(tmp_path):
    slow_machine = VERDICT | {"seconds": 1.0, "default_seconds": 4.0, "choice": {"kernel": "other"}}
    jobs.write(tmp_path, records.VERDICTS, VERDICT, run="a")
    jobs.write(tmp_path, records.VERDICTS, slow_machine, run="copied/b")
    assert [record.choice["kernel"] for record in winners(read(tmp_path)[0])] == ["other", "gemm"]
    jobs.write(tmp_path, records.VERDICTS, slow_machine | {"error": "wrong result"}, run="c")
    assert [record.choice["kernel"] for record in winners(read(tmp_path)[0])] == ["gemm"]


def test_the_key_follows_only_what_builds_would_use(tmp_path):
    other = VERDICT | {"choice": {"kernel": "other"}}
    jobs.write(tmp_path, records.TRIALS, VERDICT)
    jobs.write(tmp_path, records.VERDICTS, other | {"use": False}, run="against")
    assert key(tmp_path) is None
    jobs.write(tmp_path, records.VERDICTS, VERDICT, run="first")
    first = key(tmp_path)
    jobs.write(tmp_path, records.VERDICTS, VERDICT | {"seconds": 0.0011}, run="again")
    assert first is not None and key(tmp_path) == first
    better = VERDICT | {"seconds": 0.0001, "choice": {"kernel": "better"}}
    jobs.write(tmp_path, records.VERDICTS, better, run="better")
    assert key(tmp_path) not in (None, first)

"""Turns measurements into rows, each compared with the baseline on the same case."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import replace

from accel.dispatch.records import Record
from accel.support.timing import Times
from accel.tools.benchmarking.schedule import Measurement
from accel.tools.benchmarking.schema import Part, Row
from accel.tools.benchmarking.stopwatch import FIRST_TOKEN, LATER_TOKEN
from accel.tools.benchmarking.worker import COUNTS


def tabulate(measurements: Mapping[str, list[Measurement]]) -> list[Row]:
    return [
        _compared(case, each, baseline)
        for case, (baseline, *rivals) in measurements.items()
        for each in (baseline, *rivals)
    ]


def _row(case: str, measured: Measurement) -> Row:
    contender, preparation, usage = (measured.contender, measured.preparation, measured.usage)
    if measured.failure:
        return Row(case, contender.name, measured.failure.status, measured.failure.cause)
    if preparation is None or usage is None:
        return Row(case, contender.name, "skipped", contender.note)
    records = usage.records
    counts = {count: sum(getattr(record, count) for record in records.values()) for count in COUNTS}
    notes = [contender.note, *_remarks(measured, records)]
    return Row(
        case,
        contender.name,
        "fell back" if counts["eager_calls"] else "ok",
        "; ".join(filter(None, notes)) or None,
        time=Times.of(sample.seconds for sample in measured.samples),
        build_seconds=preparation.build_seconds,
        warmup_seconds=preparation.warmup_seconds,
        peak_bytes=usage.peak_bytes,
        startup_peak_bytes=preparation.peak_bytes,
        parts={name: _part(name, measured, records) for name in measured.samples[0].parts},
        **counts,
    )


def _remarks(measured: Measurement, records: Mapping[str, Record]) -> Iterator[str]:
    asked = measured.contender.compile or {}
    used = {name: each for name, each in records.items() if each.compiled_calls or each.eager_calls}
    if records and not used:
        yield "none of the compiled components was called"
    for name, record in used.items():
        if record.eager_calls:
            calls = record.eager_calls + record.compiled_calls
            yield f"{name} ran eagerly in {record.eager_calls} of {calls} calls: {record.reason}"
        elif asked and record.precision != asked["precision"]:
            yield f"{name} ran in {record.precision}, as {asked['precision']} failed the check"
    if asked.get("backend") == "auto" and used:
        yield "chose " + ", ".join(dict.fromkeys(record.backend for record in used.values()))


def _part(name: str, measured: Measurement, records: Mapping[str, Record]) -> Part:
    totals = [sample.parts[name] for sample in measured.samples if name in sample.parts]
    time = Times.of(seconds / calls for calls, seconds in totals)
    record = records.get("model" if name in (FIRST_TOKEN, LATER_TOKEN) else name)
    if record is None:
        return Part(totals[0][0], time)
    return Part(totals[0][0], time, None, record.backend, record.error, record.eager_calls)


def _compared(case: str, measured: Measurement, baseline: Measurement) -> Row:
    row, eager = _row(case, measured), _row(case, baseline)
    if not (row.time and eager.time and measured.preparation and baseline.preparation):
        return row
    parts = {
        name: replace(part, speedup=eager.parts[name].time.median / part.time.median)
        if name in eager.parts
        else part
        for name, part in row.parts.items()
    }
    row = replace(row, speedup=eager.time.median / row.time.median, parts=parts)
    if measured is baseline:
        return row
    ours, theirs = measured.preparation.output, baseline.preparation.output
    if ours.tokens is not None and theirs.tokens is not None:
        made, expected = ours.tokens.shape[1], theirs.tokens.shape[1]
        if made != expected:
            remark = f"made {made} tokens and eager {expected}, so compare the time per token"
            row = replace(row, note="; ".join(filter(None, [row.note, remark])))
    return replace(
        row,
        relative_error=ours.relative_error(theirs),
        psnr=ours.psnr(theirs),
        token_agreement=ours.token_agreement(theirs),
    )

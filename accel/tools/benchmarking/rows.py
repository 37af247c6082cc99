"""Turns trials into rows, each compared with the baseline on the same case."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import replace

from accel.dispatch.records import Record
from accel.support.timing import Times
from accel.tools.benchmarking.results import Part, Row
from accel.tools.benchmarking.schedule import Trial
from accel.tools.benchmarking.stopwatch import FIRST_TOKEN, LATER_TOKEN
from accel.tools.benchmarking.subject import COUNTS


def tabulate(trials: Mapping[str, list[Trial]]) -> list[Row]:
    rows = []
    for case, (baseline, *rivals) in trials.items():
        eager = _row(case, baseline)
        rows.append(_compared(eager, baseline, eager, baseline, differences=False))
        rows += [_compared(_row(case, trial), trial, eager, baseline) for trial in rivals]
    return rows


def _row(case: str, trial: Trial) -> Row:
    contender, preparation, footprint = trial.contender, trial.preparation, trial.footprint
    if trial.failure:
        return Row(case, contender.name, trial.failure.status, trial.failure.cause)
    if preparation is None or footprint is None:
        return Row(case, contender.name, "skipped", contender.note)
    records = footprint.records
    counts = {count: sum(getattr(record, count) for record in records.values()) for count in COUNTS}
    notes = [contender.note, *_remarks(trial, records)]
    return Row(
        case,
        contender.name,
        "fell back" if counts["eager_calls"] else "ok",
        "; ".join(filter(None, notes)) or None,
        time=Times.of(sample.seconds for sample in trial.samples),
        build_seconds=preparation.build_seconds,
        warmup_seconds=preparation.warmup_seconds,
        peak_bytes=footprint.peak_bytes,
        parts={name: _part(name, trial, records) for name in trial.samples[0].parts},
        **counts,
    )


def _remarks(trial: Trial, records: Mapping[str, Record]) -> Iterator[str]:
    asked = trial.contender.compile or {}
    used = {name: each for name, each in records.items() if each.compiled_calls or each.eager_calls}
    if records and not used:
        yield "none of the compiled components was called"
    for name, record in used.items():
        if record.eager_calls:
            calls = record.eager_calls + record.compiled_calls
            yield f"{name} ran eagerly in {record.eager_calls} of {calls} calls: {record.reason}"
        elif record.precision != asked["precision"]:
            yield f"{name} ran in {record.precision}, as {asked['precision']} failed the check"
    if asked.get("backend") == "auto" and used:
        yield "chose " + ", ".join(dict.fromkeys(record.backend for record in used.values()))


def _part(name: str, trial: Trial, records: Mapping[str, Record]) -> Part:
    laps = [sample.parts[name] for sample in trial.samples if name in sample.parts]
    time = Times.of(seconds / calls for calls, seconds in laps)
    record = records.get("model" if name in (FIRST_TOKEN, LATER_TOKEN) else name)
    if record is None:
        return Part(laps[0][0], time)
    return Part(laps[0][0], time, None, record.backend, record.error, record.eager_calls)


def _compared(row: Row, trial: Trial, eager: Row, baseline: Trial, differences: bool = True) -> Row:
    if not (row.time and eager.time and trial.preparation and baseline.preparation):
        return row
    parts = {
        name: replace(part, speedup=eager.parts[name].time.median / part.time.median)
        if name in eager.parts
        else part
        for name, part in row.parts.items()
    }
    row = replace(row, speedup=eager.time.median / row.time.median, parts=parts)
    if not differences:
        return row
    ours, theirs = trial.preparation.outcome, baseline.preparation.outcome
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

"""Opening a saved report. It may have been edited or cut, so all that is used later is checked."""

import math
from typing import Any

from distcompat.doctor.pasted import text
from distcompat.doctor.report.model import Check, DoctorReport, Finding, Outcome, Severity, Timing
from distcompat.doctor.sweep.table import CELLS, Row, Sweep
from distcompat.environment import saved_report
from distcompat.plan.cells import Cell


def load(path: str) -> DoctorReport:
    name = text.name_of(path)
    data = saved_report.parse(text.read(path, saved_report.MOST_MEBIBYTES), name)
    try:
        return _of_a_job(data) if "installed" in data else _of_the_doctor(data)
    except saved_report.DAMAGE as error:
        raise saved_report.damaged(name, error) from None


def _of_the_doctor(data: dict[str, Any]) -> DoctorReport:
    facts = data["facts"]
    return DoctorReport(
        str(facts["source"]),
        _strings(facts["versions"]),
        _strings(facts["variables"]),
        _capabilities(data["capabilities"]),
        [Check(str(c["name"]), Outcome(c["status"]), str(c["detail"])) for c in data["checks"]],
        [
            Finding(
                str(f["id"]),
                Severity(f["severity"]),
                str(f["message"]),
                str(f["fix"]),
                bool(f.get("repaired")),
                str(f.get("link", "")),
            )
            for f in data["findings"]
        ],
        [timing_from(row) for row in data["timings"]],
        _strings(data["stacks"]),
        None if data.get("sweep") is None else _sweep(data["sweep"]),
    )


def _of_a_job(data: dict[str, Any]) -> DoctorReport:
    """What ``distcompat.report().to_json()`` saved."""
    facts = _strings(data["versions"]), _strings(data["settings"])
    report = DoctorReport("a job's own report", *facts, _capabilities(data["capabilities"]))
    counts = [f"{name}: {n}" for name, n in data["fallback_counts"].items()]
    notes = {
        "patched": [f"{patch['target']} ({patch['reason']})" for patch in data["patches"]],
        "fallbacks-run": [*counts, *map(_repair, data.get("repairs", ()))],
        "out-of-reach": data["out_of_reach"],
    }
    report.add(*(Finding("job", Severity.WARNING, str(line), "") for line in data["warnings"]))
    report.add(*(Finding(id, Severity.INFO, "; ".join(n), "") for id, n in notes.items() if n))
    if verified := data.get("verified"):
        detail = ", ".join(f"{key}: {n}" for key, n in verified.items() if key != "by_call")
        status = Outcome.FAILED if verified["wrong"] else Outcome.PASSED
        report.checks.append(Check("verify", status, detail))
    return report


def _repair(row: dict[str, Any]) -> str:
    words = f"{row['times']} x", row["call"], f"by {', '.join(row['fallbacks']) or 'no fallback'}"
    return " ".join(filter(None, [*words, row["line"] and f"at {row['line']}"]))


def timing_from(row: dict[str, Any]) -> Timing:
    numbers = _number(row, "all_reduce"), _measure(row, "permute", -math.inf), _number(row, "pause")
    return Timing(int(row["rank"]), str(row["host"]), *numbers)


def _sweep(data: dict[str, Any]) -> Sweep:
    rows = [row_from(row) for row in data["rows"]]
    return Sweep(str(data["backend"]), str(data["device"]), _count(data, "ranks", 1), rows)


def row_from(row: dict[str, Any]) -> Row:
    cell = Cell.of(row["collective"], row["op"], row["dtype"], None)
    if cell not in CELLS:
        raise ValueError(f"the sweep has no call such as {cell}")
    if _count(row, "wrong_calls") > _count(row, "calls"):
        raise ValueError("a row of the sweep has more wrong calls than calls")
    return Row(
        cell.collective,
        cell.op,
        row["dtype"],
        _count(row, "bytes", 1),
        row["calls"],
        row["wrong_calls"],
        _count({"wrong_values": 0, **row}, "wrong_values"),
        _measure(row, "time_us"),
        _measure(row, "best_us"),
        _measure(row, "bus_gb_per_s"),
        str(row.get("example", "")),
        str(row.get("refused", "")),
    )


def _count(row: dict[str, Any], key: str, least: int = 0) -> int:
    if type(row[key]) is not int or not least <= row[key] < 1 << 62:
        raise ValueError(f"{key} must be a whole number from {least}, not {row[key]!r}")
    return int(row[key])


def _measure(row: dict[str, Any], key: str, least: float = 0) -> float | None:
    return None if row.get(key) is None else _number(row, key, least)


def _number(row: dict[str, Any], key: str, least: float = -math.inf) -> float:
    if type(row[key]) not in (int, float) or not (math.isfinite(row[key]) and row[key] >= least):
        raise ValueError(f"{key} cannot be {row[key]!r}")
    return float(row[key])


def _strings(mapping: dict[str, Any]) -> dict[str, str]:
    return {name: str(value) for name, value in mapping.items()}


def _capabilities(groups: list[dict[str, Any]]) -> list[dict[str, Any]]:
    """Unchanged, once it is sure that they can be shown."""
    for backend in (backend for group in groups for backend in group["backends"]):
        texts = [backend["backend"], backend["device"]]
        for row in backend["verdicts"]:
            texts += [row["collective"], row["status"], row["detail"], *row["fallbacks"]]
            texts += ["" if row[part] is None else row[part] for part in ("op", "dtype", "trait")]
        if not all(isinstance(one, str) for one in texts):
            raise TypeError("a verdict holds something other than text")
    return list(groups)

"""The committed lists of stock backends' gaps on a CPU, and the support tables made from them.

``python tests/support/gaps.py [gloo|ccl]`` rewrites the installed torch's list from a full
probe, and the tables.
"""

import importlib
import sys
from datetime import timedelta

import process_settings  # noqa: F401

# isort: split
import oracle
from ranks import ROOT, TORCH, init, run

import distcompat
from distcompat.api import install

FOLDER = ROOT / "tests" / "data" / "stock_gaps"
TABLE = ROOT / "docs" / "support.md"
HEADER = "# Stock, on CPU, 3 ranks. <status> <collective> <op, trait or -> <dtypes>\n"
MARKER = "<!-- Everything below is written by tests/support/gaps.py. -->\n"


def list_path(backend="gloo"):
    return FOLDER / f"{backend}-{TORCH[0]}.{TORCH[1]}.txt"


def read(path):
    """``{(collective, op or trait, dtype): status}``"""
    gaps = {}
    for line in path.read_text().splitlines()[1:]:
        status, collective, what, *dtypes = line.split()
        for dtype in dtypes or [None]:
            gaps[collective, None if what == "-" else what, dtype] = status
    return gaps


def probed(rank, thorough, statuses=("refused", "wrong"), backend="gloo"):
    if backend == "ccl":
        importlib.import_module("oneccl_bindings_for_pytorch")
    install.turn_on(thorough)
    # Refusals are slow on torch 2.1, and the full probe meets hundreds.
    init(backend, timeout=timedelta(minutes=4))
    assert not distcompat.report().warnings
    cpu = next(b for b in distcompat.capabilities().to_dict()["backends"] if b["device"] == "cpu")
    return {
        (row["collective"], row["op"] or row["trait"], row["dtype"]): row["status"]
        for row in cpu["verdicts"]
        if row["status"] in statuses
    }


def written(gaps):
    lines = {}
    for (collective, what, dtype), status in gaps.items():
        lines.setdefault(f"{status} {collective} {what or '-'}", []).append(dtype or "")
    return HEADER + "".join(f"{key} {' '.join(on)}".strip() + "\n" for key, on in lines.items())


def table():
    return "".join(
        f"\n## What {backend} gets wrong on a CPU\n{_table(backend)}" for backend in ("gloo", "ccl")
    )


def _table(backend):
    paths = sorted(FOLDER.glob(f"{backend}-*.txt"), key=lambda path: int(path.stem.split(".")[1]))
    lists = {path.stem.removeprefix(f"{backend}-"): read(path) for path in paths}
    moved = [name for name in oracle.MOVEMENTS if name != "gather_into_tensor"]
    lines = []
    for collective in oracle.REDUCTIONS + moved + oracle.COALESCED:
        releases = {}
        for release, gaps in lists.items():
            own = {key[1:]: status for key, status in gaps.items() if key[0] == collective}
            releases.setdefault(_summary(own), []).append(release)
        for index, (text, names) in enumerate(releases.items()):
            title = "" if index else f"`{collective}`".replace("`send`", "`send`, `recv`")
            lines.append(f"| {title} | {', '.join(names)} | {text} |\n")
    return "\n| Collective | torch | Refused | Silently wrong |\n|---|---|---|---|\n" + "".join(
        lines
    )


def _summary(gaps):
    if gaps.get(("SUM", "float32"), gaps.get((None, "float32"))) == "refused":
        return "everything | "
    columns = []
    for status in ("refused", "wrong"):
        cells = [cell for cell, found in gaps.items() if found == status]
        dtypes = [dtype for what, dtype in cells if what in ("SUM", None) and dtype != "bool"]
        ops = [
            what
            for what, dtype in cells
            if dtype == ("int32" if what and what[0] == "B" else "float32")
        ]
        rest = [
            f"{what} on {'integers' if 'int' in dtype else dtype}"
            for what, dtype in cells
            if dtype and what not in ops and dtype not in dtypes
        ]
        families = [d[:6] if d.startswith("float8") else d.split("_")[0] for d in dtypes]
        traits = [what for what, dtype in cells if dtype is None]
        columns.append(", ".join(dict.fromkeys([*ops, *rest, *families, *traits])))
    return " | ".join(columns)


if __name__ == "__main__":
    backend = sys.argv[1] if sys.argv[1:] else "gloo"
    found = run(probed, 3, True, ("refused", "wrong"), backend)[0]
    list_path(backend).write_text(written(found))
    TABLE.write_text(TABLE.read_text().split(MARKER)[0] + MARKER + table())

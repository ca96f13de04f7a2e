"""Saved reports: opening them, ``--compare``, ``--reproducer``, and how findings are shown."""

import ast
import contextlib
import copy
import io
import json
import math
import os
import random
import re
import sys

import pytest
from commands import call, torchrun
from doctor_ranks import KIB, MIB
from nested import places_in
from ranks import ROOT, SUPPORT, TORCH, run

import distcompat
from distcompat.cli import main
from distcompat.doctor.report import reproducer
from distcompat.plan.cells import DTYPES, MEANINGFUL, REDUCTIONS

one_stack = pytest.mark.stack_independent

SCHEMA_1 = json.loads((ROOT / "tests" / "data" / "reports" / "schema-1.json").read_text())
SIZES = (4, KIB, MIB, 4 * MIB)


def verdict(collective, status, op=None, dtype="float32", trait=None):
    cell = {"collective": collective, "op": op, "dtype": dtype, "trait": trait}
    return {**cell, "status": status, "detail": "", "fallbacks": []}


def report(*verdicts, wrong=(), refused=(), rare=(), speed=2.0, backend="gloo", errors=()):
    """With a sweep of all-reduce, which is ``wrong``, ``refused`` or rarely wrong at some sizes."""
    rows = [
        {
            "collective": "all_reduce",
            "op": "SUM",
            "dtype": "float32",
            "bytes": size,
            "calls": 0 if size in refused else 25,
            "wrong_calls": 25 if size in wrong else int(size in rare),
            "refused": "no" if size in refused else "",
            "time_us": size / speed / 1e3,
            "bus_gb_per_s": speed,
        }
        for size in SIZES
    ]
    return {
        "schema": 1,
        "facts": {"source": "a test", "versions": {"torch": "2.14.0"}, "variables": {}},
        "capabilities": [
            {"backends": [{"backend": backend, "device": "cpu", "verdicts": [*verdicts]}]}
        ],
        "checks": [],
        "findings": [{"id": id, "severity": "error", "message": "", "fix": ""} for id in errors],
        "timings": [],
        "stacks": {},
        "sweep": {"backend": backend, "device": "cpu", "ranks": 2, "rows": rows},
    }


@pytest.fixture
def doctor(tmp_path, capsys):
    def doctor(new, *flags, old=None):
        for flag, content in (("--from", new), ("--compare", old)):
            if content is not None:
                path = tmp_path / f"{flag[2:]}.json"
                path.write_text(content if isinstance(content, str) else json.dumps(content))
                flags += (flag, str(path))
        code = main(["doctor", *flags])
        return code, "".join(capsys.readouterr())

    return doctor


def broadcast(status):
    return report(verdict("broadcast", status))


def without_a_device(had_one):
    """An old report, and a new one that has warned of no device."""
    old, new = report(), report()
    old["capabilities"][0]["backends"][0]["device"] = "cuda" if had_one else "cpu"
    new["findings"] = [{"id": "no-device", "severity": "warning", "message": "", "fix": ""}]
    return old, new


CHANGES = {
    "the devices are gone": (*without_a_device(had_one=True), 1),
    "there never was a device": (*without_a_device(had_one=False), 0),
    "nothing": (report(), report(), 0),
    "only slower": (report(), report(speed=0.2), 0),
    "wrong at a size": (report(), report(wrong=[4 * MIB]), 1),
    "cured": (report(wrong=[4 * MIB]), report(), 0),
    "as wrong as before": (report(wrong=[MIB]), report(wrong=[MIB], errors=["wrong-values"]), 0),
    "wrong at more sizes": (report(wrong=[4 * MIB]), report(wrong=[MIB, 4 * MIB]), 1),
    "a rare fault shows elsewhere": (report(rare=[KIB]), report(rare=[MIB]), 0),
    "refused at a size": (report(), report(refused=[4 * MIB]), 1),
    "wrong became refused": (report(wrong=[KIB]), report(refused=[KIB]), 0),
    "so did a right size": (report(wrong=[KIB]), report(refused=[KIB, MIB]), 1),
    "a verdict became refused": (broadcast("native"), broadcast("refused"), 1),
    "a refusal became wrong": (broadcast("refused"), broadcast("wrong"), 1),
    "a wrong verdict became refused": (broadcast("wrong"), broadcast("refused"), 0),
    "a call that is new": (report(), broadcast("refused"), 0),
    "an error that is no call's": (report(), report(errors=["ipex-mismatch"]), 0),
    "no call works": (report(), report(errors=["backend-missing"]), 1),
}


@one_stack
@pytest.mark.parametrize("name", CHANGES)
def test_compare_fails_only_if_something_became_wrong_or_refused(doctor, name):
    old, new, code = CHANGES[name]
    assert doctor(new, old=old)[0] == doctor(new, "--markdown", old=old)[0] == code
    assert json.loads(doctor(new, "--json", old=old)[1])["comparison"]["has_regressed"] == code


@one_stack
def test_compare_shows_versions_verdicts_findings_and_bandwidth(doctor):
    new = report(verdict("broadcast", "refused"), wrong=SIZES[2:], speed=1, errors=["wrong-values"])
    new["facts"]["versions"]["torch"] = "2.15.0"
    text = " ".join(doctor(new, old=broadcast("native"))[1].split())
    assert "torch: 2.14.0 -> 2.15.0" in text
    assert "worse all_reduce SUM float32: right -> wrong from 1 MiB to 4 MiB" in text
    assert "worse broadcast float32: native -> refused" in text
    assert "wrong-values: absent -> error" in text
    assert "at 4 MiB: 2 GB/s -> 1 GB/s (-50%)" in text


@one_stack
def test_a_report_from_before_the_sweep_compares_either_way(doctor):
    swept = SCHEMA_1 | {"sweep": report()["sweep"]}
    assert doctor(swept, old=SCHEMA_1)[0] == doctor(SCHEMA_1, old=swept)[0] == 0
    before = report(verdict("all_reduce", "native", "SUM"))
    del before["sweep"]
    assert doctor(report(wrong=[MIB]), old=before)[0] == 1


@one_stack
@pytest.mark.parametrize(
    ("content", "words"),
    [
        ("[" * 100_000, "nested too deeply"),
        ('{"schema": 1, "x": ' + "[" * 200 + "]" * 200 + "}", "nested too deeply"),
        (json.dumps(report())[:-40], "is not JSON"),
        (json.dumps(report(speed=math.nan)), "cannot be nan"),
        ("[1]", "no schema number"),
        (json.dumps(report()).replace('"calls": 25', '"calls": -1'), "whole number"),
        (json.dumps(report()).replace("all_reduce", "barrier"), "no call such as"),
    ],
    ids=lambda value: value[:20],
)
def test_a_bad_report_is_refused_on_either_side(doctor, content, words):
    for code, text in (doctor(content), doctor(report(), old=content)):
        assert code == 2 and words in text and len(text.splitlines()) == 1


@one_stack
def test_no_damage_to_a_report_is_a_crash_or_becomes_code(doctor):
    hostile = 'x\'"""\n)\nraise SystemExit(7) #{}\x1b[2J'
    sound = report(verdict("reduce", "wrong", "MAX", "int32"), wrong=[MIB], errors=["rank-died"])
    sound["timings"] = SCHEMA_1["timings"][:1]
    generator = random.Random(0)
    for index in range(len(list(places_in(sound)))):
        for value in (hostile, generator.choice([None, -1, 0, 10**400, 1e308, True, [], {}, [[]]])):
            damaged = copy.deepcopy(sound)
            holder, key = list(places_in(damaged))[index]
            holder[key] = value
            shown = doctor(damaged, "--verbose"), doctor(damaged, old=sound)
            assert not any("\x1b" in text for _, text in shown)
            code, script = doctor(damaged, "--reproducer")
            assert code == 2 or (ast.parse(script) and "SystemExit" not in script)


@one_stack
def test_findings_that_share_a_cure_say_it_once(doctor):
    saved = report()
    saved["findings"] = [
        {"id": f"id-{n}", "severity": "warning", "message": f"Trouble {n}.", "fix": "Do this."}
        for n in range(10)
    ]
    for flags in ([], ["--verbose"], ["--markdown"]):
        text = doctor(saved, *flags)[1]
        assert text.count("Do this.") == 1 and text.count("Trouble") == 10
        assert doctor(SCHEMA_1, *flags)[1].count("import distcompat.auto") == 1


@one_stack
def test_the_table_has_size_time_bandwidth_and_wrong_values(doctor):
    saved = report(wrong=[MIB])
    saved["sweep"]["rows"][2]["wrong_values"] = 77
    assert "all_reduce 4 MiB 2097 2.000 100 77" in " ".join(doctor(saved)[1].split())
    assert "1048576 524 2.000 25 25 77" in " ".join(doctor(saved, "--verbose")[1].split())


def run_scripts(rank, scripts, is_repaired=False):
    """Each one's exit code and output. They share a group, which the first sets up."""
    import faulty  # noqa: F401
    import torch.distributed as dist

    if is_repaired:
        distcompat.install()
    init, destroy, results = dist.init_process_group, dist.destroy_process_group, []
    dist.init_process_group = lambda backend: dist.is_initialized() or init(backend)
    dist.destroy_process_group = lambda group=None: group and destroy(group)
    for script in scripts:
        with contextlib.redirect_stdout(io.StringIO()) as output, pytest.raises(SystemExit) as end:
            exec(script, {"__name__": "__main__"})
        results.append((end.value.code, output.getvalue()))
    return results


@one_stack
@pytest.mark.slow
def test_under_torchrun_the_reproducer_shows_got_and_expected_and_passes_once_cured(
    doctor, tmp_path
):
    saved = report(
        verdict("broadcast", "wrong", trait="strided"), wrong=SIZES[2:], backend="faulty"
    )
    _, script = doctor(saved, "--reproducer", "--import", "faulty")
    imports = set(re.findall(r"(?m)^ *(?:import|from) (\w+)", script))
    assert imports - sys.stdlib_module_names == {"torch"} and "distcompat" not in script
    assert "('all_reduce', 'SUM', 'float32', None, 262144, 12)" in script[:1000]
    (tmp_path / "script.py").write_text(script)
    env = {"CORRUPT": "size >= 1 << 20", "PYTHONPATH": str(SUPPORT)}
    done = call(sys.executable, *torchrun(tmp_path / "script.py"), env=os.environ | env)
    assert done.code == 1 and "WRONG in 12 of 12 calls. 1 of 262144 values" in done.output
    got, expected = (json.loads(line.split(None, 1)[1]) for line in done.output.splitlines()[1:3])
    assert got == [expected[0] + 3]
    assert [code for ((code, _),) in run(run_scripts, 2, [script])] == [0, 0]


@one_stack
def test_the_reproducer_repeats_enough_for_a_rare_fault(doctor):
    _, script = doctor(report(rare=[KIB], backend="faulty"), "--reproducer")
    results = run(run_scripts, 3, [script], env={"CORRUPT": "number % 25 == 0"})
    assert all(code == 1 and "WRONG in 12 of 300 calls" in text for ((code, text),) in results)
    assert "no wrong result" in doctor(report(), "--reproducer")[1]


@pytest.mark.slow
def test_a_reproducer_of_any_call_passes_where_the_call_is_right(doctor):
    verdicts = []
    for name in reproducer.COLLECTIVES:
        op = "SUM" if name in REDUCTIONS else None
        verdicts += [verdict(name, "wrong", op, trait=t) for t in (None, "strided", "transposed")]
    for dtype in ("bool", "int8", "int64", "float16", "bfloat16", "complex64"):
        verdicts += [
            verdict("all_reduce", "wrong", op, dtype) for op in MEANINGFUL[DTYPES[dtype].kind]
        ]
    scripts = [
        doctor(report(one), "--reproducer")[1].replace(", 12),", ", 2),") for one in verdicts
    ]
    for results in run(run_scripts, 3, scripts, True):
        assert [text for code, text in results if code or "right" not in text] == []


def test_the_reproducer_fails_on_the_faults_that_stock_gloo_has(doctor):
    verdicts = [
        verdict("all_reduce", "wrong", "SUM", "bool"),
        verdict("all_reduce", "wrong", "SUM", trait="strided"),
        verdict("broadcast", "wrong", trait="transposed"),
    ]
    if (2, 8) <= TORCH < (2, 14):
        verdicts.append(verdict("all_reduce", "wrong", "AVG", "float16"))
    scripts = [doctor(report(one), "--reproducer")[1] for one in verdicts]
    by_script = zip(*run(run_scripts, 2, scripts), strict=True)
    assert all(any(code for code, _ in results) for results in by_script)

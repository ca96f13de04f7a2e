"""The published JSON Schema, and the loader that reads what it describes."""

import json

import pytest
import report_schema
import torch
import torch.distributed as dist
from doctor_ranks import examine
from ranks import ROOT, init, run

import distcompat
from distcompat.cli import main
from distcompat.doctor.run.stages import Stage
from distcompat.watch.findings import Finding, FindingId

pytestmark = pytest.mark.stack_independent

REPORTS = ROOT / "tests" / "data" / "reports"
"""Real reports of earlier releases, with their long lists cut short."""


def opened(capsys, path, *flags):
    code = main(["doctor", "--json", "--from", str(path), *map(str, flags)])
    output, errors = capsys.readouterr()
    return code, errors or json.loads(output)


def saved(tmp_path, report):
    (tmp_path / "report.json").write_text(json.dumps(report))
    return tmp_path / "report.json"


def test_the_published_schema_is_that_of_the_dataclasses():
    published = json.loads(report_schema.FILE.read_text())
    assert published == report_schema.schema(), "run python tests/support/report_schema.py"


def test_a_real_report_of_the_doctor_fits_and_opens_whole(tmp_path, capsys):
    report, _ = examine(2, "gloo", Stage.SWEEP, max_size=4, repeats=1)
    path = saved(tmp_path, report.to_dict())
    _, compared = opened(capsys, path, "--compare", REPORTS / "schema-1.json")
    report_schema.check(compared)
    assert compared.pop("comparison")["versions"] and report.sweep
    assert compared == json.loads(path.read_text())


def report_of_a_job(rank):
    init()
    dist.all_reduce(torch.ones(2, dtype=torch.int16))
    distcompat.check()
    return distcompat.report().to_json()


def test_a_real_report_of_a_job_fits_and_what_the_watch_found_is_shown(tmp_path, capsys):
    report = json.loads(run(report_of_a_job, 2, env={"DISTCOMPAT_VERIFY": "1"})[0])
    assert report["repairs"] and report["verified"]
    found = Finding(FindingId.DEADLOCK, "", [1], ["n1"], ["Rank 1 waits for 0."], is_proved=True)
    report["findings"].append(found.to_dict())
    report_schema.check(report)
    code, shown = opened(capsys, saved(tmp_path, report))
    assert code == 1 and shown["findings"][0]["message"] == "Rank 1 waits for 0."


@pytest.mark.parametrize("path", sorted(REPORTS.glob("*.json")), ids=lambda path: path.stem)
def test_a_report_of_an_earlier_release_fits_and_opens_whole(capsys, path):
    report = json.loads(path.read_text())
    report_schema.check(report)
    code, shown = opened(capsys, path)
    assert code == 0 and shown["capabilities"] == report["capabilities"]
    if "facts" in report:
        assert shown == report
    else:
        assert shown["facts"]["versions"] == report["versions"]
        texts = [patch["target"] for patch in report["patches"]] + report["out_of_reach"]
        assert all(text in json.dumps(shown) for text in [*texts, *report["fallback_counts"]])


@pytest.mark.parametrize(
    ("old", "new", "words"),
    [
        ('"severity": "warning"', '"severity": "bad"', "findings[0].severity cannot be 'bad'"),
        ('"pause": 0.26', '"pause": true', "timings[0].pause cannot be True: give a number"),
        ('"checks"', '"cheques"', "it lacks 'checks'"),
        ('"fallbacks"', '"f"', "capabilities[0].backends[0].verdicts[0] lacks 'fallbacks'"),
    ],
)
def test_the_schema_and_the_loader_refuse_the_same_damage(tmp_path, capsys, old, new, words):
    import jsonschema

    report = json.loads((REPORTS / "schema-1.json").read_text().replace(old, new))
    with pytest.raises(jsonschema.ValidationError):
        jsonschema.validate(report, json.loads(report_schema.FILE.read_text()))
    code, error = opened(capsys, saved(tmp_path, report))
    assert code == 2 and words in error


def test_a_key_from_a_later_release_is_passed_over(tmp_path, capsys):
    report = json.loads((REPORTS / "schema-1.json").read_text())
    assert opened(capsys, saved(tmp_path, report | {"later": [1]})) == (0, report)

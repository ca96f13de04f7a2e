"""The score in docs/explain.md, with its labels and its script in benchmarks/."""

import re
import runpy
from collections import Counter
from pathlib import Path

import pytest

from distcompat import explain
from distcompat.explain import known

pytestmark = pytest.mark.stack_independent

ROOT = Path(__file__).parents[2]
PAGE = (ROOT / "docs" / "explain.md").read_text()
LABELS = known.read_toml(ROOT / "benchmarks" / "explain_score.toml")["message"]


def test_the_score_is_the_sum_of_the_labels():
    section = PAGE.partition("### How often it is right")[2].partition("\n## ")[0]
    rows = re.findall(r"^\| ([\w ]+) \| (\d+) \|", section, re.M)
    scored = Counter(label["scored"] for label in LABELS)
    assert {outcome: int(count) for outcome, count in rows} == scored


def test_no_scored_thread_is_a_source_and_every_label_has_real_ids():
    sources = {source for error in known.errors().values() for source in error.sources}
    for label in LABELS:
        assert label["address"] not in sources
        assert set(label["ids"]) <= set(explain.by_id())


@pytest.mark.parametrize(
    ("message", "id", "word", "outcome"),
    [
        ("Duplicate GPU detected", "nccl-duplicate-gpu", "set_device", "Right"),
        ("Duplicate GPU detected", "nccl-duplicate-gpu", "firewall", "Only the meaning"),
        ("Duplicate GPU detected", "port-in-use", "set_device", "Wrong"),
        ("EFA device has no rdma-read capability", "efa-has-no-rdma", "firewall", "Wrong"),
        ("KeyError: 'labels'", "port-in-use", "port", "No answer"),
    ],
)
def test_the_script_tells_the_outcomes_apart(message, id, word, outcome):
    judge = runpy.run_path(str(ROOT / "benchmarks" / "explain_score.py"))["judge"]
    assert judge(message, {"ids": [id], "words": [word]})[0] == outcome

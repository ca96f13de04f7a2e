"""Every entry of ``distcompat/explain/errors/`` is the answer to its own sample."""

import re
import subprocess
import sys
from pathlib import Path

import pytest

from distcompat import explain
from distcompat.explain import known
from distcompat.faults import catalogue

pytestmark = pytest.mark.stack_independent

NO_STACK = explain.Stack("", {})
WITH_SIGNS = [error for error in known.errors().values() if error.signs]


@pytest.mark.parametrize("error", WITH_SIGNS, ids=lambda error: error.id)
def test_a_sample_gets_its_own_entry_and_no_other(error):
    assert error.sample
    answers = explain.of_query(error.sample, NO_STACK).answers
    leading = [(one.id, one.sure) for one in answers if one.line == answers[0].line]
    assert leading == [(error.id, True)]
    assert answers[0].cure.endswith(".") and answers[0].next
    for cause in error.causes:
        if cause.sample:
            assert explain.of_query(cause.sample, NO_STACK).answers[0].cure == cause.text
    for sign in error.signs:
        assert error.causes_of(sign), sign


def test_no_id_is_used_twice():
    files = Path(known.__file__).with_name("errors").glob("*.toml")
    ids = [entry["id"] for file in files for entry in known.read_toml(file)["error"]]
    assert len({*ids, *catalogue.BY_ID}) == len(ids) + len(catalogue.BY_ID)


def test_every_regex_compiles_and_every_id_in_an_entry_exists():
    for error in known.errors().values():
        conditions = [(one.only_if, one.first_if, one.unless) for one in error.causes]
        for pattern in (error.beside, *error.patterns, *sum(conditions, ())):
            re.compile(known.expanded(pattern))
        assert error.aftermath_of in ("", *known.errors())
        assert error.fault in ("", *catalogue.BY_ID)


def test_the_commands_start_without_a_toml_parser():
    script = "import sys, distcompat.cli.commands; print({'tomllib', 'tomli'} & {*sys.modules})"
    output = subprocess.check_output([sys.executable, "-c", script], text=True, timeout=60)
    assert output == "set()\n"

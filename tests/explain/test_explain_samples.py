"""Every entry of ``distcompat/explain/errors/`` is the answer to its own sample."""

import re
import subprocess
import sys
from pathlib import Path

import pytest

import distcompat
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


def test_every_entry_names_its_sources():
    """A source is an address, a file of distcompat, or a binary file of a named release."""
    root = Path(distcompat.__file__).parents[1]
    for error in known.errors().values():
        assert error.sources, error.id
        for source in error.sources:
            if source.startswith("distcompat/"):
                assert (root / source).is_file(), error.id
            else:
                assert re.fullmatch(r"https://\S+|\S+ of \S+ \d[\d.]*", source), error.id
                assert not re.search("/blob/(main|master)/", source), error.id


def test_a_sample_is_more_than_a_copy_of_a_sign():
    for error in WITH_SIGNS:
        assert error.sample not in error.signs, error.id


def test_ranks_that_differ_or_wait_are_sent_to_the_watch():
    for id in ("gloo-size-mismatch", "object-sizes-garbled", "nccl-watchdog-timeout"):
        answer = explain.of_query(known.errors()[id].sample, NO_STACK).answers[0]
        assert answer.next.startswith("DISTCOMPAT=1 <") and "distcompat.auto" in answer.repair


IN_A_GATHER = '  File "distributed_c10d.py", line 9, in all_gather_object\n'
IN_THE_MODEL = '  File "model.py", line 9, in attention\n'
ON_THE_HOST = "RuntimeError: DefaultCPUAllocator: can't allocate memory: you tried to allocate"
ON_A_GPU = "torch.OutOfMemoryError: CUDA out of memory. Tried to allocate"
TRAPPED = "RuntimeError: CUDA error: unspecified launch failure"


@pytest.mark.parametrize(
    ("message", "id"),
    [
        (f"{IN_A_GATHER}{ON_THE_HOST} 4611686018427387904 bytes.", "object-sizes-garbled"),
        (f"{IN_A_GATHER}{ON_THE_HOST} 4096 bytes.", "rank-killed"),
        (f"{IN_A_GATHER}{ON_A_GPU} 131072.00 GiB.", "object-sizes-garbled"),
        (f"{IN_A_GATHER}{ON_A_GPU} 2.00 GiB.", "device-out-of-memory"),
        (f"{IN_THE_MODEL}{ON_A_GPU} 2048.00 GiB.", "device-out-of-memory"),
        (f"RuntimeError: DeepEP error: CPU recv timeout\n{TRAPPED}", "deepep-timeout"),
        (f"{TRAPPED}\nRuntimeError: DeepEP error: CPU recv timeout", "device-kernel-crashed"),
        ("NET/OFI Unable to register memory (type = 2). RC: -22", "efa-gpu-memory-refused"),
        ("NET/OFI Unable to register memory (type = 2). RC: -12", "nccl-ib-memory-lock"),
        ("TPU initialization failed: open(/dev/vfio/0): Device or resource busy", "tpu-busy"),
        ("nvshmem/init.cu:9: non-zero status: 7 building transport map failed", "nvshmem-error"),
        ("bootstrap_uid.cpp:99: Message truncated : received 58 bytes instead of 8", None),
        ("ServerArgs(deepep_mode='auto', watchdog_timeout=300)", None),
        ("NCCL INFO socketPollConnect: connect returned Connection refused, retrying", None),
        ("WARNING:root:Unsupported nprocs (2), ignoring...", None),
    ],
)
def test_messages_that_look_alike_are_told_apart(message, id):
    answers = explain.of_query(message, NO_STACK).answers
    assert (answers[0].id if answers else None) == id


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

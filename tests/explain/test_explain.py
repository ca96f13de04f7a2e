"""``distcompat explain`` on ids and messages. The samples are ours, in the form of real ones."""

import ast
import gzip
import itertools
import json
import re
from pathlib import Path

import pytest

import distcompat
from distcompat import explain
from distcompat.cli import explanation, main
from distcompat.environment import packages
from distcompat.explain import known, signs
from distcompat.explain.answers import Explanation, answer_of
from distcompat.explain.matching import Match
from distcompat.faults import catalogue

pytestmark = pytest.mark.stack_independent

NO_STACK = explain.Stack("", {})
PACKAGE = Path(distcompat.__file__).parent
NCCL = "gpu7:41:97 [2] misc/x.cc:1 NCCL WARN "
GLOO = "RuntimeError: [/pytorch/third_party/gloo/gloo/transport/tcp/pair.cc:1] "
CAST = "RuntimeError: result type Float can't be cast to the desired output type Long"
INFERENCE = "RuntimeError: Inplace update to inference tensor outside InferenceMode is not allowed."
NOT_XLA = "RuntimeError: Check failed: device.type() == at::kXLA (cpu vs. xla)"
SPLIT = "No backend for the parent process group or its backend does not support splitting"
OVERWRITTEN = "x needed for gradient computation has been modified by an inplace operation"
UNEQUAL = "tensors are not equal in size or data type"
IN_A_CALL = '  File "distributed_c10d.py", line 9, in all_reduce\n    work.wait()\n'
IN_A_LOSS = (
    '  File "torch/nn/parallel/distributed.py", line 9, in forward\n    return self.module(x)\n'
    '  File "train.py", line 4, in forward\n    loss = F.mse_loss(logits, mask)\n'
)


@pytest.fixture(autouse=True)
def this_machine(monkeypatch):
    monkeypatch.setattr(packages, "installed", lambda: {"torch": "2.13.0+cpu"})


@pytest.fixture
def run(capsys):
    def run(*arguments):
        code = main(["explain", *arguments])
        output = capsys.readouterr().out
        return code, json.loads(output) if "--json" in arguments else " ".join(output.split())

    return run


def leading(message, stack=None):
    """The ids for the first failure's line, with a "?" for each that is only a possibility."""
    answers = explain.of_query(message, stack or explain.this_machine()).answers
    first = [one for one in answers if one.line == answers[0].line]
    return " ".join(one.id + "?" * (not one.sure) for one in first)


@pytest.mark.parametrize(
    ("message", "ids"),
    [
        ("map::at", "ccl-missing-ops? ccl-missing-dtypes? mpi-missing-ops? mpi-missing-dtypes?"),
        (f"backend=mpi\n{IN_A_CALL}IndexError: map::at", "mpi-missing-ops mpi-missing-dtypes"),
        (f"{IN_A_LOSS}IndexError: map::at", "other-error"),
        (IN_A_LOSS + CAST, "other-error"),
        (
            'backend=mpi\n  File "a.py"\n    loss.backward()\nIndexError: map::at',
            "mpi-missing-ops? mpi-missing-dtypes?",
        ),
        (CAST, "integer-avg?"),
        (f"{IN_A_CALL}{CAST}", "integer-avg"),
        (f"backend=gloo\n{IN_A_CALL}{CAST}", "gloo-no-integer-avg"),
        ("Signal 8 (SIGFPE) received by PID 7", "rank-crashed gloo-empty-all-gather?"),
        (INFERENCE, "gloo-inference-mode?"),
        (IN_A_LOSS + INFERENCE, "other-error"),
        (f'  File "a.py"\n    dist.all_gather(parts, x)\n{INFERENCE}', "gloo-inference-mode"),
        ("RuntimeError: Work::getFuture not implemented.", "backend-lacks-part"),
        (IN_A_LOSS + NOT_XLA, "xla-not-an-xla-tensor"),
        (f'  File "a.py", in all_gather_object\n{NOT_XLA}', "xla-no-object-collectives"),
        (SPLIT, "backend-cannot-split"),
        (f"backend=xccl\n{SPLIT}", "xccl-no-split"),
        (
            "Tensors must be contiguous",
            "nccl-needs-contiguous-tensors xccl-needs-contiguous-tensors",
        ),
        ("NCCL version 2.27.3\nTensors must be contiguous", "nccl-needs-contiguous-tensors"),
        ("frame #1: f() in _XLAC.cpython-310.so", ""),
        ("ImportError: _XLAC.cpython-310.so: undefined symbol: f", "xla-version-mismatch"),
        ("ValueError: Backend FLASH does not support sliding windows", ""),
        ("OSError: [Errno 98] Address already in use", "port-in-use?"),
        ('  File "web.py", in serve\nOSError: [Errno 98] Address already in use', "other-error"),
        ("RuntimeError: Address already in use", "port-in-use"),
        ("Connection closed by peer", "gloo-peer-ended?"),
        ('  File "db.py", in query\nOSError: Connection closed by peer', "other-error"),
        ("ValueError: Invalid backend: 'ccl'", "backend-unknown"),
        ('  File "plot.py", in draw\nValueError: Invalid backend: "qt9"', "other-error"),
        ("psycopg.errors.OutOfMemory: out of shared memory", ""),
        ("Aborted (core dumped)", "rank-aborted?"),
        ("Segmentation fault (core dumped)", "rank-crashed?"),
        ("job.sh: line 3: 7 Segmentation fault python train.py", "rank-crashed"),
        ("NCCL version 2.27.3\nSegmentation fault (core dumped)", "rank-crashed"),
        ("error: unrecognized arguments: --local-dir", ""),
        ("nginx: worker process 7 exited on signal 9", "rank-killed?"),
        ("nginx: worker process 7 exited on signal 11", "rank-crashed?"),
        ('  File "pool.py"\nLostError: Worker exited: signal 9 (SIGKILL).', "other-error"),
        ("traceback : Signal 9 (SIGKILL) received by PID 7", "rank-killed"),
        ("slurmstepd: error: Detected 1 oom_kill event in StepId=1.0", "rank-killed"),
        ("Can't pickle local object 'f.<locals>.g'", "spawn-cannot-pickle?"),
        ("gloo/transport/ibverbs/buffer.cc:1] Error: Send timeout", "gloo-timeout"),
        ("RuntimeError: [1] is out of bounds for storage of size 0", "sharded-storage-freed?"),
        ("error: argument --name: expected one argument", ""),
        ("Expected all tensors to be on the same device, but found cuda:0 and cpu!", ""),
        ("ValueError: Tensors must be XPU and dense", "no-backend-for-device"),
        (f"RuntimeError: xpu_alltoall_base: {UNEQUAL}", "tensors-do-not-fit"),
        (f"backend mpi, in all_gather: {UNEQUAL}", "mpi-no-uneven-parts"),
        ("websocket closed, will retry", ""),
        ("[enforce fail at linux.cc:1] dirp != nullptr", ""),
        ("unable to open shared memory object </a> in read-write mode: Permission denied", ""),
        (OVERWRITTEN, "ddp-buffers-overwritten?"),
        (f"{IN_A_LOSS}RuntimeError: {OVERWRITTEN}", "other-error"),
        (
            "all_reduce backward only supports 'sum' reduction, got 'avg'",
            "functional-avg-no-backward",
        ),
        ("[rank3]: ValueError: Cannot use ReduceOp.PREMUL_SUM\n with XCCL", "xccl-no-premul-sum"),
        ("ProcessGroupUCC input tensor has to be contiguous", "ucc-needs-contiguous-tensors"),
        ("Known fault oneccl-multinode-fsdp2-hang (xccl).", "oneccl-multinode-fsdp2-hang"),
        ("  warning long-tail (not repaired)", "long-tail"),
        ("the scheduler path", "xccl-premul-sum-in-reduce? xccl-avg-refused-on-some-paths?"),
    ],
)
def test_generic_or_shared_words_count_only_beside_evidence(message, ids):
    assert leading(message) == ids


def test_an_error_of_the_script_matches_nothing(run):
    code, output = run(IN_A_LOSS + CAST)
    assert code == 1 and "No known fault matches" in output and "AVG" not in output
    assert "Any C++ library" in run("map::at")[1]
    assert run("xccl-no-premul")[0] == 1 and "xccl-no-premul-sum" in run("xccl-no-premul")[1]


@pytest.mark.parametrize(
    ("message", "words"),
    [
        ("Backend acme does not support reduce_scatter", "acme does not have reduce_scatter"),
        ("ProcessGroupAcme does not support gather", "Acme does not have gather"),
        ("no support for _allgather_base in Acme process group", "Acme does not have _allgather"),
        ("Backend acme does not support startCoalescing", "acme does not have this: startCoal"),
    ],
)
def test_any_backend_that_lacks_any_call_is_named(run, message, words):
    assert words in run(message)[1]


def test_a_cure_fits_the_stack(run, tmp_path):
    message = "RuntimeError: Distributed package doesn't have XCCL built in"
    output = run(message)[1]
    assert "torch 2.13.0+cpu, built for CPUs only" in output and "Upgrade" not in output
    assert [one.id for one in explain.in_message(message)] == ["xccl-not-in-this-build"]
    (tmp_path / "list").write_text("torch==2.7.0+xpu")
    assert "Upgrade to torch 2.8" in run(message, "--packages", str(tmp_path / "list"))[1]
    xpu = explain.Stack("", {"torch": "2.9.0+xpu", "xpu": ""})
    assert leading("Tensors must be contiguous", xpu) == "xccl-needs-contiguous-tensors"
    refusal = f"{IN_A_CALL}RuntimeError: Invalid scalar type"
    for error, expected in (
        (refusal, ("gloo-missing-dtypes", True)),
        (f"    dist.all_gather(parts, x)\n{INFERENCE}", ("gloo-inference-mode", False)),
    ):
        (answer,) = run(f"PyTorch version: 2.9.0\n{error}", "--json")[1]["answers"]
        assert (answer["id"], answer["sure"]) == expected
    # This machine's torch rules nothing out, since the message may be from another.
    assert "Cure With torch below 2.2: Upgrade" in run(refusal)[1]


@pytest.mark.parametrize(
    "message",
    [
        "Distributed package doesn't have NCCL built in",
        *(f"No backend type associated with device type {kind}" for kind in ("cpu", "cuda", "xpu")),
    ],
)
def test_an_answer_says_that_distcompat_repairs_it(run, message):
    assert "import distcompat.auto" in run(message, "--json")[1]["answers"][0]["repair"]


def test_the_doctor_gets_only_sure_causes():
    assert explain.in_message(f"{GLOO}Connection closed by peer\nIndexError: map::at") == []
    (found,) = explain.in_message(f"{NCCL}Error while creating shared memory segment x")
    assert "--shm-size" in found.cure


def test_every_error_string_of_the_catalogue_finds_its_fault():
    strings = {string for fault in catalogue.BY_ID.values() for string in fault.errors}
    assert known.generic_strings().keys() <= strings
    for fault in catalogue.BY_ID.values():
        for string in set(fault.errors) - known.generic_strings().keys():
            answers = explain.of_query(f"Error: {string}", NO_STACK).answers
            found = [one.id for one in answers if one.sure]
            assert (fault.id in found) != (fault.id in known.faults_by_id_only()), string


def test_a_sign_of_any_length_is_found_wherever_it_lies():
    words = ["abc4defghijklmnopqrstuvwxyz"[:length] + "!" for length in range(2, 20)]
    finder = signs.Finder((signs.Sign.of(word), word) for word in words)
    for word, padding in itertools.product(words, range(9)):
        text = b"\n" + b"." * padding + word.encode()
        ((index, found),) = finder.in_lines(text, signs.digest_of(text))
        assert (index, [meant for _, meant in found]) == (1, [word])


def printed_ids():
    """The first argument of each Finding, and whatever looks like an id beside one."""
    found = {"versions-differ", "variables-differ", "patched"}
    for file in (PACKAGE / "doctor").rglob("*.py"):
        source = file.read_text()
        if "Finding(" in source:
            found |= set(re.findall(r'Finding\(\s*"([\w-]+)"', source))
            found |= set(re.findall(r'(?<![\w+])"([a-z]+(?:-[a-z\d]+)+)"', source))
    return found - {"all-reduce", "all-gather", "reduce-scatter", "all-to-all", "utf-8"}


def test_every_id_that_the_doctor_prints_is_explained(run):
    ids = printed_ids()
    assert {"stage-stuck", "vendor-unknown", "out-of-reach", "job"} <= ids
    # Some ids are put together at run time, so only the manual has them whole.
    manual = (PACKAGE.parent / "docs" / "doctor.md").read_text().partition("## Findings")[2]
    listed = set(re.findall(r"`([a-z]+(?:-[a-z\d]+)+)`", manual.partition("\n## ")[0]))
    assert "long-tail" in listed
    assert (ids | listed) - explain.by_id().keys() == set()
    for id in explain.by_id():
        (answer,) = explain.of_query(id.upper(), NO_STACK).answers
        assert answer.id == id and answer.cure.endswith(".") and answer.next
    assert run("`stage_stuck`", "--json")[1]["answers"][0]["id"] == "stage-stuck"


def test_every_error_that_distcompat_raises_in_a_job_is_explained():
    kinds = ("SettingsError", "MissingRanksError", "UnsupportedError", "GroupsError")
    raised = [
        node
        for file in PACKAGE.rglob("*.py")
        if "Error(" in (source := file.read_text()) and not {"doctor", "explain"} & {*file.parts}
        for node in ast.walk(ast.parse(source))
        if isinstance(node, ast.Call) and getattr(node.func, "id", "") in kinds
    ]
    assert len(raised) > 30
    for node in raised:
        parts = getattr(node.args[0], "values", node.args[:1])
        words = "".join(part.value if isinstance(part, ast.Constant) else "RANK" for part in parts)
        line = f"distcompat.errors.{node.func.id}: {words}"
        assert re.match("distcompat-|op-has-no-meaning|tensors-do-not-fit", leading(line)), line


def test_an_argument_that_is_a_file_is_read(run, tmp_path):
    (tmp_path / "job.out").write_text(f"step 1\n{NCCL}Duplicate GPU detected\n")
    code, found = run(str(tmp_path / "job.out"), "--json")
    assert (code, found["first_failure"]["line"]) == (0, 2)


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (["empty"], "empty is empty"),
        (["--log", "empty"], "empty is empty"),
        ([" "], "The message is empty"),
        (["missing.out"], "missing.out is not a file"),
        (["empty", "empty"], "Give one file"),
        (["job.gz"], "job.gz is compressed"),
    ],
)
def test_input_that_holds_nothing_says_so(capsys, monkeypatch, tmp_path, arguments, words):
    monkeypatch.chdir(tmp_path)
    Path("empty").write_text("\n")
    Path("job.gz").write_bytes(gzip.compress(b"ncclSystemError"))
    assert main(["explain", *arguments]) == 2
    assert words in capsys.readouterr().err


@pytest.mark.parametrize(
    ("message", "causes", "is_proved"),
    [("a: x", ("X.",), True), ("a: y", ("Y.", "Any."), False), ("a: z", ("Y.",), False)],
)
def test_a_cause_is_stated_as_sure_only_where_the_message_proves_it(message, causes, is_proved):
    listed = [
        known.Cause(text="Any.", unless="z"),
        known.Cause(text="Y.", first_if="y"),
        known.Cause(text="X.", only_if="x", proved=True),
    ]
    error = known.KnownError(id="a", meaning="A.", causes=listed, next="b")
    answer = answer_of(Match(error), NO_STACK, message)
    assert (answer.causes, answer.cause_is_proved) == (causes, is_proved)
    assert ("ossibilit" in explanation.as_text(Explanation([answer]), False)) != is_proved

"""The doctor on a job's ranks: started by hand, by torchrun and by mpiexec."""

import json
import os
import re
import shutil
import signal
import subprocess
import sys
import uuid
from pathlib import Path

import pytest
import report_schema
import torch.distributed as dist
from commands import MPIEXEC, call, mpiexec, needs_mpi, torchrun, until
from doctor_command import DOCTOR, WATCHED, examined
from ranks import ROOT, SUPPORT, free_port, needs_torch

one_stack = pytest.mark.stack_independent

FAULTY = ["--import", "faulty", "--backend", "faulty"]
WITH_FAULTY = {"PYTHONPATH": f"{ROOT}:{SUPPORT}"}


class Job:
    """Doctors started by hand, one for each rank."""

    def __init__(
        self, ranks, size, own=lambda rank: ([], {}), address="127.0.0.1", flags=(), timeout=110
    ):
        shared = {"MASTER_ADDR": address, "MASTER_PORT": str(free_port()), "WORLD_SIZE": str(size)}
        self.doctors = {
            rank: subprocess.Popen(
                [*own(rank)[0], *WATCHED, "--backend", "gloo", "--timeout", str(timeout), *flags],
                env=os.environ | shared | {"RANK": str(rank)} | own(rank)[1],
                stdout=subprocess.PIPE,
                stderr=subprocess.PIPE,
                text=True,
            )
            for rank in ranks
        }

    def __enter__(self):
        return self

    def __exit__(self, *_):
        for doctor in self.doctors.values():
            doctor.kill()
            doctor.communicate()

    def reach(self, stage):
        """Until rank 0 knows that every rank here has begun it."""
        lines = (line for line in self.doctors[0].stderr if line == f"began {stage}\n")
        for _ in self.doctors:
            assert next(lines, None), f"it ended before {stage}: {self.result()}"

    def run_out_of_time(self):
        self.doctors[0].send_signal(signal.SIGUSR2)

    def child(self, rank):
        pid = self.doctors[rank].pid
        return int(until(lambda: Path(f"/proc/{pid}/task/{pid}/children").read_text()).split()[0])

    def result(self, rank=0):
        output = self.doctors[rank].communicate(timeout=120)[0]
        assert max(map(len, output.splitlines()), default=0) <= 80
        return self.doctors[rank].returncode, " ".join(output.split())


OVERSLEEPS = """
import time, types
from distcompat.doctor.checks import rank_checks

rank_checks.time = types.SimpleNamespace(**vars(time) | {"sleep": lambda s: time.sleep(s + 0.2)})
"""


@one_stack
@pytest.mark.slow
def test_one_report_on_rank_0_with_the_differences_and_a_slow_rank(tmp_path):
    def own(rank):
        (folder := tmp_path / str(rank)).mkdir(exist_ok=True)
        (folder / "host.py").write_text(OVERSLEEPS if rank == 1 else "")
        return [], {"PYTHONPATH": str(folder)} | ({"NCCL_ALGO": "Ring"} if rank == 2 else {})

    with Job(range(3), 3, own, flags=["--import", "host"]) as job:
        code, text = job.result()
        assert [job.result(rank) for rank in (1, 2)] == [(0, "")] * 2
    assert code == 0 and "of gloo on cpu, with 3 ranks on 1 node" in text
    assert re.search(r"NCCL_ALGO differs: unset on ranks 0, 1 .*; Ring on rank 2", text)
    assert re.search(r"warning long-tail:? On rank 1 ", text)


@one_stack
@needs_torch(2, 9)
@pytest.mark.slow
def test_a_third_partys_backend_that_aborts_loses_that_call_and_the_rest_is_still_checked():
    env = WITH_FAULTY | {
        "ABORT": "rank == 1 and (method, op, dtype) == ('allreduce', 'AVG', 'bfloat16')",
        "CORRUPT": "method == 'broadcast' and size == 1024",
    }
    flags = [*FAULTY, "--max-size", "1KiB", "--json"]
    with Job(range(2), 2, lambda rank: ([], env), flags=flags) as job:
        report = json.loads(job.doctors[0].communicate(timeout=120)[0])
        assert (job.doctors[0].returncode, job.result(1)) == (1, (1, ""))
    report_schema.check(report)
    errors = {f["id"]: f for f in report["findings"] if f["severity"] == "error"}
    assert errors.keys() == {"backend-aborts", "wrong-values"}
    assert "refused: all_reduce with AVG on bfloat16. At " in errors["backend-aborts"]["message"]
    assert "broadcast gives wrong values at 1 KiB" in errors["wrong-values"]["message"]
    checks = {check["name"]: check for check in report["checks"]}
    assert checks["sweep"]["status"] == "failed" and "crashed" in checks["sweep"]["detail"]
    verdicts = report["capabilities"][0]["backends"][0]["verdicts"]
    statuses = {(v["collective"], v["op"], v["dtype"]): v["status"] for v in verdicts}
    assert statuses["all_reduce", "AVG", "bfloat16"] == "refused"
    assert (
        statuses["all_reduce", "AVG", "float32"] == statuses["reduce", "MAX", "int32"] == "native"
    )


@one_stack
@pytest.mark.slow
def test_an_absent_rank_is_named_and_so_is_an_absent_rank_0():
    with Job([0, 1], 3) as job, Job([1], 2, timeout=3) as headless:
        job.reach("rendezvous")
        job.run_out_of_time()
        code, text = job.result()
        assert (code, job.result(1)) == (1, (1, ""))
        assert "never reached rank 0 at 127.0.0.1" in headless.result(1)[1]
    assert "failed rendezvous" in text and "rank 2 (host unknown) never reached rank 0" in text
    assert "skipped probe" in text


@one_stack
@pytest.mark.parametrize(
    ("how", "words"),
    [
        ("child killed", r"rank 1 \(on \S+\) was killed by SIGKILL"),
        ("doctor killed", r"rank 1 \(on \S+\) was killed with its doctor"),
        ("child stopped", r"rank 1 \(on \S+\) was stopped by a signal.*Stack of rank 0"),
    ],
    ids=lambda value: value[:13],
)
@pytest.mark.slow
def test_a_rank_that_is_killed_or_stopped_is_named_with_the_stage(how, words):
    with Job(range(2), 2, flags=["--max-size", "4", "--repeats", "1"]) as job:
        job.reach("probe")
        victim = job.child(1) if "child" in how else job.doctors[1].pid
        os.kill(victim, signal.SIGKILL if "killed" in how else signal.SIGSTOP)
        if "stopped" in how:  # Only a stopped rank is waited for.
            job.run_out_of_time()
        code, text = job.result()
    assert code == 1 and re.search(words, text), text
    assert re.search(r"failed (probe|FSDP2)", text), text


@pytest.fixture
def two_nodes():
    names = [f"dc{uuid.uuid4().hex[:8]}" for _ in range(2)]

    def ip(command):
        return subprocess.run(["ip", *command.split()], capture_output=True, timeout=30).returncode

    if not shutil.which("ip") or ip(f"netns add {names[0]}"):
        pytest.skip("needs ip, and the right to make network namespaces")
    try:
        assert not ip(f"netns add {names[1]}")
        assert not ip(f"-n {names[0]} link add wire type veth peer name wire netns {names[1]}")
        for index, name in enumerate(names):
            for step in (
                f"addr add 10.9.0.{index + 1}/24 dev wire",
                "link set wire up",
                "link set lo up",
            ):
                assert not ip(f"-n {name} {step}")
        yield names, lambda: ip(f"-n {names[1]} link set wire down")
    finally:
        for name in names:
            ip(f"netns delete {name}")


@one_stack
@pytest.mark.slow
def test_a_link_that_is_cut_after_the_rendezvous(two_nodes):
    names, cut = two_nodes

    def own(rank):
        return ["ip", "netns", "exec", names[rank]], {"GLOO_SOCKET_IFNAME": "wire"}

    with Job(range(2), 2, own, "10.9.0.1") as job:
        job.reach("probe")
        assert not cut()
        job.run_out_of_time()
        code, text = job.result()
    assert code == 1 and "passed rendezvous: 2 ranks on 2 nodes" in text
    assert re.search(r"rank 1 \(on \S+\) went silent", text) and "Stack of rank 0" in text, text


@one_stack
def test_an_mpi_that_waits_for_an_absent_rank_does_not_hold_the_doctor(tmp_path):
    (tmp_path / "mpi4py").mkdir()
    (tmp_path / "mpi4py" / "__init__.py").write_text("import time; time.sleep(600)")
    _, checks, errors = examined("--timeout", "1", PYTHONPATH=str(tmp_path), PALS_RANKID="0")
    assert "Asking MPI" in errors["ranks-missing"] and checks["rendezvous"] == "skipped"


def is_healthy(done):
    assert done.code == 0, done.errors
    (rendezvous,) = [c for c in json.loads(done.output)["checks"] if c["name"] == "rendezvous"]
    return rendezvous == {"name": "rendezvous", "status": "passed", "detail": "2 ranks on 1 node"}


@one_stack
@pytest.mark.slow
def test_under_torchrun():
    assert is_healthy(call(sys.executable, *torchrun(*DOCTOR[1:], "--json", "--backend", "gloo")))


@pytest.mark.stacks("2.9")
@needs_mpi
def test_under_mpiexec():
    assert is_healthy(mpiexec(*DOCTOR, "--json", "--backend", "gloo", "--timeout", "100"))


BAD_RANK = """
import torch.distributed as dist

def all_reduce(tensor, *args, stock=dist.all_reduce):
    if dist.get_rank() == 2 and len(tensor) > 100:
        tensor[-1] += 3
    return stock(tensor, *args)

dist.all_reduce = all_reduce
"""


@pytest.mark.skipif(
    not (dist.is_mpi_available() and MPIEXEC.exists()), reason="needs a torch built with MPI"
)
def test_on_torchs_mpi_backend_which_has_no_store(tmp_path):
    assert is_healthy(mpiexec(*DOCTOR, "--json", "--backend", "mpi"))
    (tmp_path / "bad_rank.py").write_text(BAD_RANK)
    flags = ["--json", "--backend", "mpi", "--import", "bad_rank", "--max-size", "1KiB"]
    done = mpiexec(*DOCTOR, *flags, ranks=3, PYTHONPATH=f"{ROOT}:{tmp_path}")
    said = {finding["id"]: finding["message"] for finding in json.loads(done.output)["findings"]}
    assert done.code == 1 and "on rank 2" in said["faulty-rank"]


@needs_mpi
def test_under_an_mpiexec_that_gives_no_node_size_mpi4py_gives_the_address():
    unset = ["env", "-u", "MPI_LOCALNRANKS", "-u", "OMPI_COMM_WORLD_LOCAL_SIZE"]
    assert is_healthy(mpiexec(*unset, *DOCTOR, "--json", "--backend", "gloo", "--timeout", "100"))

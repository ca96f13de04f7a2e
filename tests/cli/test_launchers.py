"""Ranks and addresses from each launcher; ``distcompat run`` and ``init()`` under real ones."""

import contextlib
import io
import os
import random
import re
import runpy
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from accelerator import build
from commands import call, mpiexec, needs_mpi, torchrun
from ranks import ROOT, TORCH, free_port, needs_torch, run
from vendors import VENDORS

import distcompat
from distcompat.environment import rendezvous
from distcompat.environment.launcher import read_launch

one_stack = pytest.mark.stack_independent

COMMAND = [str(Path(sys.executable).with_name("distcompat")), "run"]

BATCH = "SLURM_JOB_ID=9 SLURM_PROCID=0 SLURM_NTASKS=8 SLURM_LOCALID=0"
SRUN = (
    "SLURM_JOB_ID=9 SLURM_STEP_ID=0 SLURM_NTASKS=99 SLURM_STEP_NUM_TASKS=7 SLURM_PROCID=6 "
    "SLURM_LOCALID=0 SLURM_NODEID=3 SLURM_STEP_TASKS_PER_NODE=2(x3),1 "
    "SLURM_STEP_NODELIST=nid[007-009],x1"
)
HYDRA = "PMI_RANK=5 PMI_SIZE=8 MPI_LOCALRANKID=1 MPI_LOCALNRANKS=4"
AURORA = "PALS_RANKID=13 PMIX_RANK=13 PALS_LOCAL_RANKID=1 PALS_LOCAL_SIZE=12 PALS_APID=ab"
OPEN_MPI = " ".join(
    f"OMPI_COMM_WORLD_{pair}" for pair in ("RANK=3", "LOCAL_RANK=1", "SIZE=4", "LOCAL_SIZE=2")
)
FLUX = "FLUX_TASK_RANK=5 FLUX_TASK_LOCAL_ID=1 FLUX_JOB_SIZE=8 FLUX_JOB_NNODES=2 FLUX_JOB_ID=f2x"
TORCHRUN = "TORCHELASTIC_RUN_ID=x RANK=2 LOCAL_RANK=0 WORLD_SIZE=4 LOCAL_WORLD_SIZE=2"


def variables(text):
    return dict(pair.split("=", 1) for pair in text.split())


@one_stack
@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("", None),
        (BATCH, None),
        (f"{BATCH} SLURM_STEP_ID=4294967290", None),
        (SRUN, ("Slurm", 6, 0, 7, 1)),
        (f"{SRUN} PMI_RANK=6 PMIX_RANK=6 PALS_RANKID=6", ("Slurm", 6, 0, 7, 1)),
        (f"{SRUN} {HYDRA}", ("Hydra", 5, 1, 8, 4)),
        (f"{SRUN} {OPEN_MPI} PMIX_RANK=3 OMPI_UNIVERSE_SIZE=64", ("Open MPI", 3, 1, 4, 2)),
        (f"{SRUN} {HYDRA} {TORCHRUN}", ("torchrun", 2, 0, 4, 2)),
        (AURORA, ("PALS", 13, 1, None, 12)),
        (f"{AURORA} WORLD_SIZE=24", ("PALS", 13, 1, 24, 12)),
        ("PMI_RANK=1 PMI_SIZE=8 PMI_LOCAL_RANK=1 PALS_LOCAL_RANKID=1", ("PALS", 1, 1, 8, None)),
        (f"{AURORA} PALS_SIZE=24", ("PALS", 13, 1, 24, 12)),
        (f"{SRUN} {FLUX} PMI_RANK=5 PMI_SIZE=8", ("Flux", 5, 1, 8, 4)),
        (f"{FLUX} {TORCHRUN}", ("torchrun", 2, 0, 4, 2)),
        (OPEN_MPI.replace("OMPI_COMM_WORLD", "JSM_NAMESPACE"), ("jsrun", 3, 1, 4, 2)),
        (f"{SRUN} {OPEN_MPI.replace('OMPI', 'MV2')}", ("MVAPICH", 3, 1, 4, 2)),
        (OPEN_MPI.replace("OMPI", "MVP"), ("MVAPICH", 3, 1, 4, 2)),
        ("PMIX_RANK=2", ("PMIx", 2, None, None, None)),
        (f"{SRUN} RANK=1 WORLD_SIZE=2", ("the environment", 1, None, 2, None)),
    ],
)
def test_the_innermost_launcher_gives_all_four_values(text, expected):
    launch = read_launch(variables(text))
    assert (launch and tuple(vars(launch).values())) == expected


@one_stack
def test_no_value_crashes_the_reader():
    generator = random.Random(0)
    names = [*variables(f"{SRUN} {HYDRA} {AURORA} {OPEN_MPI} {TORCHRUN}")]
    for _ in range(2000):
        texts = ["", "0", "3", "-1", " 2 ", "x", "²", "1(x", "9" * 5000]
        env = {name: generator.choice(texts) for name in generator.sample(names, 6)}
        launch = read_launch(env)
        assert launch is None or launch.spans_nodes in (True, False, None)


@pytest.fixture
def filled(monkeypatch):
    monkeypatch.setitem(sys.modules, "mpi4py", None)

    def fill(text):
        env = variables(text)
        rendezvous.fill(env)
        return {name: value for name, value in env.items() if name not in variables(text)}

    return fill


@one_stack
def test_only_what_is_missing_is_filled_in(filled):
    found = filled(SRUN)
    assert found.pop("MASTER_PORT") != filled(f"{SRUN} SLURM_STEP_ID=1")["MASTER_PORT"]
    assert found == variables("RANK=6 LOCAL_RANK=0 WORLD_SIZE=7 MASTER_ADDR=nid007")
    assert filled(f"{AURORA} WORLD_SIZE=24 MASTER_ADDR=a MASTER_PORT=1") == variables(
        "RANK=13 LOCAL_RANK=1"
    )


@one_stack
@pytest.mark.parametrize(
    ("text", "message"),
    [
        (AURORA, "PALS gives no WORLD_SIZE or MASTER_ADDR.*or install mpi4py"),
        ("PMIX_RANK=0", "Set WORLD_SIZE"),
        (HYDRA, "Hydra gives no MASTER_ADDR"),
        (BATCH, "No launcher"),
    ],
)
def test_a_world_of_one_is_never_guessed(filled, text, message):
    with pytest.raises(distcompat.SettingsError, match=message):
        filled(text)


MIRROR = """
import atexit, os, pickle, signal, sys
class Own: pass
print(sys.argv, sys.path[:2], __name__, __file__, __package__, __spec__ and __spec__.name)
print(sorted(globals()), "torch" in sys.modules, "RANK" in os.environ, signal.getsignal(2))
atexit.register(lambda: print(pickle.loads(pickle.dumps(Own())).__module__))
exec(sys.argv[-1])
"""


@one_stack
@pytest.mark.parametrize(
    ("target", "ending"),
    [
        ("folder/script.py", "pass"),
        ("link.py", "sys.exit(3)"),
        ("folder", "sys.exit('said')"),
        ("-m folder.script", "1 / 0"),
        ("-m folder", "os.kill(os.getpid(), signal.SIGTERM)"),
        ("folder/script.py", "raise KeyboardInterrupt"),
        ("-m absent", ""),
        ("absent.py", ""),
    ],
)
def test_run_behaves_as_python_would(tmp_path, target, ending):
    (tmp_path / "folder").mkdir()
    for name in ("script.py", "__main__.py"):
        (tmp_path / "folder" / name).write_text(MIRROR)
    (tmp_path / "link.py").symlink_to("folder/script.py")
    arguments = [*target.split(), "--help", "-m", "--", "a b", ending]
    python = call(sys.executable, *arguments, cwd=tmp_path)
    for command in (COMMAND, [sys.executable, "-m", "distcompat", "run"]):
        ours = call(*command, *arguments, cwd=tmp_path)
        assert (ours.code, ours.output) == (python.code, python.output), ours.errors


JOB = """
import json, os, sys, torch, torch.distributed as dist

def work(rank=None):
    if rank is not None:
        dist.init_process_group("gloo", f"file://{sys.argv[2]}", rank=rank, world_size=2)
    elif sys.argv[1] == "init":
        import distcompat.auto
        assert "RANK" not in os.environ
        assert distcompat.init() == torch.device("cpu")
    else:
        dist.init_process_group("gloo")
    tensor = torch.ones(1, dtype=torch.int16)
    dist.all_reduce(tensor)
    os.write(1, f"{[dist.get_rank(), os.environ.get('LOCAL_RANK'), tensor.item()]}\\n".encode())
    dist.destroy_process_group()

if __name__ == "__main__":
    torch.multiprocessing.spawn(work, nprocs=2) if sys.argv[1] == "spawn" else work()
"""
BOTH_RANKS = ["[0, '0', 2]", "[1, '1', 2]"]


@pytest.fixture
def job(tmp_path):
    (tmp_path / "job.py").write_text(JOB)
    return tmp_path / "job.py"


def lines(done):
    assert done.code == 0, done.errors
    return sorted(re.findall(r"\[\d, .*?\]", done.output))


@one_stack
@pytest.mark.slow
def test_run_reaches_the_ranks_that_a_script_spawns(job):
    done = call(*COMMAND, job, "spawn", job.with_name("store"))
    assert lines(done) == ["[0, None, 2]", "[1, None, 2]"]


@one_stack
@pytest.mark.slow
def test_run_under_torchrun_and_around_it(job):
    assert call(sys.executable, *torchrun(job, "plain")).code != 0
    assert (
        lines(call(sys.executable, *torchrun("-m", "distcompat", "run", job, "plain")))
        == BOTH_RANKS
    )
    assert lines(call(*COMMAND, *torchrun(job, "plain"))) == BOTH_RANKS


@pytest.mark.stacks("2.1", "2.9")
@needs_mpi
def test_run_and_init_under_a_real_mpiexec(job):
    assert lines(mpiexec(*COMMAND, job, "plain")) == BOTH_RANKS
    assert lines(mpiexec(sys.executable, job, "init")) == BOTH_RANKS


LIKE_AURORA = """
import os, sys
from mpi4py import MPI
for name in [name for name in os.environ if name.startswith(("OMPI_COMM", "MPI_LOCAL", "PMI_"))]:
    del os.environ[name]
os.environ["PALS_RANKID"] = str(MPI.COMM_WORLD.rank)
from distcompat.cli import main
main(["run", *sys.argv[1:]])
"""


@pytest.mark.stacks("2.9")
@needs_mpi
def test_mpi4py_gives_what_the_launcher_does_not(job):
    assert lines(mpiexec(sys.executable, "-c", LIKE_AURORA, job, "plain")) == BOTH_RANKS
    # Started by no MPI launcher, it makes this process a world of one.
    alone = call(
        *COMMAND,
        job,
        env=os.environ
        | variables("PALS_RANKID=0 PALS_LOCAL_SIZE=1 UCX_TLS=self,sm FI_PROVIDER=shm"),
    )
    assert alone.code == 2 and "not this launcher's MPI" in alone.errors


ASKS_MPI = """
import sys
if sys.argv[1] == "init":
    import distcompat
    distcompat.init("gloo")
is_up = "mpi4py.MPI" in sys.modules and sys.modules["mpi4py.MPI"].Is_initialized()
print(f"initialized {is_up}")  # In one write, or the ranks' words may mix.
"""


@pytest.mark.stacks("2.9")
@needs_mpi
@pytest.mark.parametrize("mode", ["mpi", "pmi"])
def test_mpi_is_initialized_where_oneccl_will_need_it(tmp_path, monkeypatch, mode):
    (script := tmp_path / "job.py").write_text(ASKS_MPI)
    monkeypatch.setenv("CCL_KVS_MODE", mode)
    for command in ([*COMMAND, script, "plain"], [sys.executable, script, "init"]):
        assert mpiexec(*command).output.count(f"initialized {mode == 'mpi'}") == 2


@one_stack
def test_without_mpi4py_that_is_a_warning(monkeypatch, caplog):
    monkeypatch.setitem(sys.modules, "mpi4py", None)
    rendezvous.initialize_mpi_for_oneccl(variables(f"{AURORA} CCL_KVS_MODE=mpi"))
    assert "Install mpi4py, or unset CCL_KVS_MODE" in caplog.text


def on_a_simulated_gpu(rank, count):
    events = []
    torch.xpu = SimpleNamespace(
        is_available=lambda: True, device_count=lambda: count, set_device=events.append
    )
    torch.distributed.init_process_group = lambda backend, device_id, **_: events.append(backend)
    os.environ["LOCAL_RANK"] = "3"
    try:
        return str(distcompat.init()), events
    except distcompat.SettingsError as error:
        return str(error), events


@one_stack
@pytest.mark.skipif(torch.cuda.is_available(), reason="a real GPU comes first")
def test_init_picks_the_backend_and_sets_the_device_first():
    assert run(on_a_simulated_gpu, 1, 12) == [("xpu:3", [3, "xccl"])]
    assert run(on_a_simulated_gpu, 1, 1) == [("xpu:0", [0, "xccl"])]
    assert "at most 2 ranks" in run(on_a_simulated_gpu, 1, 2)[0][0]


def example(name, **env):
    path = f"{Path(sys.executable).parent}:{os.environ['PATH']}"
    done = call("bash", ROOT / "examples" / name, cwd=ROOT, env=os.environ | {"PATH": path} | env)
    assert done.code == 0 and "step 10 loss" in done.output, done.errors


@one_stack
@needs_torch(2, 8)
@pytest.mark.slow
def test_the_torchrun_example():
    example("torchrun.sh", MASTER_PORT=str(free_port()))


@pytest.mark.stacks("2.9")
@needs_mpi
@pytest.mark.skipif(TORCH != (2, 9), reason="it uses MPICH's flags, as Aurora does")
def test_the_aurora_example_with_mpichs_mpiexec(tmp_path):
    (tmp_path / "nodes").write_text("127.0.0.1\n")
    (tmp_path / "module").write_text("module() { :; }")
    pbs = {"PBS_NODEFILE": str(tmp_path / "nodes"), "PBS_O_WORKDIR": str(ROOT)}
    example("aurora.pbs", **pbs, RANKS_PER_NODE="2", BASH_ENV=str(tmp_path / "module"))


def trains_on_the_accelerator(rank):
    from accelerator import backend

    VENDORS["xccl 2.10"].register_on_the_accelerator()
    distcompat.install()
    os.environ["LOCAL_RANK"], sys.argv[1:] = str(rank), ["--accelerator"]
    with contextlib.redirect_stdout(io.StringIO()) as output:
        runpy.run_path(str(ROOT / "examples" / "train.py"), run_name="__main__")
    return output.getvalue().split()[-4:-1], len(backend.calls) > 100


@pytest.mark.stack_independent
@pytest.mark.skipif(bool(build.obstacle()), reason=build.obstacle())
def test_the_job_files_train_on_the_machines_accelerator():
    for name in ("aurora.pbs", "slurm.sbatch"):
        assert "train.py --accelerator" in (ROOT / "examples" / name).read_text()
    # With no race checker: to that, zero_grad frees FSDP2's gradients early on stock torch too.
    build.library()
    assert run(trains_on_the_accelerator, 2)[0] == (["step", "10", "loss"], True)


@one_stack
@pytest.mark.parametrize("name", ["aurora.pbs", "slurm.sbatch", "torchtitan.sh"])
def test_the_job_files_parse(name):
    assert call("bash", "-n", ROOT / "examples" / name).code == 0

"""The doctor on other machines' files, and its output. No rank is started."""

import json
import random
import re

import pytest

from distcompat.cli import main
from distcompat.doctor.checks import privacy
from distcompat.doctor.pasted import job_script, package_list
from distcompat.environment.secrets import clean
from distcompat.errors import InputError

pytestmark = pytest.mark.stack_independent

AURORA = {
    "torch": "2.8.0a0+gitba56102",
    "intel-extension-for-pytorch": "2.8.10+xpu",
    "oneccl": "2021.16.1",
}
SCRIPT = """#!/bin/bash
#PBS -l select=2
export CCL_KVS_MODE=mpi CCL_WORKER_COUNT=4  # export CCL_SKIP_SCHEDULER=1
T=ofi; export CCL_ATL_TRANSPORT="${T}"
# export CCL_SKIP_SCHEDULER=1
export CCL_ALLREDUCE=ring; unset CCL_ALLREDUCE
export HF_TOKEN=hf_0123456789abcdefgh NCCL_PROXY=http://me:hunter22@host CCL_AUTH_KEY=hunter33
export FI_X=$(touch executed) WORLD_SIZE=$PALS_LOCAL_SIZE
echo "export FI_PROVIDER=cxi"
mpiexec -n 24 --env CCL_PROCESS_LAUNCHER=torchrun \\
    -genv NCCL_BLOCKING_WAIT 1 python train.py
"""


@pytest.fixture
def doctor(tmp_path, capsys, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("CCL_SKIP_SCHEDULER", "1")  # This machine's, which must not get in.

    def run(*arguments, **files):
        for flag, content in files.items():
            (tmp_path / flag).write_bytes(
                content if isinstance(content, bytes) else content.encode()
            )
        code = main(["doctor", *arguments, *(f"--{flag.rstrip('_')}={flag}" for flag in files)])
        output, errors = capsys.readouterr()
        return code, json.loads(output) if "--json" in arguments and code < 2 else output or errors

    return run


def ids(report):
    return {finding["id"]: finding["severity"] for finding in report["findings"]}


def check_findings(report, present, absent):
    """Each is the starts of some ids."""
    found = ids(report)
    assert all(any(id.startswith(part) for id in found) for part in present.split()), found
    assert not [id for id in found for part in absent.split() if id.startswith(part)]


def freeze(versions):
    return "".join(f"{name}=={version}\n" for name, version in versions.items())


FORMATS = [
    lambda name, version: f"{name}=={version}",
    lambda name, version: f"{name:32}{version}",
    lambda name, version: f"{name:32}{version:24}pypi_0    pypi",
    lambda name, version: f"{name}={version}=pypi_0",
    lambda name, version: f"[pip3] {name}=={version}  # pinned",
    lambda name, version: f"> [conda] {name}  {version}  pypi_0  pypi",
    lambda name, version: f"  - {name} == {version} ; python_version >= '3.10'",
    lambda name, version: f"| {name} | {version} |",
    lambda name, version: f"Name: {name}\nVersion: {version}",
    lambda name, version: json.dumps({"name": name, "version": version}),
    lambda name, version: (
        f"{name} @ https://u:p@host/x-{version.replace('+', '%2B')}-cp311-none.whl"
    ),
]
NOISE = [
    "$ pip install torch==1.0",
    "(base) me@login-1:~/run$ pip freeze",
    "[me@login ~]$ pip list",
    "PS C:\\Users\\me> pip list",
    "# torch==1.0",
    "Package    Version",
    "---------- -------",
    "torchvision==0.23.0",
    "torch-optimizer 9.9",
    "```",
    "",
]


def test_a_list_reads_the_same_however_it_was_made_and_saved(doctor):
    clean = doctor("--json", packages=freeze(AURORA))
    assert clean[0] == 0
    assert clean[1]["facts"]["versions"] == AURORA | {"xpu": "unknown"}
    generator = random.Random(0)
    for _ in range(150):
        form, spell = generator.choice(FORMATS), generator.choice([str, str.upper, str.title])
        lines = [form(spell(n.replace("-", generator.choice("-_."))), v) for n, v in AURORA.items()]
        lines += generator.sample(NOISE, 4)
        generator.shuffle(lines)
        text = "\n".join(lines).replace("\n", generator.choice(["\n", "\r\n", "\r"]))
        encoding = generator.choice(["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be"])
        assert doctor("--json", packages=text.encode(encoding)) == clean, text


@pytest.mark.parametrize(
    ("text", "present", "absent"),
    [
        (freeze(AURORA), "xccl-no-premul-sum oneccl-multinode-fsdp2-hang", "nccl ipex-mismatch"),
        (
            "torch==2.10.0\npytorch-triton-xpu==3.6.0",
            "xccl-no-premul-sum fsdp2-double",
            "oneccl-multi",
        ),
        (
            "torch==2.12.0+xpu\noneccl==2021.17.2",
            "xccl-premul-sum-scales",
            "xccl-no-premul oneccl-multi",
        ),
        ("torch==2.8.0", "gloo-reduce-scatter-ignores-op", "xccl nccl"),
        (
            "torch==2.9.0+cpu\nnvidia-nccl-cu12==2.27.5",
            "gloo-no-premul",
            "nccl gloo-reduce-scatter-ignores",
        ),
        ("torch==2.9.0\nnvidia-nccl-cu12==2.27.5", "nccl-one-rank-tail nccl-bf16", "rccl xccl"),
        (
            "PyTorch version: 2.9.0\nROCM used to build PyTorch: 6.4.4-d\n",
            "rccl-one-rank",
            "nccl-one-rank",
        ),
        ("pytorch 2.1.2 py3.10_cuda12.1_0 pytorch", "nccl-no-bitwise", "xccl"),
        ("neuronx-cc==2.15.128.0+56dc5a86", "neuron-groups-ignored", "xla-no-coalesced fsdp2"),
        (
            "torch==2.1.2\ntorch-xla==2.1.4\nneuronx-cc==2.16.345.0",
            "xla-no-coalesced",
            "neuron-groups",
        ),
        (
            "torch==2.6.0\ntorch_xla==2.7.0\ntorch-neuronx==2.5.1.2",
            "xla-version-mis neuronx-version-mis",
            "xccl",
        ),
        ("torch==2.8.0\nnvidia-cublas-cu12==12.8\ndpcpp-cpp-rt==2025.1", "nccl-no-bitwise", "xccl"),
        ("PyTorch version: 2.8.0a0+git1\nIs XPU available: True", "oneccl-multinode", "nccl"),
        (
            "torch==2.8.0\nCUDA used to build PyTorch: None\nnvidia-nccl-cu12==2.27.3",
            "gloo",
            "nccl",
        ),
        ("torch==2.8.0a0+5228986c39.nv25.6", "nccl-no-bitwise", "xccl"),
        (
            "torch==2.9.0+cu128\nnvidia-nccl-cu11==2.14.3\nnvidia-nccl-cu12==2.27.5",
            "nccl-one",
            "xccl",
        ),
        ("  - pytorch::pytorch=2.5.1=py3.11_cuda12.4_0", "nccl-no-bitwise", "xccl"),
        (
            "# Editable Git install with no remote (torch==2.8.0a0+git1)",
            "gloo-reduce-scatter",
            "xccl",
        ),
        ("https://host/linux-64/pytorch-2.8.0-cpu_mkl_0.conda#ab", "gloo-reduce-scatter", "nccl"),
        ("torch>=2.1", "version-unknown", "fsdp2 gloo-reduce"),
    ],
)
def test_a_partial_list_shows_its_vendor_and_its_faults(doctor, text, present, absent):
    check_findings(doctor("--json", packages=text)[1], present, absent)


def test_what_a_file_cannot_tell_is_a_warning_with_its_condition(doctor):
    _, report = doctor("--json", packages=freeze(AURORA))
    (hang,) = [f for f in report["findings"] if f["id"] == "oneccl-multinode-fsdp2-hang"]
    assert hang["severity"] == "warning" and "several nodes" in hang["message"]
    assert doctor("--strict", packages=freeze(AURORA))[0] == 1
    assert doctor(packages=freeze(AURORA | {"torch": "2.10.0"}))[0] == 1  # IPEX no longer matches.


def test_a_script_is_read_and_never_run_and_gives_away_no_secret(doctor, tmp_path):
    code, report = doctor("--json", env=SCRIPT)
    assert (code, report["facts"]["versions"]) == (1, {})
    assert ids(report) == {
        "ccl-kvs-needs-mpi-transport": "error",
        "launcher-variable-misread": "error",
        "ccl-launcher-mismatch": "warning",
        "ccl-scheduler-path": "warning",
        "variable-outdated": "warning",
    }
    assert not re.search(r"hunter|hf_0|SKIP_SCHED|cxi|ring\b", json.dumps(report))
    assert not (tmp_path / "executed").exists()
    assert doctor("--json", env=SCRIPT.replace("\n", "\r\n").encode("utf-16")) == (code, report)


def test_alcfs_own_advice_in_a_dump_or_a_script_gets_no_warning(doctor):
    advice = {
        "CCL_PROCESS_LAUNCHER": "pmix",
        "CCL_ATL_TRANSPORT": "mpi",
        "CCL_KVS_MODE": "mpi",
        "FI_MR_CACHE_MONITOR": "userfaultfd",
        "CCL_ALLREDUCE_SCALEOUT": "direct:0-1048576;rabenseifner:1048577-max",
        "CCL_KVS_GET_TIMEOUT": "600",
    }
    for form in ("{}={}", 'export {}="{}"', 'declare -x {}="{}"', "setenv {} '{}'"):
        text = "$ env\n" + "\n".join(form.format(*pair) for pair in advice.items())
        code, report = doctor("--json", "--strict", env=text)
        assert (code, report["facts"]["variables"]) == (0, advice)


@pytest.mark.parametrize(
    ("line", "id"),
    [
        ("CCL_ATL_TRANSPORT=mpi torchrun a.py", "ccl-mpi-transport-without-mpi"),
        ("CCL_PROCESS_LAUNCHER=PMIX mpiexec torchrun a.py", "ccl-launcher-mismatch"),
        ("CCL_PROCESS_LAUNCHER=none", "ccl-launcher-mismatch"),
        ("CCL_ATL_TRANSPORT=ofi\nFI_PROVIDER=cxi", "ccl-ofi-on-cxi"),
        ("NCCL_IB_DISABLE=1\nNCCL_NET=IB", "nccl-contradiction"),
        ("NCCL_P2P_DISABLE=1", "nccl-transport-disabled"),
        ("NCCL_SOCKET_IFNAME=lo", "loopback-across-nodes"),
        ("+ export NCCL_P2P_DISABLE=1", "nccl-transport-disabled"),
        ("srun env NCCL_P2P_DISABLE=1 python; unset NCCL_P2P_DISABLE", "nccl-transport-disabled"),
        ("case $a in b) export N=${#c[@]} NCCL_P2P_DISABLE=1 ;; esac", "nccl-transport-disabled"),
        ("mpiexec bash -c 'export WORLD_SIZE=${PALS_LOCAL_SIZE:-1}'", "launcher-variable-misread"),
        ("RANK=4\nWORLD_SIZE=4", "rendezvous-invalid"),
        (f"TMPDIR=/{'x' * 90}", "tmpdir-too-long"),
        ("DISTCOMPAT_FORCE=all", "distcompat-setting"),
        ("CCL_ROOT=/opt/oneapi/ccl/2021.15", "oneccl-multinode-fsdp2-hang"),
    ],
)
def test_each_setting(doctor, line, id):
    assert id in ids(doctor("--json", env=line)[1])


@pytest.mark.parametrize(
    "script",
    [
        "if a; then export CCL_KVS_MODE=mpi; else export CCL_ATL_TRANSPORT=ofi; fi",
        "#!/bin/sh\nRANK=16\nexport WORLD_SIZE=8",
        "export RANK=${RANK:--1}; declare -i WORLD_SIZE=N*8",
        "export A=1\ncat <<END\nexport MASTER_PORT=<port>\nEND",
        "PATH=/opt:$PATH\n"
        "MASTER_PORT=1 NCCL_DEBUG=INFO PGPASS=hunter22 torchrun a --api-key hunter33",
        "export A_KEY=hunter22 NCCL_DEBUG_FILE=/tmp/$A_KEY; unset A_KEY",
        'export CCL_PROCESS_LAUNCHER=torchrun L="torchrun a.py"; srun bash -c "$L"',
        "export CCL_ROOT=/oneapi/2024.04.15/ccl/latest",
    ],
)
def test_a_sound_script_gets_no_error_and_no_wrong_advice(doctor, script):
    code, report = doctor("--json", env=script)
    assert (code, report["facts"]["versions"]) == (0, {})
    assert not re.search("hunter|ccl-launcher", json.dumps(report))


@pytest.mark.parametrize(
    "line",
    [
        "It doesn't work:",
        'export B="open',
        "B=$(date",
        "echo ${B `date (",
        'echo "a <<b"',
        "B=$((1<<SHIFT))",
        "size = 1 << 20",
        'B="${C:-it\'s}"',
        "B=\"$(cat <<'END'\nunset A\nEND\n)\"",
    ],
)
def test_an_awkward_line_hides_no_other(line):
    script = job_script.parse(f"{line}\nexport A='x y'\n{line}\ntorchrun a.py", "file")
    assert (script.variables["A"], script.launcher) == ("x y", "torchrun")


@pytest.mark.parametrize(
    ("script", "value"),
    [
        ('echo don\'t; export A="x y"', "x y"),
        ("export A=/runs/<your name>/log", "/runs/<your name>/log"),
        ("export A==mlx5_0", "=mlx5_0"),
        pytest.param("export A=" + "x\\ " * 500 + "y", "x " * 500 + "y", id="many parts"),
        ("A==mlx5_0\nB=1", "=mlx5_0"),
        ("A=x\nA+=,y", "x,y"),
        ("A=($(scontrol show hostnames))", "$(...)"),
        ('export A=${A:-"x"}', "x"),
        ("B_KEY=hunter22; export A=x; A+=$B_KEY", "x$B_KEY"),
        ("#SBATCH --export=ALL,A=1,B=2", "1"),
        ("#PBS -v B=2,A=1", "1"),
        ("RUN=(mpiexec -genv A 1\n  python a.py)", "1"),
        ("RUN=mpiexec\nRUN+=' --env A=1'\n$RUN python a.py", "1"),
        ("cat <<END | sbatch\nexport A=1\nEND", "1"),
        ("srun bash -c '\nexport A=1\npython a.py'", "1"),
    ],
)
def test_a_variable_is_read_however_it_is_set(script, value):
    assert job_script.parse(script, "file").variables["A"] == value


def test_no_text_crashes_a_parser():
    generator = random.Random(0)
    pieces = [*"=@#'\"\\$({[ \n\n;-|\0", "torch", "export ", "2.1", "A", "mpiexec", "-genv", "ipex"]
    outcomes = set()
    for _ in range(3000):
        text = "".join(generator.choices(pieces, k=generator.randrange(14)))
        for parser in (package_list, job_script):
            try:
                outcomes.add(type(parser.parse(text, "file")))
            except InputError:
                outcomes.add(InputError)
    assert outcomes == {package_list.Listing, job_script.Script, InputError}


@pytest.mark.parametrize(
    ("files", "message"),
    [
        ({"packages": "numpy==2.0\nDear support,"}, "names neither torch"),
        ({"packages": b""}, "names neither torch"),
        ({"packages": "torch==2.8.0\n" * 200_000}, "limit of 2 MiB"),
        ({"env": bytes(range(128, 256))}, "sets no variable"),
        ({"env": "torch==2.8.0"}, "sets no variable"),
        ({"from_": "hello"}, "not JSON"),
        ({"from_": '{"schema": 2}'}, "newer than"),
        ({"from_": '{"schema": 1, "facts": []}'}, "damaged"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_bad_input_is_refused(doctor, files, message):
    code, errors = doctor(**files)
    assert code == 2 and message in errors
    assert doctor("--packages", "absent")[0] == 2


def test_a_saved_report_opens_whole_and_users_text_stays_text(doctor):
    files = {"packages": freeze(AURORA), "env": "FI_X=" + "1," * 100}
    _, report = doctor("--json", **files)
    assert doctor(from_=json.dumps(report))[1] == doctor(**files)[1]
    report["facts"]["variables"]["FI_X"] = "[a](b) | <i> \x07" + "x" * 200
    saved = json.dumps(report).encode("utf-16")
    assert doctor("--json", from_=saved)[1] == report
    (_, text), (_, markdown) = doctor(from_=saved), doctor("--markdown", from_=saved)
    assert max(map(len, text.splitlines())) <= 80 and not re.search(r"[\x00-\x09\x0b-\x1f]", text)
    assert "skipped ranks: a file cannot be probed" in text
    assert r"\[a\](b) \| \<i\>" in markdown


LIGHTNING = """<details>
  <summary>Current environment</summary>

* CUDA:
\t- GPU:
\t\t- NVIDIA A10
\t- available:         True
\t- version:           12.1
* Lightning:
\t- pytorch-lightning: 2.4.0
\t- torch:             2.4.1
\t- torchmetrics:      1.4.2
* System:
\t- version:           #1 SMP 5.15
"""
DS_REPORT = """ [WARNING]  sparse_attn requires a torch version >= 1.5 and < 2.0 but detected 2.5
torch install path ............... ['/env/torch']
torch version .................... 2.5.1
torch cuda version ............... None
torch hip version ................ 6.2.41133-dd7f
deepspeed wheel compiled w. ...... torch 2.4, hip 6.1
"""
VLLM = """PyTorch version              : 2.7.1+git1a2b
CUDA used to build PyTorch   : N/A
ROCM used to build PyTorch   : 6.4.1-abc
Is CUDA available            : True
[pip3] torch==2.7.1+git1a2b
NCCL_VERSION=2.17.1-1
PYTORCH_VERSION=2.5.0
"""


@pytest.mark.parametrize(
    ("text", "versions"),
    [
        (LIGHTNING, "torch=2.4.1 cuda=12.1"),
        (DS_REPORT, "torch=2.5.1 rocm=6.2.41133-dd7f"),
        (VLLM, "torch=2.7.1+git1a2b rocm=6.4.1-abc"),
        ("- PyTorch version (accelerator?): 2.9.1 (CUDA)", "torch=2.9.1 cuda=unknown"),
        ("* **PyTorch version (GPU?)**: `2.9.1+xpu (XPU)`", "torch=2.9.1+xpu xpu=unknown"),
        ("- PyTorch version: 2.8.0\n- PyTorch accelerator: XPU", "torch=2.8.0 xpu=unknown"),
        (
            "- PyTorch version: 2.8.0 (CUDA)\n- GPU type: AMD Instinct MI250X",
            "torch=2.8.0 rocm=unknown",
        ),
        (
            "- PyTorch version (GPU?): 2.6.0 (False)\n- PyTorch NPU available: True",
            "torch=2.6.0 torch-npu=unknown",
        ),
        ("sglang\t : not found.\ntorch\t : 2.9.0\nCUDA Runtime : 12.8", "torch=2.9.0 cuda=12.8"),
        ("### PyTorch version\n\n2.6.0+cpu\n\n### Python\n\n3.12.1", "torch=2.6.0+cpu"),
        ("1. [torch] PyTorch Version (e.g., 2.0): [2.6.0+cpu]", "torch=2.6.0+cpu"),
        ("torch.__version__ = 2.6.0\ntorch.version.cuda = 12.4", "torch=2.6.0 cuda=12.4"),
        ("PyTorch 2.6.0, CUDA 12.4, Python 3.11", "torch=2.6.0 cuda=12.4"),
        ('name = "torch"\nversion = "2.6.0+cpu"', "torch=2.6.0+cpu"),
        ("torch==2.6.0+cpu\ntorch 2.9 has the fix, they say", "torch=2.6.0+cpu"),
        ("It fails here with torch 2.6.0+cu124.", "torch=2.6.0+cu124 cuda=unknown"),
    ],
    ids=lambda value: value[:20],
)
def test_a_label_and_its_version_are_read_whatever_printed_them(doctor, text, versions):
    _, report = doctor("--json", packages=text)
    assert report["facts"]["versions"] == dict(pair.split("=") for pair in versions.split())
    assert not {"vendor-unknown", "package-listed-twice"} & ids(report).keys()


THREAD = """This works:
neuronx-cc   2.0.99999.0a0+abc
torch        2.5.1
torch-xla    2.5.1

> And this gives the wrong sum:
> torch      2.1.2
> torch-xla  2.1.4
> neuronx-cc 2.15.141.0+def
"""


@pytest.mark.parametrize(
    ("text", "present", "absent"),
    [
        (THREAD, "neuron-groups-ignored xla-no-coalesced package-listed", "xla-version-mismatch"),
        (THREAD + "torch-xla 2.7.0", "xla-version-mismatch", "vendor"),
        ("torch==2.9.0+cu128\ntorch==2.9.0+xpu", "nccl-no-bitwise xccl-no-premul", "gloo"),
        ("torch==2.9.0+site", "vendor-unknown", "gloo nccl"),
        ("torch==2.9.0a0+git1\nCUDA used to build PyTorch: None", "vendor-unknown", "gloo nccl"),
        ("- pytorch\n- numpy\nversion: 1.0", "version-unknown", "torch-too-old"),
        ("torch @ file:///opt/pytorch", "vendor-unknown version-unknown", "gloo"),
        ("torch==2.1.2\ntorch-neuronx==2.1.2.2.3.0", "neuron-groups xla-no-coalesced", "vendor"),
        ("torch-neuronx==2.7.0.2.9.1", "xla-subgroup-broadcast", "neuron-groups xla-no-coalesced"),
        ("torch-neuronx==2.9.0.2.11.1", "xla-ddp", "xla-subgroup-broadcast xla-version-mismatch"),
        ("torch==2.12.0\ntorch-tpu==0.1.1\nlibtpu==0.0.40", "", "xla"),
        ("torch==2.13.0\ntorch-tpu==0.2.0\nlibtpu==0.0.50", "tpu-no-premul", "xla tpu-broadcast"),
        ("torch-neuronx==2.14.3.0.0\nneuronx-cc==2.27.1.0", "neuron-native-missing", "xla vendor"),
        ("torch==2.7.0\noneccl_bind_pt==2.7.0+xpu", "ccl-missing-ops", "xccl"),
        ("torch==2.7.0+xpu", "xccl-not-built", "xccl-no-premul ccl"),
        ("torch-npu==2.1.0.post10", "hccl-no-avg", "hccl-premul-sum-emulation"),
        ("torch-npu==2.1.0.post12", "hccl-no-premul-sum", "hccl-no-avg"),
        ("torch-npu==2.7.1.post4", "hccl-premul-sum-emulation", "hccl-no-premul hccl-no-avg"),
        ("torch==2.6.0+hpu\nhabana-torch-plugin==1.20.0", "gaudi-missing-ops", "vendor hccl"),
        ("torch==2.3.0+cu121", "nccl-no-bitwise fsdp1-hybrid", "nccl-gh200 dtensor"),
        ("torch==2.9.0+cu128", "dtensor-uneven-mean dtensor-norm dtensor-partial", "gloo"),
        ("torch==2.10.0+cu128", "dtensor-partial-plus", "dtensor-uneven-mean dtensor-norm"),
        ("torch==2.13.0+cpu", "fsdp1-hybrid", "dtensor"),
    ],
    ids=lambda value: value[:20],
)
def test_every_listed_version_gets_its_own_faults_and_no_others(doctor, text, present, absent):
    check_findings(doctor("--json", packages=text)[1], present, absent)


@pytest.mark.parametrize(
    ("backend", "id"),
    [
        ("nccl", "nccl-no-bitwise-ops"),
        ("rccl", "rccl-one-rank-tail"),
        ("gloo", "gloo-no-premul-sum"),
    ],
)
def test_the_backend_option_names_an_unknown_vendor(doctor, backend, id):
    found = ids(doctor("--json", "--backend", backend, packages="torch==2.9.0+site")[1])
    assert id in found and "vendor-unknown" not in found
    assert ("rccl-one-rank-tail" in found) == (backend == "rccl")


def test_a_fault_that_depends_only_on_the_script_is_a_note_with_its_condition(doctor):
    findings = doctor("--json", packages="torch==2.13.0+cpu")[1]["findings"]
    (found,) = (one for one in findings if one["id"] == "nn-functional-subgroup-ranks")
    assert found["severity"] == "info"
    assert found["message"].startswith("On a subgroup") and "applies only when" in found["message"]


def test_an_extension_gives_torchs_version_and_too_old_a_torch_is_not_repaired(doctor):
    code, report = doctor("--json", packages="torch-neuronx 1.13.1.1.13.1\nneuronx-cc 2.12.68.0")
    assert (code, report["facts"]["versions"]["torch"]) == (1, "1.13.1")
    assert ids(report)["torch-too-old"] == "error"
    assert not any(finding["repaired"] for finding in report["findings"])


def test_variables_that_name_themselves_or_each_other_do_not_run_away(doctor):
    own = f'export NCCL_P2P_DISABLE=1 A="{"$A " * 300}"\n$A'
    doubling = "A=x\n" + "A=$A$A\n" * 200 + "export NCCL_P2P_DISABLE=1"
    for script in (own, doubling):
        assert "nccl-transport-disabled" in ids(doctor("--json", env=script)[1])
    code, errors = doctor(env=f'A={"x" * 4000}\nB="{"$A " * 2}"\n' + "$B\n" * 200)
    assert code == 2 and "limit of 1 MiB of commands" in errors
    code, errors = doctor(packages="".join(f"torch==2.{minor}.0\n" for minor in range(51)))
    assert code == 2 and "limit of 50" in errors


def test_a_value_is_judged_whole_and_shown_short(doctor):
    algorithms = "direct:0-1;" * 1500 + "rabenseifner:2-max"
    script = f'export CCL_ALLREDUCE="{algorithms}" DISTCOMPAT_FORCE={"widen," * 60}avg'
    code, report = doctor("--json", env=script)
    assert (code, "ccl-rabenseifner" in ids(report)) == (0, True)
    assert len(json.dumps(report)) < 3000


def test_what_a_command_works_out_is_shown_as_such(doctor):
    script = 'export MASTER_ADDR=$(head -1 "$(ls)") RANK=`id -u`; declare -i WORLD_SIZE=N*8'
    script += "\nA_TOKEN=$(cat token)"
    _, report = doctor("--json", env=script)
    assert report["facts"]["variables"] == dict.fromkeys(
        ("MASTER_ADDR", "RANK", "WORLD_SIZE"), "$(...)"
    )


@pytest.mark.parametrize(
    "value",
    [
        "https://me:p@zebra77@host/",
        "Bearer zebra77",
        "https://host/f?sv=1&sig=zebra77",
        '{"password": "zebra77"}',
        "zebra",
        "me:zebra77",
        "/tmp/zebra77zebra77zebra77zebra77",
        "ring;zebra77",
    ],
)
def test_a_value_of_no_known_kind_is_not_shown_anywhere(doctor, value):
    names = "FI_X NCCL_API_KEYS CCL_ALLREDUCE CCL_PROCESS_LAUNCHER NCCL_SOCKET_IFNAME TMPDIR RANK"
    names += " NCCL_IB_HCA NCCL_P2P_DISABLE DISTCOMPAT DISTCOMPAT_FORCE DISTCOMPAT_TIMEOUT"
    _, report = doctor("--json", env="".join(f"export {n}='{value}'\n" for n in names.split()))
    assert {"ccl-scheduler-path", "rendezvous-invalid", "distcompat-setting"} <= ids(report).keys()
    assert "zebra" not in json.dumps(report)
    assert "NCCL_API_KEYS" not in report["facts"]["variables"]
    if not value.isalpha():
        quoted = clean(f"bad value {value}", privacy.secrets_in({"FI_X": value}))
        assert quoted == "bad value ***"


def test_ordinary_settings_are_shown():
    settings = {
        "NCCL_SOCKET_IFNAME": "^lo,docker0,enp88s0f1",
        "NCCL_IB_HCA": "=mlx5_0:1,mlx5_bond_1",
        "NCCL_DEBUG": "INFO",
        "NCCL_DEBUG_FILE": "/scratch/run-7/nccl.%h.%p.log",
        "NCCL_PROTO": "^LL128",
        "NCCL_NET": "AWS Libfabric",
        "MASTER_ADDR": "x4304c1s6b0n0.hsn.cm.example.org",
        "CUDA_VISIBLE_DEVICES": "GPU-8932f937-d72c-4106-c12f-20bd9faed9f6",
        "ONEAPI_DEVICE_SELECTOR": "opencl:gpu;level_zero:gpu",
        "ZE_AFFINITY_MASK": "0.0,0.1",
        "DISTCOMPAT_FORCE": "avg,fsdp2_force_sum",
        "WORLD_SIZE": "${SLURM_NTASKS:-8}",
    }
    assert privacy.that_matter(settings) == settings
    hidden = privacy.that_matter({"A_TOKEN": "zebra77", "TMPDIR": "/tmp/zebra77"})
    assert hidden == {"TMPDIR": "*** (12 characters)"}


def test_a_files_name_puts_no_escape_on_the_terminal(doctor, tmp_path):
    name = "a\x1b]0;title\x07\x1b[2J\nb"
    for content in (None, "nothing", "torch==2.9.0\nexport FI_X=1", "x" * (3 << 20)):
        if content:
            (tmp_path / name).write_text(content)
        for flag in ("--packages", "--env"):
            output = doctor(flag, name)[1]
            assert "a?]0;title??[2J?b" in output and "\x1b" not in output

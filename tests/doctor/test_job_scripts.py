"""Launch mistakes in job scripts: each kind is found, and a correct script gets no finding."""

import codecs
import json
import random

import pytest
from ranks import ROOT

from distcompat.cli import main
from distcompat.doctor.checks import launch_findings
from distcompat.doctor.pasted.following import follow

pytestmark = pytest.mark.stack_independent

EXAMPLES = ROOT / "examples"
SLURM = "#!/bin/bash\n#SBATCH --nodes=2\nHEAD=$(scontrol show hostnames | head -n 1)\n"
PBS = "#!/bin/bash\n#PBS -l select=2:ngpus=4\nHEAD=$(head -n 1 $PBS_NODEFILE)\n"
OPEN = "#!/bin/bash\n#SBATCH --time=10\nHEAD=$(hostname)\n"
STATIC = "torchrun --nnodes=2 --nproc-per-node=4 --master-addr=$HEAD"
C10D = "torchrun --nnodes 2 --rdzv_backend c10d"
ACCELERATE = "accelerate launch --num_machines 2 --main_process_ip $HEAD"
DEEPSPEED = "deepspeed --no_ssh --hostfile hosts --num_nodes 2 --master_addr $HEAD"


def findings(script):
    return [f"{one.severity} {one.id}" for one in launch_findings.judge(follow(script))]


MISTAKES = {
    "error same-node-rank": [
        f"{SLURM}srun {STATIC} --node-rank=0 train.py",
        f"{SLURM}srun {STATIC} train.py",
        f"{SLURM}srun {STATIC} train.py \\",
        f"{SLURM}N=0\nsrun -l \\\n  {STATIC} \\\n  --node_rank $N \\\n  train.py | tee log",
        f"{SLURM}srun {STATIC} --node_rank ${{NODE_RANK:-0}} train.py",
        f"{SLURM}srun {STATIC} --node_rank \\$SLURM_NODEID train.py",
        f'{SLURM}srun {STATIC} --node_rank 0 "$@"',
        f'{SLURM}A=(--nnodes 2 --node_rank 0\n--master_addr $HEAD)\nsrun torchrun "${{A[@]}}" a.py',
        f'{SLURM}srun bash -c "{STATIC} --node_rank=\\$SLURM_LOCALID train.py"',
        f"{SLURM}srun singularity exec --nv a.sif {STATIC} --node_rank=0 train.py",
        f"{SLURM}srun python -u -m torch.distributed.run --nnodes $SLURM_NNODES "
        "--rdzv_endpoint $HEAD:29500 train.py",
        f"{SLURM}srun {ACCELERATE} --machine_rank 0 train.py",
        f"{SLURM}srun {DEEPSPEED} --node_rank 0 train.py",
        f"{SLURM}main() {{\n srun {STATIC} --node_rank=0 train.py\n}}\nmain",
        f"{SLURM}function main {{ N=0; }}\nmain\nsrun {STATIC} --node_rank=$N train.py",
        f"{SLURM}for n in $ALL; do srun -N1 -n1 -w $n {STATIC} --node_rank=0 a.py & done; wait",
        f'{PBS}for n in $(cat $PBS_NODEFILE); do\nssh $n "{STATIC} --node_rank=0 a.py" &\ndone',
        f"{PBS}mpiexec -n 2 -ppn 1 {STATIC} --node_rank=0 train.py",
        f"mpirun -np 2 -H a,b {STATIC} --node_rank=0 train.py",
        f"$ cat job.sh\n{SLURM}srun {STATIC} --node-rank=0 train.py",
        f"sbatch -N 2 --wrap 'srun {STATIC} --node-rank=0 train.py'",
    ],
    "warning same-node-rank": [
        f"{SLURM}export NODE_RANK=0\nsrun python train.py",
        f"{OPEN}srun {STATIC} --node-rank=0 train.py",
        f"{SLURM}srun {ACCELERATE} --config_file a.yaml --machine_rank 0 train.py",
    ],
    "error expanded-too-early": [
        f"{SLURM}srun {STATIC} --node_rank=$SLURM_NODEID train.py",
        f'{SLURM}srun bash -c "{STATIC} --node_rank=${{SLURM_PROCID}} train.py"',
        f"{SLURM}export HEAD N=$SLURM_NODEID\nsrun bash -c '{STATIC} --node_rank=$N train.py'",
        f'{SLURM}RUN="{ACCELERATE} \\\n --machine_rank $SLURM_PROCID"\nsrun bash -c "$RUN a.py"',
        f"{SLURM}srun bash <<EOF\n{STATIC} --node_rank=$SLURM_NODEID train.py\nEOF",
        f"{SLURM}cat > n.sh <<EOF\n{STATIC} --node_rank=$SLURM_NODEID a.py\nEOF\nsrun bash n.sh",
        f'{SLURM}C="srun {STATIC} --node_rank=$((SLURM_PROCID / 4)) a.py"\neval $C',
        f"{SLURM}srun python train.py --rank $SLURM_PROCID",
        f"{SLURM}srun apptainer exec a.sif python train.py --node-rank=$SLURM_NODEID",
        f"{PBS}mpirun -np 2 --map-by ppr:1:node {STATIC} --node_rank=$OMPI_COMM_WORLD_RANK a.py",
        f"{PBS}pbsdsh -- {STATIC} --node_rank=$PBS_NODENUM train.py",
    ],
    "warning expanded-too-early": [
        f"{SLURM}export RANK=$SLURM_PROCID\nsrun python train.py",
        f"{SLURM}srun bash node.sh $HEAD $SLURM_NODEID",
        f"{SLURM}srun ./node.sh $SLURM_NODEID",
        f"{OPEN}srun torchrun --nnodes=$SLURM_NNODES --node_rank=$SLURM_NODEID a.py",
        f'{SLURM}if [ -n "$A" ]; then\nsrun {STATIC} --node_rank=$SLURM_NODEID a.py\nfi',
    ],
    "error one-node-started": [
        f"{SLURM}bash prepare.sh\n{STATIC} --node_rank=$SLURM_NODEID train.py",
        f"{SLURM}{ACCELERATE} --config_file a.yaml --rdzv_backend c10d train.py",
        f"{SLURM}{STATIC} --node_rank=$SLURM_NODEID train.py",
        f"{SLURM}srun hostname\ncd run && time {C10D} --rdzv_endpoint $HEAD train.py",
        f"{SLURM}srun --nodes=1 --ntasks=1 {C10D} --rdzv_endpoint $HEAD train.py",
        f"{SLURM}{ACCELERATE} train.py",
        f"{SLURM}{ACCELERATE} --config_file a.yaml --multi_gpu train.py",
        f"{SLURM}{DEEPSPEED} --node_rank 0 train.py",
        f"{SLURM}for n in 0 1; do srun -N1 -n1 -r$n {STATIC} --node_rank=$n a.py; done",
        f"{PBS}torchrun --nnodes=$(wc -l < $PBS_NODEFILE) --master_addr=$HEAD train.py",
        f"#PBS -l nodes=2:ppn=8\n{STATIC} train.py",
        f"sbatch <<'EOF'\n{SLURM}{STATIC} train.py\nEOF",
    ],
    "warning one-node-started": [
        f"{SLURM}torchrun --nproc-per-node 4 train.py",
        f"{SLURM}torchrun --nnodes ${{#ALL[@]}} --node_rank $SLURM_NODEID train.py",
        f"{SLURM}deepspeed --num_gpus 4 train.py",
    ],
    "error rendezvous-unreachable": [
        f"{SLURM}deepspeed --hostfile hosts --master_addr localhost train.py",
        f"{SLURM}srun {C10D} --rdzv_endpoint localhost:29400 train.py",
        f"{SLURM}srun $OPTIONS {C10D} --rdzv_endpoint localhost:29400 train.py",
        f"{SLURM}srun {C10D} --master_addr $HEAD train.py",
        f"{SLURM}srun {C10D} --rdzv_endpoint ${{SLURM_LAUNCH_NODE_IPADDR:-localhost}}:$PORT a.py",
        f"{SLURM}srun {C10D} --rdzv_endpoint $SLURM_JOB_NODELIST:29400 train.py",
        f"{SLURM}srun bash -c '{C10D} --rdzv_endpoint $(hostname):29400 train.py'",
        f"{SLURM}srun torchrun --standalone --nnodes 2 train.py",
        f"{SLURM}HEAD=127.0.0.1\nsrun {ACCELERATE} --rdzv_backend c10d train.py",
        f"{PBS}mpiexec -ppn 1 {C10D} --rdzv_endpoint $PBS_O_HOST train.py",
        f"mpiexec -n 2 -ppn 1 {C10D} --rdzv_endpoint [::1]:29400 train.py",
        f"for h in a b; do ssh $h {C10D} --rdzv_endpoint localhost a.py & done",
    ],
    "warning rendezvous-unreachable": [
        f"{SLURM}export MASTER_ADDR=$SLURM_SUBMIT_HOST\nsrun python train.py",
        f"{OPEN}srun {C10D} --rdzv_endpoint localhost:29400 train.py",
    ],
}
CORRECT = [
    "deepspeed --include localhost:0,1 --master_addr localhost train.py",
    f"{SLURM}srun {C10D} --rdzv_endpoint $HEAD:29400 train.py",
    f"{SLURM}srun {C10D} --rdzv_endpoint $(hostname):29400 --node_rank $SLURM_NODEID train.py",
    f"{SLURM}export HEAD\nsrun bash -c '{STATIC} --node_rank=$SLURM_NODEID train.py'",
    f'{SLURM}RUN="{ACCELERATE} --machine_rank \\$SLURM_PROCID"\nsrun bash -c "$RUN a.py"',
    f"{SLURM}srun bash <<'EOF'\n{STATIC} --node_rank=$SLURM_NODEID train.py\nEOF",
    f"{SLURM}srun bash <<EOF\n{STATIC} --node_rank=\\$SLURM_NODEID train.py\nEOF",
    f"{SLURM}node() {{ {STATIC} --node_rank=$SLURM_NODEID a.py; }}\nexport -f node\n"
    "srun bash -c node",
    f"{SLURM}unused() {{\n{STATIC} a.py\n}}\nsrun python train.py",
    f'{SLURM}everywhere() {{ srun "$@"; }}\neverywhere {C10D} --rdzv_endpoint $HEAD a.py',
    f"{SLURM}srun bash -c 'if [ $SLURM_NODEID = 0 ]; then {STATIC} --node_rank=0 a.py\n"
    f"else {STATIC} --node_rank=1 a.py; fi'",
    f"{SLURM}srun bash -c 'N=0; [ $SLURM_NODEID = 0 ] || {{ N=1; }}; {STATIC} --node_rank=$N a.py'",
    f"{SLURM}N=0\nfor n in $ALL; do\nsrun -N1 -n1 -w $n {STATIC} --node_rank=$N a.py &\n"
    "N=$((N + 1))\ndone\nwait",
    f"{SLURM}N=0\none() {{ srun -N1 -n1 -w $1 {STATIC} --node_rank=$N a.py; }}\n"
    "for n in $ALL; do one $n & ((N++)); done",
    f"{SLURM}srun -N1 -n1 -r1 {STATIC} --node_rank=1 a.py &\n{STATIC} --node_rank=0 a.py",
    f"{SLURM}for n in 0 1; do\n(\nsrun -N1 -n1 -r$n {STATIC} --node_rank=$n a.py\n) &\ndone",
    f"{SLURM}bash start_the_others.sh\n{STATIC} --node_rank=0 train.py",
    f'{SLURM}if [ -z "$SLURM_STEP_ID" ]; then exec srun bash "$0"; fi\n'
    f"{STATIC} --node_rank=$SLURM_NODEID train.py",
    f"{SLURM}if [ $SLURM_NNODES = 1 ]; then torchrun --standalone a.py; else srun python a.py; fi",
    f"{SLURM}srun python train.py\ntorchrun --standalone evaluate.py",
    f"{SLURM}srun python train.py\nexit 0\nsrun {STATIC} --node_rank=0 train.py",
    f"{SLURM}# {STATIC} a.py\necho {STATIC} a.py\n: <<'END'\n{STATIC} a.py\nEND\nsrun python a.py",
    f"{SLURM}srun bash -c 'export RANK=$SLURM_PROCID; python train.py'",
    f"{SLURM}srun --output=log-$SLURM_NODEID python train.py --log out-$SLURM_PROCID",
    f"{SLURM}deepspeed --hostfile hosts --num_nodes 2 train.py",
    f"{SLURM}{ACCELERATE} --config_file deepspeed_with_pdsh.yaml train.py",
    f"{SLURM}srun $WRAPPER torchrun $OPTIONS train.py",
    f"{PBS}pbsdsh -- bash -c '{STATIC} --node_rank=$PBS_NODENUM train.py'",
    f"{PBS}mpiexec -n 2 -ppn 1 bash -c '{STATIC} --node_rank=$PMI_RANK train.py'",
    f"{PBS}ssh $OTHER {STATIC} --node_rank=1 a.py &\n{STATIC} --node_rank=0 a.py",
    f"{STATIC} --node_rank=0 train.py",
    f"{STATIC} --node_rank=$SLURM_NODEID train.py",
    f"#SBATCH --nodes=1\nsrun {STATIC} --node_rank=1 train.py",
    f"#SBATCH --nodes=1\n#SBATCH --ntasks=2\nsrun {C10D} --rdzv_endpoint localhost train.py",
    "#SBATCH --nodes=1\nsrun torchrun --nnodes=$SLURM_NNODES --node_rank=$SLURM_NODEID train.py",
    "#SBATCH --nodes=1\n##SBATCH --nodes=2\ntorchrun --nproc-per-node 4 train.py",
]


@pytest.mark.parametrize(
    ("expected", "script"), [(kind, one) for kind, scripts in MISTAKES.items() for one in scripts]
)
def test_a_mistake_is_found(expected, script):
    assert findings(script) == [expected]


@pytest.mark.parametrize("script", CORRECT)
def test_a_correct_script_has_no_finding(script):
    assert not follow(script).is_unreadable
    assert findings(script) == []


@pytest.fixture
def doctor(tmp_path, capsys):
    def run(content):
        (tmp_path / "job.sh").write_bytes(content)
        code = main(["doctor", "--json", "--env", str(tmp_path / "job.sh")])
        return code, json.loads(capsys.readouterr().out)

    return run


@pytest.mark.parametrize("name", ["aurora.pbs", "slurm.sbatch", "torchrun.sh", "torchtitan.sh"])
def test_the_examples_have_no_finding(doctor, name):
    code, report = doctor((EXAMPLES / name).read_bytes())
    assert (code, report["findings"]) == (0, [])


def test_a_script_saved_on_windows_reads_the_same(doctor):
    script = f"{SLURM}srun {STATIC} \\\n  --node-rank=0 \\\n  train.py\n"
    plain = doctor(script.encode())
    assert (plain[0], [one["id"] for one in plain[1]["findings"]]) == (1, ["same-node-rank"])
    assert doctor(codecs.BOM_UTF8 + script.replace("\n", "\r\n").encode()) == plain


def test_loopback_is_no_finding_on_one_node(doctor):
    script = "#SBATCH --nodes=1\nexport MASTER_ADDR=localhost\nsrun python train.py"
    assert doctor(script.encode())[1]["findings"] == []


@pytest.mark.parametrize(
    "rest", ["echo 'open", "A=x\n" + "A=$A$A\n" * 60, "A='eval $A'\neval $A", "{ " * 1000]
)
def test_a_script_that_cannot_be_followed_is_not_said_to_pass(doctor, rest):
    _, report = doctor(f"{SLURM}{STATIC} train.py\n{rest}".encode())
    assert {check["name"]: check["status"] for check in report["checks"]}["launch"] == "skipped"


def test_a_damaged_script_raises_nothing():
    scripts, chance = (
        [*CORRECT, *(one for some in MISTAKES.values() for one in some)],
        random.Random(0),
    )
    marks = [*"'\"`(){}$\\;&|<\n= ", "$(", "${", "<<", "function ", "cat <<A\n", "done", "fi"]
    for _ in range(2000):
        script = chance.choice(scripts)
        for _ in range(3):
            at = chance.randrange(len(script))
            script = script[:at] + chance.choice(marks) + script[at + chance.randrange(9) :]
        assert set(findings(script)) <= MISTAKES.keys(), script

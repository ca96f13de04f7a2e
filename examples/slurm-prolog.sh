#!/bin/bash
# Check a node's GPUs before each job gets them. If this fails, Slurm drains the node.
# In slurm.conf: Prolog=/etc/slurm/slurm-prolog.sh
set -u

# Slurm gives a prolog no PATH, and none of the user's variables. Edit these four for your site.
export PATH="${GATE_BIN:-/opt/venv/bin}:/usr/bin:/bin"
metrics="${GATE_METRICS:-/var/lib/node_exporter/textfile_collector}/distcompat.prom"
report="${GATE_REPORTS:-/var/log}/distcompat-$SLURM_JOB_ID.json"
least_gb_per_s=10 # Somewhat below what a healthy node shows with the same --max-size.

# On a shared node, Slurm names this job's GPUs here, and hides the others from the doctor.
IFS=, read -ra gpus <<<"${SLURM_JOB_GPUS:-}"
if ((${#gpus[@]} == 0)); then
    exit 0
fi
limits=(--devices "${#gpus[@]}")
if ((${#gpus[@]} > 1)); then
    limits+=(--min-bandwidth "$least_gb_per_s")
fi

distcompat doctor --local "${limits[@]}" --max-size 16MiB --json >"$report"
code=$?

# The exporter must never read half a file, so write another and rename it.
distcompat doctor --from "$report" --prometheus >"$metrics.$SLURM_JOB_ID"
mv "$metrics.$SLURM_JOB_ID" "$metrics"

# The report of a failure stays. Read it with: distcompat doctor --from FILE
if ((code == 0)); then
    rm "$report"
fi
exit "$code"

#!/usr/bin/env bash
# train.py, unedited, on two local ranks.
set -euo pipefail

DISTCOMPAT=1 torchrun --nproc-per-node 2 --master-port "${MASTER_PORT:-29500}" examples/train.py

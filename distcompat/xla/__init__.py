"""The set-up, probe, fallbacks and patches for XLA.

A job's own script imports torch_xla. Only `launch`, which serves the doctor, does so here.
"""

MODEL = "torch_xla.core.xla_model"
BACKEND = "torch_xla.distributed.xla_backend"

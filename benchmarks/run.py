"""Run the benchmarks that are named, or all. ``make benchmark`` sets up the stacks for it."""

import importlib
import sys
import time

import torch

NAMES = [
    "native_call",
    "fallbacks",
    "layout",
    "staging",
    "training",
    "tensor_parallel",
    "verify",
    "watch",
    "overlap",
    "startup",
    "probe",
    "scale",
    "soak",
    "memory",
    "doctor",
    "pasted",
    "xla",
]
ON_REQUEST = ["choices", "verify_torchtitan"]

if __name__ == "__main__":
    known = NAMES + ON_REQUEST
    if unknown := set(sys.argv[1:]) - set(known):
        sys.exit(f"There is no benchmark {', '.join(unknown)}. Use: {', '.join(known)}")
    print(f"torch {torch.__version__}. In brackets: the 95% confidence interval of the median.")
    for name in sys.argv[1:] or NAMES:
        start = time.monotonic()
        importlib.import_module(name).main()
        print(f"\n`{name}` took {time.monotonic() - start:.0f} s.", flush=True)

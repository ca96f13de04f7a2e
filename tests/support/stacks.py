"""The stacks that the tests run on, and the packages of each. noxfile.py installs them."""

IPEX = "intel-extension-for-pytorch==2.8.0"
TORCHFT = [
    "torchft==0.2.0",
    "opentelemetry-sdk==1.39.0",
    "opentelemetry-exporter-otlp-proto-http==1.39.0",
]
STACKS = {
    "2.1": ["torch==2.1.2", "torch-xla==2.1.0", "numpy<2", "openmpi", "mpi4py"],
    # The Makefile runs this one on a newer Python.
    "2.6": ["torch==2.6.0"],
    "2.8": [
        "torch==2.8.0",
        IPEX,
        "oneccl-cpu==2021.16.1",
        "oneccl-cpu-devel==2021.16.1",
        "transformers",
        "accelerate",
        "lightning-fabric",
    ],
    "2.9": ["torch==2.9.0", "torch-xla==2.9.0", "mpich", "mpi4py"],
    "2.10": ["torch==2.10.0", "torchtitan==0.2.2", "tokenizers<1"],
    # This IPEX exits on import.
    "2.13": [
        "torch==2.13.0",
        "torchtitan==0.3.0",
        "tokenizers<1",
        IPEX,
        "oneccl-cpu==2021.15.2",
        *TORCHFT,
    ],
    "2.16": ["torch==2.16.0", "torchtitan==0.4.0", "tokenizers<1"],
}

DEFAULT = "2.13"
"""The torch of ``make test``."""


def named_by(arguments):
    """Return the stacks that the arguments of a ``stacks`` marker stand for.

    "all" leaves out the default torch, on which ``make test`` has run the test already.
    """
    if unknown := [name for name in arguments if name not in (*STACKS, "all")]:
        raise ValueError(f"no stack is named {unknown[0]!r}; there are {[*STACKS, 'all']}")
    named = set(arguments) - {"all"}
    if "all" in arguments:
        named |= STACKS.keys() - {DEFAULT}
    return named

"""Which variables a report may hold, and keeping secrets out of it.

No pattern finds every secret. So a value is shown only if it is of a kind known to be harmless.
"""

import itertools
import re
from collections.abc import Collection, Mapping

from distcompat.environment.secrets import HIDDEN, clean
from distcompat.plan.fallback_names import Fallback

MOST_VARIABLES = 300
_LONGEST = 300

_PREFIXES = (
    *("CCL_", "FI_", "NCCL_", "RCCL_", "GLOO_", "TORCH_NCCL_", "TORCH_XCCL_", "ZE_", "DISTCOMPAT"),
    *("NEURON_RT_", "MPIR_CVAR_"),
)
_NAMES = {
    *("RANK", "LOCAL_RANK", "WORLD_SIZE", "LOCAL_WORLD_SIZE", "MASTER_ADDR", "MASTER_PORT"),
    *("CUDA_VISIBLE_DEVICES", "HIP_VISIBLE_DEVICES", "ONEAPI_DEVICE_SELECTOR", "PJRT_DEVICE"),
    *("TORCH_DISTRIBUTED_DEBUG", "TORCH_DEVICE_BACKEND_AUTOLOAD", "TORCH_LLM_ALLREDUCE"),
    *("USE_CCL_V2", "TMPDIR"),
}
_PER_RANK = re.compile(r"RANK$|LOCAL_(WORLD_)?SIZE|VISIBLE|AFFINITY|TMPDIR|_FILE$|_CXI_DEVICE")
_SECRET_NAME = re.compile(
    r"TOKEN(?!IZ|S)|SECRET|PASSW|PASSPH|(?<!BY)PASS$|PWD_|_PWD|KEY|AUTH|CRED(S|ENTIAL)|COOKIE"
    r"|_(PIN|OTP|SIG)$",
    re.I,
)

# The words that the backends' settings are made of.
_WORDS = frozenset(
    """
    on off true false yes no y n t f none auto all default enable enabled disable disabled max min
    version warn warning info debug trace abort error fatal detail init coll graph tuning env alloc
    call proxy net p2p shm nvls bootstrap reg profile ras
    ring tree collnet collnetdirect collnetchain nvlstree pat ll ll128 simple
    allreduce allgather broadcast reduce reducescatter
    loc nvl nvb pix pxb phb pxn sys ib socket sockets aws libfabric gib fastrak tcpx af inet inet6
    ofi mpi pmi pmix hydra torch torchrun slurm pals mpirun mpiexec srun drmfd pidfd
    topo direct rabenseifner nreduce double recursive doubling naive scatter flat multi bcast rma 2d
    cpu gpu dpcpp icc level zero opencl composite combined tpu neuron cuda xpu
    cxi efa tcp tls udp uv verbs ibverbs psm2 psm3 rxm mlx ucx opx sendrecv rdma
    userfaultfd memhooks kdreg2 hybrid software hardware
    """.split()  # noqa: SIM905
).union(*(fallback.split("_") for fallback in Fallback))
_NUMBER = re.compile(r"\d{1,10}(?:[kmg]i?b?|e\d)?|0x[\da-f]{1,8}")
_PUNCTUATION = re.compile(r"[\s,:;.=^+*/_!-]+")
_REFERENCE = re.compile(r"\$(?:\(\.\.\.\)|[A-Z][A-Z_]{0,40}\b|\{[A-Za-z_]{1,40}(?:\}|:?[-=]))|\}")

_INTERFACE = (
    r"(?:lo|(?:eth|en|em|ib|bond|team|br|hsn|docker|veth|virbr|wl|tun|net|mlx|rdma|roce|cxi|efa"
    r"|bnxt_re|ionic|irdma|hfi)(?:[a-z_]{0,5}\d[\w.]{0,10}|[ops])?)(?::\d{1,2})?"
)
_HOST = r"(?:[a-z\d][a-z\d.-]{0,100}|\[?[\da-f]{0,4}(?::[\da-f]{0,4}){2,7}\]?)(?:[:_]\d{1,5})?"
# What else a variable may hold, by the end of its name.
_KINDS = [
    (re.compile(name), re.compile(value, re.I | re.A))
    for name, value in {
        r"(IFNAME|IFACE|HCA|DEVICE_NAME)$": rf"[\^=]{{0,2}}{_INTERFACE}(?:,{_INTERFACE})*",
        r"^MASTER_ADDR$|_COMM_ID$|_IP_PORT$": _HOST,
        r"(_FILE|_PATH|_ROOT|_HOME|DIR|_FROM|_PLUGIN)$": r"(?=.*[/.])[\w/.%+~:-]+",
        r"VISIBLE_DEVICES$": r"(?:(?:GPU|MIG)-[\da-f-]{8,36},?)+",
    }.items()
]
_RANDOM = re.compile(r"[A-Za-z\d]{20}|://")  # No host or folder is so named, but a token is.


def matters(name: str) -> bool:
    return (name in _NAMES or name.startswith(_PREFIXES)) and not is_secret(name)


def that_matter(env: Mapping[str, str]) -> dict[str, str]:
    """Return the variables for a report, each as it may be shown."""
    secrets = _named_secrets(env)
    names = itertools.islice(filter(matters, sorted(env)), MOST_VARIABLES)
    return {name[:_LONGEST]: shown(name, env[name], secrets) for name in names}


def shown(name: str, value: str, secrets: Collection[str] = ()) -> str:
    """Return a variable's value if it is harmless, or else only its length."""
    brief = value if len(value) <= _LONGEST else f"{value[:_LONGEST]}..."
    if is_harmless(name, value) and clean(brief, secrets) == brief:
        return brief
    return f"{HIDDEN} ({len(value)} characters)"  # So that ranks which differ mostly still do.


def is_harmless(name: str, value: str) -> bool:
    # A variable that a script does not define stays as its name, which gives nothing away.
    text = _REFERENCE.sub("/", value.strip())
    words = set(_PUNCTUATION.split(text.lower())) - _WORDS - {""}
    if all(map(_NUMBER.fullmatch, words)):
        return True
    return not _RANDOM.search(text) and any(
        names.search(name) and values.fullmatch(text) for names, values in _KINDS
    )


def is_secret(name: str) -> bool:
    return bool(_SECRET_NAME.search(name))


def differs_by_rank(name: str) -> bool:
    return bool(_PER_RANK.search(name))


def secrets_in(env: Mapping[str, str]) -> set[str]:
    """Return the values that must be taken out of a child's error."""
    # A plain word is left alone: every message that happened to use it would lose it.
    hidden = {
        value
        for name, value in env.items()
        if matters(name) and len(value) > 5 and not value.isalpha() and not is_harmless(name, value)
    }
    return _named_secrets(env) | hidden


def _named_secrets(env: Mapping[str, str]) -> set[str]:
    places = ("_HOST", "_DIR", "_FILE", "_PATH", "_SOCK")
    named = (value for name, value in env.items() if is_secret(name) and not name.endswith(places))
    return {value for value in named if len(value) > 5}

"""The errors of AWS Neuron's collectives and of EFA beneath them."""

from distcompat.explain.known import commands
from distcompat.explain.known_error import KnownError, Role, first_with

ERRORS = (
    KnownError(
        id="neuron-efa-missing",
        signs=(
            "Unable to run multi-instance workload",
            "CCOM WARN No transport found between devices",
        ),
        meaning="The job spans several instances, and Neuron has no EFA to join them.",
        causes=(
            "The instances were launched without EFA interfaces, or the container does not "
            "get them.",
            "The EFA installer has not been run, or its libfabric is not on LD_LIBRARY_PATH.",
        ),
        next="/opt/amazon/efa/bin/fi_info -p efa",
    ),
    KnownError(
        id="neuron-no-efa-warning",
        signs=("OFI plugin initNet() failed", "CCOM WARN NET/OFI", "CCOM WARN ... libnccom-net.so"),
        patterns=(r"^(?!.*(?:completed with error|Unable to register))",),
        role=Role.WARNING,
        meaning="Neuron found no EFA. On one instance that is harmless.",
        causes=(
            "The job is on one instance, and needs none.",
            "Across instances, EFA is missing: launch them with its interfaces, and run its "
            "installer.",
        ),
        next="/opt/amazon/efa/bin/fi_info -p efa",
    ),
    KnownError(
        id="neuron-waiting",
        signs=(
            "Timeout waiting for RX",
            "Timeout waiting for incoming connection",
            "CCOM WARN ... failed - retrying",
            "CCOM WARN Timeout waiting",
        ),
        role=Role.WAITING,
        meaning="This rank waits for others to load the same graph, and keeps trying.",
        causes=(
            "Another rank is still compiling. It goes on by itself; neuron_parallel_compile "
            "avoids the wait.",
            "Another rank has died, or runs a different graph, as when only rank 0 prints a "
            "tensor.",
            "Across instances, NEURON_RT_ROOT_COMM_ID is not set, or the security group blocks it.",
        ),
        next=commands.WHOLE_LOG,
    ),
    KnownError(
        id="neuron-peer-ended",
        signs=(
            "RX, connection closed by remote peer",
            "CCOM WARN ... connection closed",
            "CCOM WARN ... Connection reset",
        ),
        role=Role.AFTERMATH,
        meaning="Neuron's collectives lost their connection to another rank.",
        causes=("That rank ended first. Read its log.",),
        next=commands.WHOLE_LOG,
    ),
    KnownError(
        id="neuron-collectives-missing",
        signs=(
            "Error opening libnccom",
            "libnccom.so ... cannot open shared object",
            "libnrt.so ... cannot open shared object",
            "correct version of aws-neuronx-collectives",
        ),
        meaning="Neuron's runtime or its library of collectives is missing, or the two do not "
        "match.",
        causes=(
            "Install aws-neuronx-runtime-lib and aws-neuronx-collectives of one SDK release, "
            "and put /opt/aws/neuron/lib on LD_LIBRARY_PATH.",
        ),
        next="apt list --installed 'aws-neuronx*'",
    ),
    KnownError(
        id="neuron-rank-in-no-group",
        signs=("replica groups ... does not have myself",),
        meaning="This rank loaded a graph with a collective whose groups leave it out.",
        causes=(
            "The groups, or the mesh, cover fewer ranks than load the graph. Put each rank in one.",
            "The graph was compiled for another number of ranks. Clear the compile cache.",
        ),
        next="grep -rnE 'groups=|Mesh|tp_degree' <the script's folder>",
    ),
    KnownError(
        id="neuron-groups-refused",
        signs=(
            "init a collective algorithm",
            "ENC: ... replica group",
            "ENC:enc_parse_replica_groups",
            "ENC:enc_init_replica_groups",
            "is greater than world size of global communicator",
            "ENC: ... Unsupported ... group",
            "ENC: ... Unsupported ... rank",
        ),
        patterns=(r"^(?!.*mismatch)",),
        meaning="Neuron has no algorithm for this group of cores.",
        causes=(
            "Its size or layout does not fit the instance's links. On trn1.32xlarge, use 2, 8 or "
            "32 cores, and groups of neighbours.",
            first_with(
                r"world size",
                "The graph was compiled for another number of ranks. Clear the compile cache.",
            ),
        ),
        next="neuron-ls --topology",
    ),
    KnownError(
        id="neuron-graphs-differ",
        signs=(
            "MPMD execution is not supported",
            "mismatched collectives between peers",
            "replica group signature mismatch",
            "ENC: ... replica group ... mismatch",
            "ENC: ... mismatch ... rank",
            "ENC: ... mismatch ... peer",
        ),
        meaning="The ranks have loaded graphs with different collectives.",
        causes=(
            "Some ranks cut their graph elsewhere, by printing or saving a tensor alone, or "
            "by another branch or shape. Do the same on all.",
        ),
        next="PT_XLA_DEBUG=1 <the job's command>",
    ),
)

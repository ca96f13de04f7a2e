"""The errors of AWS Neuron's runtime and compiler."""

from distcompat.explain.known import commands
from distcompat.explain.known_error import KnownError, Role, first_with, not_with, only_with

ERRORS = (
    KnownError(
        id="neuron-driver-missing",
        signs=(
            "determine Neuron Driver version",
            "requires Neuron Driver version",
            "NRT: ... aws-neuron-dkms",
            "NRT: ... aws-neuronx-dkms",
        ),
        meaning="Neuron's runtime found no driver, or one that it cannot work with.",
        causes=(
            "The driver is not loaded, as after an update of the kernel, or is too old. Install "
            "the running kernel's headers, and then aws-neuronx-dkms again.",
            "The container was started without /dev/neuron*, or the instance has no such device.",
        ),
        next="lsmod | grep neuron",
    ),
    KnownError(
        id="neuron-used-after-fork",
        signs=("NRT_STATE_CHILD",),
        meaning="A process was forked after its parent had started Neuron's runtime, and such a "
        "child cannot use the device.",
        causes=(
            "The model was loaded before the workers were forked. Load it in each worker, or use "
            "the spawn method.",
        ),
        next="grep -rnE 'fork|multiprocessing|workers' <the script's folder>",
    ),
    KnownError(
        id="neuron-cores-unavailable",
        signs=(
            "nrt_allocate_neuron_cores",
            "NeuronCore(s) not available",
            "Failed to initialize devices, error",
            "Could not open the nd",
            "Neuron Runtime could not be initialized",
            "TDRV not initialized",
            "No neuron device available",
            "in nrt_init()",
            "Cannot find Neuron devices",
            "NERR_RESOURCE_NC",
            "Could not find VNC id",
            "NRT_LOAD_NOT_ENOUGH_NC",
            "NRT_EXEC_NC_BUSY",
            "One or more engines are running",
            "count ... from NEURON_RT_VISIBLE_CORES",
            "NRT:nrt_init ... core",
            "NRT:nrt_init ... device",
        ),
        meaning="Neuron's runtime could not get its cores.",
        causes=(
            not_with(
                r"No neuron device|Cannot find Neuron",
                "Another process holds them: a notebook, what is left of an earlier job, or a "
                "parent that used the device before it started the ranks.",
            ),
            first_with(
                r"open the nd[1-9]|VNC id|NOT_ENOUGH_NC|NEURON_RT_VISIBLE_CORES",
                "The job asks for more than the instance has. Check --nproc-per-node, "
                "NEURON_RT_NUM_CORES and NEURON_RT_VISIBLE_CORES.",
            ),
            first_with(
                r"No neuron device|Cannot find Neuron|open the nd0|TDRV not init"
                r"|engines are running",
                "The driver is missing, does not match the runtime or needs reloading, or the "
                "container has no /dev/neuron*.",
            ),
        ),
        next="neuron-ls",
    ),
    KnownError(
        id="neuron-out-of-memory",
        signs=(
            "TDRV:dmem_alloc",
            "TDRV:tensor_allocate",
            "NRT_RESOURCE",
            "Failed to allocate ... on ND",
            "nrt_load ... Allocation Failure",
            "exceeds HBM limit",
            "TDRV:log_dev_mem",
            "TMPBUF pages requested exceeded",
            "neuron:mc_alloc",
        ),
        meaning="Neuron's runtime could not allocate memory, most often a NeuronCore's.",
        causes=(
            "The model, the batch or the loaded graphs are too large. Shard more, or lower "
            "the batch size.",
            "Changing shapes have loaded many graphs. Pad to a few fixed ones.",
        ),
        next="neuron-top",
    ),
    KnownError(
        id="neuron-execution-timeout",
        signs=(
            "Missing infer_status notification",
            "FATAL-RT-UNDEFINED-STATE",
            "NRT_TIMEOUT",
            "missing collectives status",
            "execution timeout ... on Neuron Device",
            "NRT_EXEC_HW_ERR_COLLECTIVES",
            "NRT_EXEC_SW_NQ_OVERFLOW",
            "caused by DGE notifications",
            "inference timeout ... on Neuron Device",
        ),
        role=Role.WAITING,
        meaning="A graph did not finish in time on a NeuronCore.",
        causes=(
            only_with(
                r"DGE|NQ_OVERFLOW",
                "The queue of DMA notifications overflowed. Set "
                "NEURON_RT_ENABLE_DGE_NOTIFICATIONS=0.",
            ),
            "It waits in a collective that another rank never reached. Find the first rank to "
            "fail.",
            "It is only long. Raise NEURON_RT_EXEC_TIMEOUT.",
            "The hardware is at fault, here or on another rank, if it is always the same device.",
        ),
        next=commands.WHOLE_LOG,
    ),
    KnownError(
        id="neuron-versions-differ",
        signs=(
            "NEFF:neff_parse",
            "NRT_UNSUPPORTED_NEFF_VERSION",
            "Unknown custom-call API version",
            "NEFF ... compiled for ... instance",
            "Incompatible NEFF",
            "Unsupported hardware operator code",
            "NEFF arch: ... instance arch",
            "NEFF version mismatch",
            "Attempting to load an incompatible model",
        ),
        meaning="The runtime cannot use this compiled graph, which is most often for another "
        "release or another kind of instance.",
        causes=(
            only_with(
                r"incompatible model",
                "The compiler is too old for this runtime. Update neuronx-cc, and compile again.",
            ),
            "The compiler is newer than aws-neuronx-runtime-lib or the driver. Install all from "
            "one SDK release.",
            first_with(
                r"instance|arch",
                "The cache holds a graph from elsewhere. Clear it, and check --target.",
            ),
            only_with(r"neff_parse", "The file is cut short, or is no NEFF. Compile it again."),
        ),
        next="apt list --installed 'aws-neuronx*'; neuronx-cc --version",
    ),
    KnownError(
        id="neuron-index-out-of-range",
        signs=("due to out-of-bound access", "NRT_EXEC_OOB"),
        meaning="A gather or scatter on a NeuronCore used an index that is out of range.",
        causes=(
            "A token id, a label or a cache position is larger than its table. The same step "
            "on a CPU names the line.",
        ),
        next="PJRT_DEVICE=CPU <the script, as one process>",
    ),
    KnownError(
        id="neuron-bad-input",
        signs=("NRT_EXEC_BAD_INPUT",),
        meaning="A compiled graph was run with inputs that are not those it was compiled for.",
        causes=(
            "Their number, names or sizes differ from those of the trace. Pad them to the same "
            "shapes, or compile again.",
        ),
        next="NEURON_RT_LOG_LEVEL=INFO <the job's command>",
    ),
    KnownError(
        id="neuron-runtime-not-running",
        signs=("NRT_UNINITIALIZED", "NRT_CLOSED", "NRT_STATE_CLOSED", "NRT_STATE_START"),
        role=Role.AFTERMATH,
        meaning="Neuron's runtime was called before it had started, or after it had closed.",
        causes=(
            "It had failed to start, or the process was already exiting. Look for an earlier "
            "error.",
        ),
        next=commands.WHOLE_LOG,
    ),
    KnownError(
        id="neuron-numerical-error",
        signs=(
            "INFER_ERROR_SUBTYPE_NUMERICAL",
            "COMPLETED_WITH_NUM_ERR",
            "completed with numerical err",
        ),
        meaning="A NeuronCore produced a NaN.",
        causes=(
            "The input has one, or the model overflows in bfloat16. Try "
            "--enable-saturate-infinity, or a lower learning rate.",
        ),
        next="NEURON_RT_LOG_LEVEL=INFO <the job's command>",
    ),
    KnownError(
        id="neuron-hardware-error",
        signs=(
            "Uncorrectable memory error is detected",
            "NRT_EXEC_HW_ERR",
            "NRT_HW_ERROR",
            "DMA ... engine ... is in an abort state",
        ),
        meaning="A Neuron device reported a hardware error.",
        causes=("The device is faulty. Restart from a checkpoint on another instance.",),
        next="dmesg | grep -i neuron",
    ),
    KnownError(
        id="neuron-compiler-failed",
        signs=(
            "neuronx-cc ... returned non-zero exit status",
            "Failed compilation with ['neuronx-cc",
            "RunNeuronCCImpl",
            "neuronx-cc terminated abnormally",
            "neuronx-cc was forcibly killed",
            "Got a cached failed neff",
            "Internal tensorizer error",
            "neuronx-cc failed with",
            "neuronx-cc compilation failed",
            "neuron-cc compilation failed",
            "[NCC_ ... ]",
        ),
        meaning="Neuron's compiler failed on a graph. Its own message is just before this.",
        causes=(
            "The graph has an op or a size that this compiler cannot handle. Try the newest SDK, "
            "or a smaller graph.",
            first_with(
                r"killed|status -9|with -9|F137",
                "The compiler was killed for memory, as when every rank compiles at once.",
            ),
            first_with(
                r"cached failed",
                "The failure is an old one from the cache. Add --retry_failed_compilation to "
                "NEURON_CC_FLAGS.",
            ),
        ),
        next="neuronx-cc --version",
    ),
    KnownError(
        id="neuron-graph-not-loaded",
        signs=("nrt_load ... status=", "Failure: ... in nrt_load"),
        role=Role.GENERAL,
        meaning="Neuron's runtime refused a compiled graph. The ERROR line before this says why.",
        causes=(
            "The graph has a collective that Neuron lacks, such as send, or groups that do not "
            "fit the instance.",
            "It was compiled for another instance type, SDK or number of ranks. Clear the "
            "compile cache.",
            "Across instances, its collectives could not connect. Check EFA and "
            "NEURON_RT_ROOT_COMM_ID.",
        ),
        next="NEURON_RT_LOG_LEVEL=INFO <the job's command>",
    ),
    KnownError(
        id="neuron-error",
        signs=(
            "ERROR NRT:",
            "ERROR TDRV:",
            "ERROR NMGR:",
            "ERROR ENC:",
            "CCOM WARN",
            "ERROR NEFF:",
            "nrt_execute status=",
            "NRTD response code",
            "nrt status code",
        ),
        role=Role.GENERAL,
        meaning="Neuron's runtime or its collectives failed, for a reason that distcompat "
        "does not know in detail.",
        causes=(
            "The first ERROR or CCOM WARN line of any rank has the reason; nrt_infodump only "
            "describes the machine.",
            "The graph was compiled for another instance type, SDK or number of ranks, or has "
            "a collective that Neuron lacks, such as send.",
            "Across instances, EFA or NEURON_RT_ROOT_COMM_ID is not set up.",
        ),
        next="NEURON_RT_LOG_LEVEL=INFO <the job's command>",
    ),
)

// Stands in for libnccl. A collective sends every rank what it needs over unix sockets, and each
// rank reduces in rank order. Calls run on their stream's thread, as kernels do.
//
// The parts are compiled as one unit, which keeps the build quick. Only this file may include them.
#include "nccl/arithmetic.h"
#include "nccl/collectives.h"
#include "nccl/communicators.h"
#include "nccl/exchange.h"
#include "nccl/faults.h"
#include "nccl/transport.h"

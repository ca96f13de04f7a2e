// Stands in for libcudart, and for the little of libcuda and NVML that torch asks.
//
// The parts are compiled as one unit, which keeps the build quick. Only this file may include them.
#include "cuda/devices.h"
#include "cuda/driver.h"
#include "cuda/events.h"
#include "cuda/graphs.h"
#include "cuda/launches.h"
#include "cuda/memory.h"
#include "cuda/races.h"
#include "cuda/report.h"
#include "cuda/streams.h"

// What the mock's CUDA offers to its NCCL and to its aten kernels.
//
// No std::string may cross this interface: the kernels are built with torch's C++ ABI, which in
// older wheels is not the compiler's default.
#pragma once

#include <cstddef>
#include <functional>
#include <vector>

namespace fake {

using Task = std::function<void()>;

// Bytes that a task reads or writes.
struct Access {
  const void* at;
  size_t bytes;
  bool writes;
};
using Accesses = std::vector<Access>;

// The device of memory that is on none.
constexpr int kHost = -1;

// Checks the accesses for races, and queues the task on the stream. An empty task stands for work
// that the caller does itself. The name is kept for later complaints, so it must live for ever.
void launch(void* stream, const char* name, const Accesses& accesses, Task task);

// Whether the stream has nothing left to run, and is not being captured.
bool is_idle(void* stream);

bool is_capturing(void* stream);

// Waits for the stream. It is the mock's own wait, so it is not counted and it hides no race.
void drain(void* stream);

int device_of(const void* at);

// Such as 90, for every device.
int compute_capability();

void count(const char* name, long by = 1);

// Reports a problem under a word such as "RACE". The word "note" is reported, but is no problem.
void complain(const char* word, const char* format, ...) __attribute__((format(printf, 2, 3)));

// The number in an environment variable.
long setting(const char* name, long otherwise);

}  // namespace fake

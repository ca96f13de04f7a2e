// The faults that FAKENCCL_FAULT injects, such as
//
//   zeros call=AllReduce op=avg type=bfloat16 above=4096 rank=1 after=200
//
// The variable is read at each call, so that a test can set it at any time.
#pragma once

#include <cstring>
#include <mutex>
#include <sstream>

#include "nccl/transport.h"
#include "nccl/types.h"

namespace fake::nccl {

constexpr int kSlowMicroseconds = 200000;

// `wrong` flips this in the output's last byte. That is a high bit, so no tolerance hides it.
constexpr char kWrongBit = 0x20;

Fault fault_named(const std::string& name) {
  if (name == "wrong") return Fault::Wrong;
  if (name == "zeros") return Fault::Zeros;
  if (name == "sum") return Fault::Sum;
  if (name == "stall") return Fault::Stall;
  if (name == "slow") return Fault::Slow;
  if (name == "error") return Fault::Error;
  if (!name.empty()) complain("MOCK", "FAKENCCL_FAULT has no fault %s", name.c_str());
  return Fault::None;
}

bool passes_filter(const Call& call, const std::string& key, const std::string& value) {
  if (key == "call") return value == kKindNames[call.kind];
  if (key == "op") return value == kOpNames[call.op];
  if (key == "type") return value == kTypes[call.type].name;
  if (key == "above") return call.part_bytes() > std::stoul(value);
  if (key == "rank") return setting("RANK", call.comm->rank) == std::stol(value);
  complain("MOCK", "FAKENCCL_FAULT has no filter %s", key.c_str());
  return false;
}

// The fault for a call that is being made. `after` counts from the variable's last change.
Fault fault_for(const Call& call) {
  static std::mutex mutex;
  static auto& last_text = *new std::string;
  static long matched = 0;
  const std::lock_guard lock(mutex);
  const char* variable = getenv("FAKENCCL_FAULT");
  const std::string text = variable ? variable : "";
  if (std::exchange(last_text, text) != text) matched = 0;

  std::istringstream words(text);
  std::string name;
  words >> name;
  long spared = 0;
  for (std::string word; words >> word;) {
    const size_t equals = word.find('=');
    const std::string key = word.substr(0, equals);
    const std::string value = word.substr(equals + 1);
    if (key == "after") {
      spared = std::stol(value);
    } else if (!passes_filter(call, key, value)) {
      return Fault::None;
    }
  }
  matched++;
  return matched > spared ? fault_named(name) : Fault::None;
}

// Injects the faults that come before any data moves. False if the call is never to finish.
bool survives_start(const Call& call) {
  if (call.fault == Fault::Slow) usleep(kSlowMicroseconds);
  if (call.fault == Fault::Error) call.comm->state = refuse(SystemError, "an injected error");
  if (call.fault != Fault::Error && call.fault != Fault::Stall) return true;
  hang(call.comm);
  return false;
}

// The op that is really applied.
int faulty_op(const Call& call) {
  return call.fault == Fault::Sum ? Sum : call.op;
}

// Injects the faults that spoil a finished output, which must not be empty.
void spoil_output(const Call& call) {
  if (call.fault == Fault::Zeros) memset(call.out, 0, call.out_bytes());
  if (call.fault == Fault::Wrong) call.out[call.out_bytes() - 1] ^= kWrongBit;
}

}  // namespace fake::nccl

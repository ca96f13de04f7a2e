// The race checker. For all memory it remembers the last write, and each stream's last read since.
// A new access races with one of those if its stream's clock does not include it.
//
// It looks at the order that the program has asked for, so it needs no unlucky timing.
#pragma once

#include "cuda/report.h"
#include "cuda/state.h"

namespace fake::cuda {

// A launch that has read or written some bytes.
struct Use {
  Stream* stream = nullptr;
  long tick = 0;
  const char* name = "";
};

struct History {
  Use write;
  std::vector<Use> reads;
};

// Each entry holds for the bytes from its address up to the next entry's.
using Histories = std::map<const char*, History>;
Histories& histories = *new Histories{{nullptr, {}}};

// The entry that starts at this address. If there is none, the one that covers it is cut in two.
Histories::iterator cut_at(const char* address) {
  const History& covering = std::prev(histories.upper_bound(address))->second;
  return histories.emplace(address, covering).first;
}

void check_order(const Use& now, const Access& access, const Use& old, const char* old_verb) {
  if (!old.stream || now.stream->clock[old.stream] >= old.tick) return;
  if (!is_new_pair(now.name, old.name)) return;
  complain("RACE", "%s on stream %d %s %zu bytes that %s on stream %d %s, and nothing orders them",
           now.name, now.stream->id, access.writes ? "writes" : "reads", access.bytes, old.name,
           old.stream->id, old_verb);
}

void check_access(const Use& now, const Access& access) {
  const char* start = static_cast<const char*>(access.at);
  const auto first = cut_at(start);
  const auto end = cut_at(start + access.bytes);
  for (auto entry = first; entry != end; ++entry) {
    History& history = entry->second;
    check_order(now, access, history.write, "writes");
    if (access.writes) {
      for (const Use& read : history.reads) check_order(now, access, read, "reads");
    } else {
      std::erase_if(history.reads, [&](const Use& read) { return read.stream == now.stream; });
      history.reads.push_back(now);
    }
  }
  if (access.writes) {  // The bytes now have one history.
    first->second = History{.write = now};
    histories.erase(std::next(first), end);
  }
}

// Gives a launch the stream's next tick, which comes after all that the host has seen finish, and
// checks its accesses.
void check_launch(Stream* stream, const char* name, const Accesses& accesses) {
  merge(stream->clock, host_clock);
  stream->ticks++;
  stream->clock[stream] = stream->ticks;
  for (const Access& access : accesses) {
    if (access.bytes) check_access(Use{stream, stream->ticks, name}, access);
  }
}

}  // namespace fake::cuda

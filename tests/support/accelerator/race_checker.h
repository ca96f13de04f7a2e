// Finds races between streams, and memory that is freed while a stream may still use it.
//
// Kernels run at once, so no result is ever wrong for want of ordering. Instead each stream has a
// vector clock: for every stream, how many of its operations are known to have finished. A use of
// memory races with an earlier one that its clock does not cover, which shows on every run.
#pragma once

#include <c10/util/StringUtil.h>

#include <map>
#include <mutex>
#include <set>
#include <string>
#include <utility>
#include <vector>

namespace sim {

using StreamId = int64_t;

class Clock {
 public:
  int64_t tick(StreamId stream) { return ++ticks_[stream]; }

  bool covers(StreamId stream, int64_t tick) const {
    auto found = ticks_.find(stream);
    return found != ticks_.end() && found->second >= tick;
  }

  void join(const Clock& other) {
    for (auto [stream, tick] : other.ticks_) ticks_[stream] = std::max(ticks_[stream], tick);
  }

 private:
  std::map<StreamId, int64_t> ticks_;
};

struct Use {
  std::string what;
  int64_t begin, end;  // In bytes, within the allocation.
  bool writes;
  StreamId stream;
  int64_t tick = 0;
};

class RaceChecker {
 public:
  void allocated(void* memory, StreamId stream) {
    std::lock_guard lock(mutex_);
    allocations_[memory] = {stream, {}, {}};
  }

  void use(void* memory, Use use) {
    std::lock_guard lock(mutex_);
    auto found = allocations_.find(memory);
    if (found == allocations_.end()) return;
    Clock& clock = clock_of(use.stream);
    auto& uses = found->second.uses;
    for (const Use& earlier : uses) {
      bool overlaps = earlier.begin < use.end && use.begin < earlier.end;
      if (overlaps && (earlier.writes || use.writes) && !clock.covers(earlier.stream, earlier.tick))
        problems_.push_back(c10::str("race: ", use.what, " on stream ", use.stream, " with ",
                                     earlier.what, " on stream ", earlier.stream));
    }
    // Whatever would race with one of these will race with the new use too.
    std::erase_if(uses, [&](const Use& earlier) {
      return earlier.stream == use.stream && use.begin <= earlier.begin && earlier.end <= use.end &&
             (use.writes || !earlier.writes);
    });
    use.tick = clock.tick(use.stream);
    uses.push_back(std::move(use));
  }

  // As in CUDA's caching allocator, the memory can be handed out again on its own stream at once,
  // unless record_stream has named others to wait for.
  void freed(void* memory, bool outlives_its_uses) {
    std::lock_guard lock(mutex_);
    Allocation allocation = std::move(allocations_.extract(memory).mapped());
    if (outlives_its_uses) return;
    Clock safe = clock_of(allocation.stream);
    for (StreamId recorded : allocation.recorded) safe.join(clock_of(recorded));
    for (const Use& use : allocation.uses) {
      if (!safe.covers(use.stream, use.tick)) {
        problems_.push_back(c10::str("early free: ", use.what, " on stream ", use.stream));
        return;
      }
    }
  }

  void record_stream(void* memory, StreamId stream) {
    std::lock_guard lock(mutex_);
    if (allocations_.contains(memory)) allocations_[memory].recorded.insert(stream);
  }

  Clock record_event(StreamId stream) {
    std::lock_guard lock(mutex_);
    return clock_of(stream);
  }

  void stream_waits(StreamId stream, const Clock& event) {
    std::lock_guard lock(mutex_);
    clock_of(stream).join(event);
  }

  void host_waits(const Clock& event) {
    std::lock_guard lock(mutex_);
    host_.join(event);
    ++host_waits_;
  }

  void host_waits_for_all() {
    std::lock_guard lock(mutex_);
    for (auto& [stream, clock] : streams_) host_.join(clock);
    ++host_waits_;
  }

  int64_t host_wait_count() {
    std::lock_guard lock(mutex_);
    return host_waits_;
  }

  std::vector<std::string> take_problems() {
    std::lock_guard lock(mutex_);
    return std::exchange(problems_, {});
  }

 private:
  struct Allocation {
    StreamId stream;
    std::set<StreamId> recorded;
    std::vector<Use> uses;
  };

  // What the host has waited for comes before anything that it queues afterwards.
  Clock& clock_of(StreamId stream) {
    streams_[stream].join(host_);
    return streams_[stream];
  }

  std::mutex mutex_;
  std::map<StreamId, Clock> streams_;
  Clock host_;
  int64_t host_waits_ = 0;
  std::map<void*, Allocation> allocations_;
  std::vector<std::string> problems_;
};

// Never destroyed: tensors are still being freed while the process exits.
inline RaceChecker& checker = *new RaceChecker;

}  // namespace sim

// What a launch does on its stream's thread: it exchanges headers and data with the peers, and then
// writes the outputs. All calls of a group progress together, as in one NCCL kernel.
#pragma once

#include <cstring>
#include <deque>
#include <memory>

#include "nccl/arithmetic.h"
#include "nccl/faults.h"
#include "nccl/transport.h"
#include "nccl/types.h"

namespace fake::nccl {

std::string describe(const Header& header) {
  char text[100];
  snprintf(text, sizeof text, "%s %s %s x%zu root %d", kKindNames[header.kind],
           kOpNames[header.op], kTypes[header.type].name, header.count, header.root);
  return text;
}

class Exchange {
 public:
  explicit Exchange(const std::vector<Call>& calls) {
    for (const Call& call : calls) steps.push_back({call});
  }

  // If something goes wrong, it hangs until the communicator ends, for torch's watchdog to find.
  void run() {
    static const long lag_milliseconds = setting("FAKENCCL_LAG_MS", 0);
    if (lag_milliseconds) usleep(lag_milliseconds * 1000);
    for (Step& step : steps) {
      if (!survives_start(step.call)) return;
      plan(step);
    }
    if (!transfer.run()) return;
    for (Step& step : steps) {
      if (!step.call.out_bytes()) continue;
      if (!take_own_send(step)) return;
      write_output(step);
      spoil_output(step.call);
    }
  }

 private:
  struct Step {
    Call call;
    std::vector<Contribution> from;  // By rank.
  };

  static Channel channel_of(const Call& call) {
    return call.is_point_to_point() ? PointToPoint : Collectives;
  }

  // The part of this rank's input that is meant for a peer.
  static const char* part_for(const Call& call, int peer) {
    return call.scatters() ? call.in + peer * call.part_bytes() : call.in;
  }

  // Zeroed memory, which lasts as long as the exchange.
  char* new_buffer(size_t bytes) {
    return buffers.emplace_back(std::make_unique<char[]>(bytes)).get();
  }

  // Adds what the call sends and receives to the transfer.
  void plan(Step& step) {
    Call& call = step.call;
    if (call.factor.on_device) {
      memcpy(call.factor.value, call.factor.on_device, kTypes[call.type].bytes);
    }
    step.from.assign(call.comm->size, Contribution{.factor = call.factor});
    for (int peer = 0; peer < call.comm->size; peer++) {
      if (call.is_point_to_point() && peer != call.root) continue;
      if (peer != call.comm->rank) {
        if (call.kind != Recv) plan_send(call, peer);
        if (call.kind != Send) plan_receive(step, peer);
      } else if (call.kind == Send) {
        own_sends.push_back(call.in);
      } else if (call.flows(peer, peer)) {
        step.from[peer].data = part_for(call, peer);
      }
    }
  }

  void plan_send(const Call& call, int peer) {
    const auto send = [&](const void* at, size_t bytes) {
      transfer.send(call.comm, peer, channel_of(call), at, bytes);
    };
    send(static_cast<const Header*>(&call), sizeof(Header));
    if (call.op == PreMulSum) send(call.factor.value, sizeof call.factor.value);
    if (call.flows(call.comm->rank, peer)) send(part_for(call, peer), call.part_bytes());
  }

  void plan_receive(Step& step, int peer) {
    const Call& call = step.call;
    Contribution& theirs = step.from[peer];
    const auto receive = [&](void* at, size_t bytes, Transfer::Check check = {}) {
      transfer.receive(call.comm, peer, channel_of(call), at, bytes, std::move(check));
    };
    receive(&theirs.header, sizeof(Header), [this, &step, peer] { return matches(step, peer); });
    if (call.op == PreMulSum) receive(theirs.factor.value, sizeof theirs.factor.value);
    if (!call.flows(peer, call.comm->rank)) return;
    char* buffer = new_buffer(call.part_bytes());
    theirs.data = buffer;
    receive(buffer, call.part_bytes());
  }

  // Whether the call can go on, now that the peer's header is here. Where the calls differ, the
  // real NCCL would hang or mix up the data.
  bool matches(Step& step, int peer) {
    const Call& call = step.call;
    const Header& theirs = step.from[peer].header;
    if (call.kind == Recv ? theirs.count == call.count : theirs == call) return true;

    // A send and a recv of different lengths only get a note, since torch 2.9's pipelining makes
    // them. The data is cut, or padded with zeros. Both counts are in bytes.
    const bool goes_on = call.kind == Recv && call.count && theirs.count;
    complain(goes_on ? "note" : "MISMATCH", "%s meets rank %d's %s", describe(call).c_str(), peer,
             describe(theirs).c_str());
    if (!goes_on) return false;
    char* buffer = new_buffer(std::max(call.count, theirs.count));
    step.from[peer].data = buffer;
    transfer.redirect_next(call.comm, peer, PointToPoint, buffer, theirs.count);
    return true;
  }

  // Gives a recv from this rank itself the group's next send to itself. False if there is none.
  bool take_own_send(Step& step) {
    const Call& call = step.call;
    if (call.kind != Recv || call.root != call.comm->rank) return true;
    if (own_sends.empty()) {
      complain("MISMATCH", "a recv from itself with no send");
      hang(call.comm);
      return false;
    }
    step.from[call.root].data = own_sends.front();
    own_sends.pop_front();
    return true;
  }

  static void write_output(const Step& step) {
    const Call& call = step.call;
    const size_t bytes = call.part_bytes();
    if (call.reduces()) {
      reduce(call, faulty_op(call), step.from);
    } else if (call.gathers()) {
      for (int rank = 0; rank < call.comm->size; rank++) {
        memmove(call.out + rank * bytes, step.from[rank].data, bytes);
      }
    } else {
      memmove(call.out, step.from[call.root].data, bytes);
    }
  }

  std::vector<Step> steps;
  Transfer transfer;
  std::vector<std::unique_ptr<char[]>> buffers;
  std::deque<const char*> own_sends;
};

}  // namespace fake::nccl

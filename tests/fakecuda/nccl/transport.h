// The unix sockets between a communicator's ranks: connecting them, and moving bytes over them.
// Every wait here that depends on a peer ends when the communicator does, so that an abort works.
#pragma once

#include <poll.h>
#include <sys/socket.h>
#include <sys/un.h>
#include <unistd.h>

#include <cerrno>
#include <deque>
#include <map>
#include <utility>

#include "nccl/types.h"

namespace fake::nccl {

constexpr int kPollMilliseconds = 20;
constexpr int kRetryMicroseconds = 3000;
constexpr int kBacklog = 512;

// Blocks until the communicator ends, as a kernel does whose peer never comes.
void hang(const Comm* comm) {
  while (!comm->is_ended) usleep(kRetryMicroseconds);
}

// Bytes to send and to receive. Those of one socket and direction move in the order in which they
// were added, and all sockets progress together, so that no two ranks block each other.
class Transfer {
 public:
  // Called once a piece has arrived. If it returns false, the transfer hangs.
  using Check = std::function<bool()>;

  void send(Comm* comm, int peer, Channel channel, const void* at, size_t bytes) {
    add(comm, {comm->sockets[peer][channel], POLLOUT}, {(char*)at, bytes});
  }

  void receive(Comm* comm, int peer, Channel channel, void* at, size_t bytes, Check check = {}) {
    add(comm, {comm->sockets[peer][channel], POLLIN}, {(char*)at, bytes, std::move(check)});
  }

  // For a Check: changes the place and the length of the piece that follows its own.
  void redirect_next(Comm* comm, int peer, Channel channel, char* at, size_t bytes) {
    wires.at({comm->sockets[peer][channel], POLLIN}).pieces.at(1) = {at, bytes};
  }

  // Moves everything, and returns true. Otherwise it returns only once a communicator has ended.
  bool run() {
    while (!wires.empty()) {
      std::vector<pollfd> sockets;
      for (const auto& [key, wire] : wires) {
        if (wire.comm->is_ended) return false;
        sockets.push_back({.fd = key.first, .events = key.second});
      }
      poll(sockets.data(), sockets.size(), kPollMilliseconds);
      for (const pollfd& socket : sockets) {
        if (!socket.revents) continue;
        const Key key{socket.fd, socket.events};
        Wire& wire = wires.at(key);
        if (!advance(key, wire)) {
          hang(wire.comm);
          return false;
        }
        if (wire.pieces.empty()) wires.erase(key);
      }
    }
    return true;
  }

 private:
  struct Piece {
    char* at;
    size_t bytes;
    Check check;
  };
  struct Wire {
    Comm* comm;
    std::deque<Piece> pieces;
  };
  using Key = std::pair<int, short>;  // A socket, and POLLIN or POLLOUT.

  void add(Comm* comm, Key key, Piece piece) {
    if (!piece.bytes) return;
    wires[key].comm = comm;
    wires[key].pieces.push_back(std::move(piece));
  }

  // Moves as much of the wire's first piece as the socket takes. False if it cannot go on.
  static bool advance(Key key, Wire& wire) {
    const auto [socket, direction] = key;
    Piece& piece = wire.pieces.front();
    const ssize_t moved = direction == POLLIN
                              ? ::recv(socket, piece.at, piece.bytes, MSG_DONTWAIT)
                              : ::send(socket, piece.at, piece.bytes, MSG_DONTWAIT | MSG_NOSIGNAL);
    if (moved < 0 && (errno == EAGAIN || errno == EINTR)) return true;
    if (moved <= 0) {
      wire.comm->state = refuse(RemoteError, "Connection closed by remote peer");
      return false;
    }
    piece.at += moved;
    piece.bytes -= moved;
    if (piece.bytes) return true;
    if (piece.check && !piece.check()) return false;
    wire.pieces.pop_front();
    return true;
  }

  std::map<Key, Wire> wires;
};

// Every rank's value, or nothing if the communicator ends first. It blocks the calling thread.
template <class T>
std::vector<T> gather_on_host(Comm* comm, T own) {
  std::vector<T> all(comm->size, own);
  Transfer transfer;
  for (int peer = 0; peer < comm->size; peer++) {
    if (peer == comm->rank) continue;
    transfer.send(comm, peer, Bootstrap, &own, sizeof own);
    transfer.receive(comm, peer, Bootstrap, &all[peer], sizeof own);
  }
  return transfer.run() ? all : std::vector<T>();
}

// The first thing that is sent on a new socket.
struct Greeting {
  int rank;
  int channel;
};

// Where a rank listens. The name starts with a zero byte, so it leaves no file behind.
sockaddr_un address_of(const Comm* comm, int rank) {
  sockaddr_un address{.sun_family = AF_UNIX};
  const size_t hash = std::hash<std::string>()(comm->id);
  snprintf(address.sun_path + 1, sizeof address.sun_path - 1, "fakenccl-%zx-%d", hash, rank);
  return address;
}

int new_socket() {
  return socket(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0);
}

Result connect_to_lower_ranks(Comm* comm) {
  for (int peer = 0; peer < comm->rank; peer++) {
    const sockaddr_un address = address_of(comm, peer);
    for (int channel = 0; channel < kChannels; channel++) {
      const int socket = new_socket();
      comm->sockets[peer][channel] = socket;
      while (connect(socket, (const sockaddr*)&address, sizeof address) != 0) {
        usleep(kRetryMicroseconds);
        if (comm->is_ended) return InternalError;
      }
      const Greeting greeting{comm->rank, channel};
      send(socket, &greeting, sizeof greeting, MSG_NOSIGNAL);
    }
  }
  return Success;
}

Result accept_higher_ranks(Comm* comm, int listener) {
  const int expected = (comm->size - comm->rank - 1) * kChannels;
  for (int accepted = 0; accepted < expected; accepted++) {
    pollfd waiting{.fd = listener, .events = POLLIN};
    while (poll(&waiting, 1, kPollMilliseconds) <= 0) {
      if (comm->is_ended) return InternalError;
    }
    const int socket = accept4(listener, nullptr, nullptr, SOCK_CLOEXEC);
    Greeting greeting;
    if (recv(socket, &greeting, sizeof greeting, MSG_WAITALL) != sizeof greeting) {
      close(socket);
      return RemoteError;
    }
    comm->sockets[greeting.rank][greeting.channel] = socket;
  }
  return Success;
}

// Fills in the communicator's sockets. It blocks until every rank has come.
Result open_sockets(Comm* comm) {
  const int listener = new_socket();
  const sockaddr_un address = address_of(comm, comm->rank);
  const bool is_listening = bind(listener, (const sockaddr*)&address, sizeof address) == 0 &&
                            listen(listener, kBacklog) == 0;
  Result result = is_listening ? Success : refuse(InvalidUsage, "this rank has joined already");
  if (result == Success) result = connect_to_lower_ranks(comm);
  if (result == Success) result = accept_higher_ranks(comm, listener);
  close(listener);
  return result;
}

void close_sockets(Comm* comm) {
  for (auto& of_peer : comm->sockets) {
    for (int& socket : of_peer) {
      if (socket != kNoSocket) close(std::exchange(socket, kNoSocket));
    }
  }
}

}  // namespace fake::nccl

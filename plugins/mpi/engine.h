// Carries the packets of all of a process's groups over one communicator. MPI cannot take back a
// send or a matched receive, so it sees only the engine's buffers, which a group can leave behind
// at any time.
#pragma once

#include <cstddef>
#include <cstdint>
#include <deque>
#include <map>
#include <memory>
#include <vector>

#include <mpi.h>

#include "plait/mutex.hpp"

namespace plait::mpi {

struct Header {
  enum class Kind : uint32_t {
    kEager,  // A small message, with its data.
    kOffer,  // Rendezvous: any other message, without its data.
    kGrant,  // The receiver is ready for the bytes of an offer up to `bytes`.
    kPiece,  // The next of those bytes.
  };

  uint64_t group;
  uint32_t tag;
  uint32_t channel;
  uint64_t message;  // The sender's number for it.
  uint64_t bytes;
  uint64_t eager_received;  // By this packet's sender, from its receiver: returns credit.
  int32_t source;           // In the group.
  Kind kind;
};

// A header, and then the payload.
class Packet {
 public:
  explicit Packet(size_t size) : data_(new std::byte[size]), size_(size) {}

  std::byte* data() const { return data_.get(); }
  size_t size() const { return size_; }
  Header& header() const { return *reinterpret_cast<Header*>(data()); }
  std::byte* payload() const { return data() + sizeof(Header); }
  size_t payload_size() const { return size_ - sizeof(Header); }

 private:
  std::unique_ptr<std::byte[]> data_;
  size_t size_;
};

// What has happened to a group.
struct Events {
  std::vector<Packet> arrived;  // In order, for each source.
  std::vector<uint64_t> sent;   // The messages whose last packet MPI has finished with.
  std::vector<int> broken;      // The MPI ranks with which a send or receive has ever failed.
};

// Thread-safe, and never destroyed, since MPI may still use its buffers.
class Engine {
 public:
  explicit Engine(MPI_Comm communicator) : communicator_(communicator) {}

  // Packets from or to a group that is not open are dropped.
  void Open(uint64_t group);
  void Close(uint64_t group);
  void Send(int mpi_rank, Packet packet, bool ends_message);
  // Does a bounded amount of work for all groups, and returns the events of one.
  Events Poll(uint64_t group);
  // MPI is being finalized. Send and Poll throw from now on.
  void Stop();

 private:
  struct Operation {
    Packet packet;
    bool ends_message = false;
    MPI_Request request = MPI_REQUEST_NULL;
  };
  // Each MPI rank has its own queues, so that a silent one holds up no other.
  struct Link {
    std::deque<Operation> waiting, sending, receiving;
    bool broken = false;
  };

  void RequireRunning() const PLAIT_REQUIRES(mutex_);
  void StartReceives() PLAIT_REQUIRES(mutex_);
  void StartSends(int mpi_rank, Link& link) PLAIT_REQUIRES(mutex_);
  void CollectFinished(Link& link) PLAIT_REQUIRES(mutex_);
  static bool FirstIsDone(Link& link, std::deque<Operation>& operations);

  Mutex mutex_;
  MPI_Comm communicator_ PLAIT_GUARDED_BY(mutex_);
  std::map<int, Link> links_ PLAIT_GUARDED_BY(mutex_);
  std::map<uint64_t, Events> events_ PLAIT_GUARDED_BY(mutex_);
};

// Throws unless the code is MPI_SUCCESS.
void CheckMpi(int code, const char* what);

}  // namespace plait::mpi

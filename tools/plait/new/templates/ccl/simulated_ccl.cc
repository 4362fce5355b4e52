// ccl.h on simulated devices, so that the project works before it has a real library.
#include <unistd.h>

#include <array>
#include <cstdio>
#include <cstring>
#include <random>
#include <set>
#include <thread>
#include <utility>

#include "ccl.h"
#include "testing/devices/hardware.h"
#include "testing/devices/wires.h"

using namespace plait::simulated;

struct cclComm {
  cclComm(const cclUniqueId& id, int rank, int size) : wires(id.internal, rank, size) {}

  void Fail(cclResult why) {
    for (cclResult sound : {cclInProgress, cclSuccess}) state.compare_exchange_strong(sound, why);
    wires.Abort();
  }

  void Run(const std::vector<Move>& given) {
    if (wires.Run(given) == Wires::Outcome::kLengthsDiffer) Fail(cclLengthsDiffer);
  }

  // After its last kernel and all that is on `among`, and before what follows on any of those.
  void Enqueue(const std::set<cclStream>& among, std::function<void()> kernel) const {
    auto* const first = static_cast<Stream*>(*among.begin());
    for (cclStream stream : among) {
      StreamWait(static_cast<Stream*>(stream), latest);
      Record(latest, static_cast<Stream*>(stream));
    }
    StreamWait(first, latest);
    Launch(first, std::move(kernel));
    Record(latest, first);
    for (cclStream stream : among) StreamWait(static_cast<Stream*>(stream), latest);
  }

  Wires wires;
  std::atomic<cclResult> state = cclInProgress;
  std::thread connecting;
  Event* latest = CreateEvent();
  // Until cclGroupEnd.
  std::vector<Move> moves;
  std::set<cclStream> streams;
};

namespace {

template <typename Body>
cclResult Do(Body body) {
  body();
  return cclSuccess;
}

cclResult Give(void* made, void** to) {
  return (*to = made) != nullptr ? cclSuccess : cclOutOfMemory;
}

cclResult AddMove(bool sends, const void* data, size_t bytes, int peer, cclComm* comm,
                  cclStream stream) {
  comm->moves.push_back({sends, peer, Reach(data, bytes, SelectedDevice()), bytes});
  comm->streams.insert(stream);
  return cclSuccess;
}

// Every rank gets every input, and adds them in rank order.
void SumEverywhere(cclComm& comm, std::byte* input, std::byte* output, size_t count) {
  const size_t bytes = count * sizeof(float);
  std::vector parts(comm.wires.size(), std::vector<float>(count));
  std::vector<Move> moves;
  for (int peer = 0; peer < comm.wires.size(); ++peer) {
    moves.push_back({true, peer, input, bytes});
    moves.push_back({false, peer, reinterpret_cast<std::byte*>(parts[peer].data()), bytes});
  }
  comm.Run(moves);
  for (size_t peer = 1; peer < parts.size(); ++peer) {
    for (size_t i = 0; i < count; ++i) parts[0][i] += parts[peer][i];
  }
  std::memcpy(output, parts[0].data(), bytes);
}

}  // namespace

const char* cclGetErrorString(cclResult result) {
  return std::array{"success", "in progress", "out of memory", "the communicator was aborted",
                    "a send and its receive differ in length"}[result];
}

cclResult cclGetDeviceCount(int* count) {
  return Do([&] { *count = DeviceCount(); });
}
const char* cclGetDeviceName(int /*device*/) { return "simulated accelerator"; }
cclResult cclGetDevice(int* device) {
  return Do([&] { *device = SelectedDevice(); });
}
cclResult cclSetDevice(int device) {
  return Do([&] { SelectedDevice() = device; });
}
cclResult cclMalloc(void** memory, size_t bytes) { return Give(Allocate(bytes), memory); }
cclResult cclMallocHost(void** memory, size_t bytes) { return Give(AllocatePinned(bytes), memory); }
cclResult cclFree(void* memory) {
  return Do([&] { Release(memory); });
}

cclResult cclMemcpyAsync(void* to, const void* from, size_t bytes, cclStream stream) {
  return Do([&] { Copy(to, from, bytes, static_cast<Stream*>(stream)); });
}

cclResult cclStreamCreate(cclStream* stream) { return Give(CreateStream(), stream); }
cclResult cclStreamDestroy(cclStream stream) {
  return Do([&] { DestroyStream(static_cast<Stream*>(stream)); });
}
cclResult cclStreamWaitEvent(cclStream stream, cclEvent event) {
  return Do([&] { StreamWait(static_cast<Stream*>(stream), static_cast<Event*>(event)); });
}

cclResult cclEventCreate(cclEvent* event) { return Give(CreateEvent(), event); }
cclResult cclEventDestroy(cclEvent event) {
  return Do([&] { DestroyEvent(static_cast<Event*>(event)); });
}
cclResult cclEventRecord(cclEvent event, cclStream stream) {
  return Do([&] { Record(static_cast<Event*>(event), static_cast<Stream*>(stream)); });
}
cclResult cclEventQuery(cclEvent event) {
  return Passed(static_cast<Event*>(event)) ? cclSuccess : cclInProgress;
}

cclResult cclGetUniqueId(cclUniqueId* id) {
  std::random_device random;
  std::snprintf(id->internal, sizeof(id->internal), "ccl-%d-%x-%x-", getpid(), random(), random());
  return cclSuccess;
}

cclResult cclCommInit(cclComm** comm, int size, cclUniqueId id, int rank) {
  auto* const made = *comm = new cclComm(id, rank, size);
  made->connecting = std::thread([made] {
    cclResult expected = cclInProgress;
    if (made->wires.Connect()) made->state.compare_exchange_strong(expected, cclSuccess);
  });
  return cclSuccess;
}

cclResult cclCommGetState(cclComm* comm) { return comm->state; }
void cclCommAbort(cclComm* comm) { comm->Fail(cclAborted); }

void cclCommDestroy(cclComm* comm) {
  comm->connecting.join();
  DestroyEvent(comm->latest);
  delete comm;
}

cclResult cclAllReduceFloatSum(const float* input, float* output, size_t count, cclComm* comm,
                               cclStream stream) {
  std::byte* const from = Reach(input, count * sizeof(float), SelectedDevice());
  std::byte* const to = Reach(output, count * sizeof(float), SelectedDevice());
  comm->Enqueue({stream}, [=] { SumEverywhere(*comm, from, to, count); });
  return cclSuccess;
}

cclResult cclSend(const void* input, size_t bytes, int peer, cclComm* comm, cclStream stream) {
  return AddMove(true, input, bytes, peer, comm, stream);
}

cclResult cclRecv(void* output, size_t bytes, int peer, cclComm* comm, cclStream stream) {
  return AddMove(false, output, bytes, peer, comm, stream);
}

cclResult cclGroupEnd(cclComm* comm) {
  if (comm->moves.empty()) return cclSuccess;
  comm->Enqueue(std::exchange(comm->streams, {}),
                [comm, moves = std::exchange(comm->moves, {})] { comm->Run(moves); });
  return cclSuccess;
}

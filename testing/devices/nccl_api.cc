// A stand-in for libnccl.so.2: the calls that Plait makes, as NCCL 2.28's source has them. With
// SIMULATE_OLD_NCCL, it lacks what 2.28 added.
#pragma GCC visibility push(default)
#include <nccl.h>
#pragma GCC visibility pop

#include <algorithm>
#include <cstdlib>
#include <cstring>
#include <filesystem>
#include <functional>
#include <map>
#include <memory>
#include <random>
#include <set>
#include <thread>
#include <utility>

#include "testing/devices/cuda_controls.h"
#include "testing/devices/nccl_connections.h"
#include "testing/devices/nccl_controls.h"
#include "testing/devices/nccl_kernels.h"

using namespace std::chrono_literals;
using namespace plait::simulated;
using Kind = Operation::Kind;

struct ncclComm {
  ncclComm(const std::string& name, int rank, int size, bool blocking)
      : wires(name, rank, size), connections(name, rank, size), blocks(blocking) {}

  Wires wires;  // For its kernels.
  Connections connections;
  const bool blocks;
  const int device = SelectedDevice();
  std::atomic<ncclResult_t> state = ncclInProgress;
  std::atomic<int> users = 0;  // Threads that are in a call.
  bool finalized = false;
  std::thread job;  // A communicator that does not block starts one for each call.
  Event* last_kernel = CreateEvent();
  CUevent last_captured = nullptr;
  uint64_t last_capture = 0;
  std::shared_ptr<void> graphs = std::make_shared<int>();  // Each graph holds a copy.
  std::map<int, uint64_t> factors;
  int next_reduction = ncclNumOps;
};

namespace {

struct Group {
  int depth = 0;
  ncclResult_t result = ncclSuccess;
  ncclComm* comm = nullptr;
  std::vector<Operation> operations;
  std::function<ncclResult_t()> job;  // An initialization or an abort, which ncclGroupEnd does.
};

thread_local Group group;
std::atomic<const char*> last_error = "";

ncclResult_t Refuse(ncclResult_t result, const char* why) {
  if (result != ncclSuccess) last_error = why;
  return result;
}

class Use {
 public:
  explicit Use(ncclComm* comm) : comm_(comm) { ++comm->users; }
  Use(const Use&) = delete;
  Use& operator=(const Use&) = delete;
  ~Use() { --comm_->users; }

 private:
  ncclComm* comm_;
};

// Returns false if the communicator is aborted first.
template <typename Condition>
bool WaitWhile(const ncclComm* comm, Condition condition) {
  while (condition() && !comm->wires.aborted()) std::this_thread::sleep_for(100us);
  return !comm->wires.aborted();
}

template <typename Job>
ncclResult_t RunJob(ncclComm* comm, Job job) {
  const Use use(comm);
  if (comm->blocks) return job();
  if (comm->job.joinable()) comm->job.join();
  comm->state = ncclInProgress;
  comm->job = std::thread([comm, job = std::move(job)] {
    SelectedDevice() = comm->device;
    ncclResult_t in_progress = ncclInProgress;
    comm->state.compare_exchange_strong(in_progress, job());
  });
  return ncclInProgress;
}

ncclResult_t Initialize(ncclComm* comm) {
  Wires& wires = comm->connections.bootstrap();
  const char* const host = std::getenv("NCCL_HOSTID");
  uint64_t own =
      std::hash<std::string>()(
          host != nullptr ? host : std::filesystem::read_symlink("/proc/self/ns/net").string()) +
      comm->device;
  std::vector<uint64_t> devices(wires.size());
  std::vector<Move> moves;
  for (int rank = 0; rank < wires.size(); ++rank) {
    moves.push_back({true, rank, reinterpret_cast<std::byte*>(&own), sizeof(own)});
    moves.push_back({false, rank, reinterpret_cast<std::byte*>(&devices[rank]), sizeof(own)});
  }
  if (!WaitWhile(comm, [] { return Nccl().holds_initialization.load(); }) || !wires.Connect() ||
      !comm->wires.Connect() || wires.Run(moves) != Wires::Outcome::kDone) {
    return Refuse(ncclInternalError, "aborted");
  }
  if (std::set(devices.begin(), devices.end()).size() != devices.size()) {
    return Refuse(ncclInvalidUsage, "two ranks have the same simulated GPU");
  }
  const Failure failure = comm->connections.TakeBuffer();
  return comm->state = Refuse(failure.result, failure.why);
}

void RunAsKernel(ncclComm* comm, const std::vector<Operation>& operations) {
  WaitWhile(comm, [] { return Nccl().holds_kernels.load(); });
  if (const ncclResult_t injected = Nccl().kernel_result; injected != ncclSuccess) {
    comm->state = Refuse(injected, "a simulated fault");
    if (Nccl().failed_kernels_hang) comm->wires.Hang();
  } else if (RunKernel(comm->wires, comm->device, operations) == Wires::Outcome::kLengthsDiffer) {
    comm->wires.Hang();  // Only NCCL's socket transport notices.
  }
}

// In the graph, it follows the communicator's last kernel of that capture.
ncclResult_t CaptureGroup(ncclComm* comm, const std::vector<Operation>& operations) {
  CUstream stream = operations[0].stream;
  if (comm->last_captured == nullptr) cuEventCreate(&comm->last_captured, 0);
  const uint64_t capture = CaptureId(stream);
  if (std::exchange(comm->last_capture, capture) == capture) {
    cuStreamWaitEvent(stream, comm->last_captured, 0);
  }
  const CUresult result = Enqueue(stream, [comm, operations](Stream* on) {
    Launch(on, [comm, operations] { RunAsKernel(comm, operations); });
  });
  cuEventRecord(comm->last_captured, stream);
  KeepWithGraph(stream, comm->graphs);
  return Refuse(result == CUDA_SUCCESS ? ncclSuccess : ncclUnhandledCudaError, "a bad capture");
}

// Launches one kernel. It runs after the communicator's last kernel and each stream's earlier work,
// and before the streams' later work.
ncclResult_t LaunchGroup(ncclComm* comm, const std::vector<Operation>& operations) {
  thread_local bool has_launched = false;
  if (!std::exchange(has_launched, true)) ++Nccl().threads;
  const Failure failure = comm->connections.Prepare(operations);
  if (failure.result != ncclSuccess) return Refuse(failure.result, failure.why);
  if (!WaitWhile(comm, [] { return Nccl().holds_launches.load(); })) {
    return Refuse(ncclInternalError, "aborted");
  }
  ++Nccl().launches;
  std::set<Stream*> streams;
  for (const Operation& each : operations) {
    if (CaptureId(each.stream) != CaptureId(operations[0].stream)) {
      return Refuse(ncclInvalidUsage, "a group's streams are in one capture, or in none");
    }
    streams.insert(reinterpret_cast<Stream*>(each.stream));
  }
  if (CaptureId(operations[0].stream) != 0) return CaptureGroup(comm, operations);
  Stream* const first = *streams.begin();
  StreamWait(first, comm->last_kernel);
  streams.erase(first);
  for (Stream* other : streams) {
    Record(comm->last_kernel, other);
    StreamWait(first, comm->last_kernel);
  }
  Launch(first, [comm, operations] { RunAsKernel(comm, operations); });
  Record(comm->last_kernel, first);
  for (Stream* other : streams) StreamWait(other, comm->last_kernel);
  return ncclSuccess;
}

ncclResult_t Check(ncclComm* comm, Operation& operation) {
  if (comm->finalized) RuleBroken("a finalized communicator is only destroyed");
  if (group.comm != nullptr && group.comm != comm) RuleBroken("a group has one communicator");
  if (comm->state == ncclInProgress) {
    return Refuse(ncclInvalidArgument, "the communicator's last call is still in progress");
  }
  if (comm->state != ncclSuccess) return comm->state;
  if (SizeOf(operation.type) == 0 || operation.peer < 0 || operation.peer >= comm->wires.size()) {
    return Refuse(ncclInvalidArgument, "there is no such type or rank");
  }
  const bool is_float8 = operation.type == ncclFloat8e4m3 || operation.type == ncclFloat8e5m2;
  if (is_float8 && operation.reduces() && Cuda().architecture < 9) {
    return Refuse(ncclInvalidArgument, "FP8 reduction support begins with sm90 capable devices");
  }
  if (operation.op < ncclNumOps) return ncclSuccess;
  if (!comm->factors.contains(operation.op)) {
    return Refuse(ncclInvalidArgument, "no such reduction");
  }
  operation.factor = comm->factors[operation.op];
  return ncclSuccess;
}

ncclResult_t Take(ncclComm* comm, Operation operation, ncclResult_t injected = ncclSuccess) {
  const Use use(comm);
  ncclGroupStart();
  const ncclResult_t result = injected != ncclSuccess ? injected : Check(comm, operation);
  if (group.result == ncclSuccess) group.result = result;
  group.comm = comm;
  group.operations.push_back(operation);
  if (!operation.is_p2p()) ++Nccl().collectives;
  const ncclResult_t ended = ncclGroupEnd();
  return result != ncclSuccess ? result : ended;
}

// Also waits until every graph that has captured it is destroyed, even after an abort.
void AwaitKernels(const ncclComm* comm) {
  while (!Passed(comm->last_kernel) || comm->graphs.use_count() != 1) {
    std::this_thread::sleep_for(100us);
  }
}

ncclResult_t Free(ncclComm* comm) {
  if (comm->users != 0) RuleBroken("no other thread is using a communicator that is freed");
  if (comm->job.joinable()) comm->job.join();
  AwaitKernels(comm);
  if (SelectedDevice() != comm->device) RuleBroken("ending a communicator starts no other device");
  DestroyEvent(comm->last_kernel);
  if (comm->last_captured != nullptr) cuEventDestroy(comm->last_captured);
  delete comm;
  --Nccl().communicators;
  return ncclSuccess;
}

ncclResult_t AtGroupEnd(std::function<ncclResult_t()> job) {
  ncclGroupStart();
  group.job = std::move(job);
  return ncclGroupEnd();
}

}  // namespace

NcclControls& plait::simulated::Nccl() {
  static NcclControls controls;
  return controls;
}

// For Python's tests: see pytorch/tests/gpus.py.
extern "C" [[gnu::visibility("default")]] void SimulatedHoldKernels(int holds) {
  Nccl().holds_kernels = holds != 0;
}

extern "C" [[gnu::visibility("default")]] void SimulatedCounts(int* counts) {
  std::ranges::copy(
      std::initializer_list<int>{Nccl().launches, Nccl().threads, Cuda().event_creations,
                                 Cuda().event_records, Cuda().stream_waits,
                                 Cuda().allocations + Cuda().frees, EventQueries()},
      counts);
}

// NOLINTBEGIN(readability-inconsistent-declaration-parameter-name)
ncclResult_t ncclGetVersion(int* version) {
  *version = Nccl().version;
  return ncclSuccess;
}

const char* ncclGetErrorString(ncclResult_t /*result*/) { return "simulated NCCL failed"; }
const char* ncclGetLastError(ncclComm_t /*comm*/) { return last_error; }

ncclResult_t ncclGetUniqueId(ncclUniqueId* id) {
  std::random_device random;
  // Only files join ranks in different network namespaces.
  const char* const directory = std::getenv("SIMULATED_NCCL_DIRECTORY");
  *id = {};
  std::ranges::copy(std::string(directory != nullptr ? directory : "plait") + "/simulated-nccl-" +
                        std::to_string(random()) + std::to_string(random()) + "-",
                    id->internal);
  return ncclSuccess;
}

ncclResult_t ncclCommInitRankConfig(ncclComm_t* made, int size, ncclUniqueId id, int rank,
                                    ncclConfig_t* config) {
  auto* const comm = *made =
      new ncclComm(id.internal, rank, size, config == nullptr || config->blocking != 0);
  ++Nccl().communicators;
  return AtGroupEnd([comm] { return RunJob(comm, [comm] { return Initialize(comm); }); });
}

ncclResult_t ncclCommGetAsyncError(ncclComm_t comm, ncclResult_t* state) {
  const Use use(comm);
  *state = comm->state;
  return ncclSuccess;
}

ncclResult_t ncclCommFinalize(ncclComm_t comm) {
  const Use use(comm);
  if (comm->state != ncclSuccess || std::exchange(comm->finalized, true)) {
    return Refuse(ncclInvalidArgument, "the communicator is not ready to be finalized");
  }
  return RunJob(comm, [comm] {
    AwaitKernels(comm);
    return ncclSuccess;
  });
}

ncclResult_t ncclCommDestroy(ncclComm_t comm) {
  if (!comm->finalized || comm->state != ncclSuccess) RuleBroken("finalize, then destroy");
  while (Nccl().holds_destruction) std::this_thread::sleep_for(1ms);
  return Free(comm);
}

// It sets the flags that calls and kernels poll, and frees the communicator when the group ends.
ncclResult_t ncclCommAbort(ncclComm_t comm) {
  ++Nccl().aborts;
  comm->wires.Abort();
  comm->connections.bootstrap().Abort();
  return AtGroupEnd([comm] { return Free(comm); });
}

ncclResult_t ncclGroupStart() {
  ++group.depth;
  return ncclSuccess;
}

ncclResult_t ncclGroupEnd() {
  if (group.depth == 0) return Refuse(ncclInvalidUsage, "no group is open");
  if (--group.depth > 0) return ncclSuccess;
  Group ended = std::exchange(group, {});
  if (ended.job) return ended.job();
  if (ended.result != ncclSuccess || ended.comm == nullptr) return ended.result;
  return RunJob(ended.comm, [ended] { return LaunchGroup(ended.comm, ended.operations); });
}

ncclResult_t ncclRedOpCreatePreMulSum(ncclRedOp_t* op, void* scalar, ncclDataType_t type,
                                      ncclScalarResidence_t residence, ncclComm_t comm) {
  const Use use(comm);
  if (residence != ncclScalarHostImmediate) RuleBroken("a factor is on the host");
  if (comm->state != ncclSuccess) return Refuse(ncclInvalidArgument, "it is not ready");
  *op = static_cast<ncclRedOp_t>(comm->next_reduction++);
  std::memcpy(&comm->factors[*op], scalar, SizeOf(type));
  return ncclSuccess;
}

ncclResult_t ncclRedOpDestroy(ncclRedOp_t op, ncclComm_t comm) {
  const Use use(comm);
  if (comm->factors.erase(op) == 0) RuleBroken("a reduction is destroyed once");
  return ncclSuccess;
}

ncclResult_t ncclSend(const void* input, size_t count, ncclDataType_t type, int peer,
                      ncclComm_t comm, cudaStream_t stream) {
  return Take(comm, {Kind::kSend, input, nullptr, count, type, peer, stream});
}

ncclResult_t ncclRecv(void* output, size_t count, ncclDataType_t type, int peer, ncclComm_t comm,
                      cudaStream_t stream) {
  return Take(comm, {Kind::kRecv, nullptr, output, count, type, peer, stream},
              Nccl().receive_result);
}

ncclResult_t ncclBroadcast(const void* input, void* output, size_t count, ncclDataType_t type,
                           int root, ncclComm_t comm, cudaStream_t stream) {
  return Take(comm, {Kind::kBroadcast, input, output, count, type, root, stream});
}

ncclResult_t ncclAllGather(const void* input, void* output, size_t count, ncclDataType_t type,
                           ncclComm_t comm, cudaStream_t stream) {
  return Take(comm, {Kind::kAllGather, input, output, count, type, 0, stream});
}

ncclResult_t ncclReduce(const void* input, void* output, size_t count, ncclDataType_t type,
                        ncclRedOp_t op, int root, ncclComm_t comm, cudaStream_t stream) {
  return Take(comm, {Kind::kReduce, input, output, count, type, root, stream, op});
}

ncclResult_t ncclReduceScatter(const void* input, void* output, size_t count, ncclDataType_t type,
                               ncclRedOp_t op, ncclComm_t comm, cudaStream_t stream) {
  return Take(comm, {Kind::kReduceScatter, input, output, count, type, 0, stream, op});
}

ncclResult_t ncclAllReduce(const void* input, void* output, size_t count, ncclDataType_t type,
                           ncclRedOp_t op, ncclComm_t comm, cudaStream_t stream) {
  return Take(comm, {Kind::kAllReduce, input, output, count, type, 0, stream, op});
}

#ifndef SIMULATE_OLD_NCCL
extern "C" {
[[gnu::visibility("default")]] ncclResult_t ncclAlltoAll(const void* input, void* output,
                                                         size_t count, ncclDataType_t type,
                                                         ncclComm_t comm, cudaStream_t stream) {
  return Take(comm, {Kind::kAlltoAll, input, output, count, type, 0, stream});
}

[[gnu::visibility("default")]] ncclResult_t ncclGather(const void* input, void* output,
                                                       size_t count, ncclDataType_t type, int root,
                                                       ncclComm_t comm, cudaStream_t stream) {
  return Take(comm, {Kind::kGather, input, output, count, type, root, stream});
}

[[gnu::visibility("default")]] ncclResult_t ncclScatter(const void* input, void* output,
                                                        size_t count, ncclDataType_t type, int root,
                                                        ncclComm_t comm, cudaStream_t stream) {
  return Take(comm, {Kind::kScatter, input, output, count, type, root, stream});
}
}
#endif
// NOLINTEND(readability-inconsistent-declaration-parameter-name)

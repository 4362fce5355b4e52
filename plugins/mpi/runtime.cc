#include "plugins/mpi/runtime.h"

#include <unistd.h>

#include <algorithm>
#include <chrono>
#include <cstdio>
#include <future>
#include <thread>

#include "plait/error.hpp"
#include "plugins/boundary/host.h"
#include "plugins/boundary/threads.h"
#include "plugins/mpi/private_job.h"
#include "plugins/mpi/process_state.h"

namespace plait::mpi {
namespace {

using namespace plait::plugin;

constexpr std::chrono::seconds kFinalizeTimeout(5);

// A launcher counts an exit without MPI_Finalize as a failure.
void FinalizeAtExit() {
  static const pid_t owner = getpid();
  std::atexit([] {
    int finalized = 0;
    MPI_Finalized(&finalized);
    if (finalized || getpid() != owner) return;
    try {
      RunDetached([] { MPI_Finalize(); }).wait_for(kFinalizeTimeout);
    } catch (const std::exception& error) {
      std::fprintf(stderr, "plait: cannot finalize MPI: %s\n", error.what());
    }
  });
}

Engine* MakeEngine() {
  MPI_Comm communicator;
  MPI_Request request;
  CheckMpi(MPI_Comm_idup(MPI_COMM_WORLD, &communicator, &request), "MPI_Comm_idup");
  // MPI_Wait would spin for ever if a rank died now.
  for (int done = 0; !done; std::this_thread::sleep_for(kCheckPause)) {
    CheckMpi(MPI_Test(&request, &done, MPI_STATUS_IGNORE), "MPI_Comm_idup");
  }
  MPI_Comm_set_errhandler(communicator, MPI_ERRORS_RETURN);
  auto* engine = new Engine(communicator);
  // MPI_Finalize begins by deleting this attribute, whoever calls it.
  const auto stop = [](MPI_Comm, int, void* value, void*) -> int {
    static_cast<Engine*>(value)->Stop();
    return MPI_SUCCESS;
  };
  int key = 0;
  CheckMpi(MPI_Comm_create_keyval(MPI_COMM_NULL_COPY_FN, stop, &key, nullptr), "MPI keyval");
  CheckMpi(MPI_Comm_set_attr(MPI_COMM_SELF, key, engine), "MPI_Comm_set_attr");
  return engine;
}

bool MpiIsInitialized() {
  int initialized = 0;
  MPI_Initialized(&initialized);
  return initialized;
}

// The job is empty unless it is private.
Runtime StartRuntime(const PrivateJob& private_job) {
  Runtime runtime{};
  const ScopedVariables identity(private_job.variables);
  int level = 0;
  if (!MpiIsInitialized()) {
    const ScopedHandlers handlers;
    const ScopedVariables settings({{"OMPI_MCA_mpi_initial_errhandler", "mpi_errors_return"},
                                    {"OMPI_MCA_async_mpi_finalize", "1"},  // No barrier in it.
                                    {"OMPI_MCA_opal_signal", ""},
                                    // Open MPI would set these two itself, and leave them.
                                    {"HFI_NO_BACKTRACE", "1"},
                                    {"IPATH_NO_BACKTRACE", "1"}});
    CheckMpi(MPI_Init_thread(nullptr, nullptr, MPI_THREAD_MULTIPLE, &level), "MPI_Init_thread");
    if (private_job.directory.empty()) FinalizeAtExit();
  }
  int finalized = 0;
  MPI_Finalized(&finalized);
  if (finalized) throw Error(PLAIT_ERROR_UNAVAILABLE, "MPI has been finalized");
  MPI_Query_thread(&level);
  if (level != MPI_THREAD_MULTIPLE) {
    throw Error(PLAIT_ERROR_UNAVAILABLE, "MPI must be initialized with MPI_THREAD_MULTIPLE");
  }
  if (const char* job = getenv("PMIX_NAMESPACE")) {
    std::snprintf(runtime.identity.job.data(), runtime.identity.job.size(), "%s", job);
  }
  MPI_Comm_rank(MPI_COMM_WORLD, &runtime.identity.rank);
  runtime.engine = MakeEngine();
  // Every rank has started by now, so the directory can go. The supervisor may never remove it:
  // some launchers kill mpirun along with the ranks.
  std::error_code removed_by_another_rank;
  std::filesystem::remove_all(private_job.directory, removed_by_another_rank);
  return runtime;
}

// The right to start MPI in this process. A group must hold it on all of its ranks before it makes
// a private job, or groups that open at once would pull those ranks into different jobs.
class Claim {
 public:
  // The holder is a group's number, or one of these.
  static constexpr int64_t kNobody = 0, kStarted = -1;

  explicit Claim(int64_t group) : group_(group) {}
  Claim(const Claim&) = delete;
  ~Claim() { Yield(); }

  // These two return the holder.
  int64_t Take(bool force_private) const {
    const MutexLock lock(state_.mutex);
    if (state_.holder != kNobody) return state_.holder;
    state_.holder = group_;
    if (MpiIsInitialized() || (!force_private && getenv("PMIX_NAMESPACE"))) StartLocked({});
    return state_.holder;
  }
  int64_t Yield() const {
    const MutexLock lock(state_.mutex);
    if (state_.holder == group_) state_.holder = kNobody;
    return state_.holder;
  }
  void Start(const PrivateJob& private_job) const {
    const MutexLock lock(state_.mutex);
    StartLocked(private_job);
  }
  // Valid once the holder is kStarted.
  std::shared_future<Runtime> runtime() const {
    const MutexLock lock(state_.mutex);
    return state_.runtime;
  }

 private:
  struct State {
    Mutex mutex;
    int64_t holder PLAIT_GUARDED_BY(mutex) = kNobody;
    std::shared_future<Runtime> runtime PLAIT_GUARDED_BY(mutex);
  };

  void StartLocked(const PrivateJob& private_job) const PLAIT_REQUIRES(state_.mutex) {
    state_.runtime = RunDetached([private_job] { return StartRuntime(private_job); });
    state_.holder = kStarted;
  }

  static State& Shared() {
    static State& state = *new State;  // A group may be opening while the process exits.
    return state;
  }

  State& state_ = Shared();
  int64_t group_;
};

// Of groups that contend, the one with the lowest number keeps its claims, so one always wins.
void EnsureStarted(const plait_setup& setup, const Claim& claim, int64_t group, bool force) {
  for (bool outranked = false;; std::this_thread::sleep_for(kCheckPause)) {
    const auto holders = AllgatherStructs(setup, outranked ? claim.Yield() : claim.Take(force));
    const int started = std::ranges::count(holders, Claim::kStarted);
    const int held = std::ranges::count(holders, group);
    if (started == setup.size) return;
    if (held == setup.size) return claim.Start(JoinPrivateJob(setup));
    if (started + held == setup.size) {
      throw Error(PLAIT_ERROR_UNAVAILABLE,
                  "some ranks are in an MPI job that the rest cannot join");
    }
    outranked =
        std::ranges::any_of(holders, [&](int64_t each) { return 0 < each && each < group; });
    CheckHost(setup.check(&setup));
  }
}

}  // namespace

Runtime AwaitRuntime(const plait_setup& setup, int64_t group, bool force_private) {
  const Claim claim(group);
  EnsureStarted(setup, claim, group, force_private);
  const std::shared_future<Runtime> runtime = claim.runtime();
  while (runtime.wait_for(kCheckPause) != std::future_status::ready) CheckHost(setup.check(&setup));
  // A rank's death explains more than the failure that it causes in MPI.
  CheckHost(setup.check(&setup));
  return runtime.get();
}

}  // namespace plait::mpi

#include <cstdlib>

#include "testing/faults/fault.h"
#include "testing/plugins/load_shm.h"

namespace plait::faults {
namespace {

Fault chosen{};

Job*& JobOf(const plait_task* given) { return *static_cast<Job**>(given->scratch); }

void OnComplete(const plait_task* task, const plait_outcome* given) {
  auto* const job = const_cast<Job*>(static_cast<const Job*>(task));
  plait_outcome outcome{sizeof(plait_outcome), PLAIT_OK, job->peer, 0, job->bytes()};
  if (given != nullptr) outcome = *given;
  if (chosen.after != nullptr && outcome.status == PLAIT_OK) chosen.after(*job, outcome);
  job->HandBack(&outcome);
  --job->group->tasks;
  delete job;
}

plait_reduce_kernel FindKernel(plait_type type, plait_reduction reduction) {
  const plait_reduce_kernel own =
      chosen.kernel != nullptr ? chosen.kernel(type, reduction) : nullptr;
  return own != nullptr ? own : host->reduce_kernel(type, reduction);
}

const plait_plugin* LoadShm() {
  static plait_host inner = *host;
  inner.complete = OnComplete;
  inner.reduce_kernel = FindKernel;
  return testing::LoadShm(&inner);
}

// With no fault, or with one that is known.
bool Choose(std::string_view name) {
  for (const auto family : {ArithmeticFaults, CollectiveFaults, CornerFaults, P2pFaults,
                            LifeCycleFaults, AgeFaults, ProcessFaults}) {
    for (const Fault& fault : family()) {
      if (fault.name == name) chosen = fault;
    }
  }
  return chosen.name == name;
}

const plait_plugin* MakeTable() {
  const char* const name = std::getenv("FAULT");
  if (Choose(name != nullptr ? name : "")) shm = LoadShm();
  if (shm == nullptr) {
    host->fail(PLAIT_ERROR_UNAVAILABLE, "there is no such fault, or no shm beside the core");
    return nullptr;
  }
  static plait_plugin plugin = *shm;
  plugin.name = "buggy";
  plugin.open = Open;
  plugin.post = Post;
  plugin.close = [](plait_transport* self) {
    shm->close(self->inner);
    delete self;
  };
  plugin.progress = [](plait_transport* self) { return shm->progress(self->inner); };
  plugin.abort = [](plait_transport* self) { shm->abort(self->inner); };
  plugin.arm = [](plait_transport* self) { return shm->arm(self->inner); };
  plugin.supports = [](plait_transport* /*self*/, const plait_task* task) {
    return shm->supports(nullptr, task);
  };
  plugin.cancel = [](plait_transport* self, const plait_task* task) {
    if (JobOf(task) != nullptr) shm->cancel(self->inner, JobOf(task));
  };
  plugin.fail_peer = [](plait_transport* self, int32_t peer) { shm->fail_peer(self->inner, peer); };
  if (chosen.table != nullptr) chosen.table(plugin);
  return &plugin;
}

}  // namespace

void Job::HandBack(const plait_outcome* outcome) {
  if (given != nullptr) host->complete(given, outcome);
  given = nullptr;
}

plait_status Open(const plait_setup* setup, plait_transport** transport) {
  if (world_rank < 0) world_rank = setup->rank;
  plait_transport* inner = nullptr;
  const plait_status status = shm->open(setup, &inner);
  if (status == PLAIT_OK) *transport = new plait_transport{inner, setup->rank, setup->size};
  return status;
}

void Post(plait_transport* self, const plait_task* const* tasks, uint64_t count) {
  std::vector<const plait_task*> jobs;
  for (const plait_task* task : std::span(tasks, count)) {
    auto* const job = JobOf(task) = new Job{*task, task, self};
    job->scratch = job->space.data();
    if (chosen.before != nullptr) chosen.before(*job);
    if (!job->dropped) {
      jobs.push_back(job);
      ++self->tasks;
      continue;
    }
    if (job->given != nullptr) JobOf(task) = nullptr;
    delete job;
  }
  shm->post(self->inner, jobs.data(), jobs.size());
}

}  // namespace plait::faults

const plait_plugin* plait_plugin_entry(const plait_host* host) {
  plait::faults::host = host;
  return plait::faults::MakeTable();
}

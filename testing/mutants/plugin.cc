// The backend `mutant`: shm, with the fault that the environment chooses.
//
//   MUTANT=NAME             injects that mutant's fault; without it there is none
//   MUTANTS=NAME,NAME,...   only observes those mutants' triggers
//   MUTANT_LOG=PATH         records where they fire; see observer.h
#include <cstdlib>
#include <memory>
#include <sstream>
#include <utility>

#include "testing/mutants/observer.h"
#include "testing/plugins/load_shm.h"

struct plait_transport : plait::mutants::GroupState {};

namespace plait::mutants {
namespace {

const plait_host* host;
const plait_shared_heap* heap;
const plait_plugin* shm;
// These two are never freed, since groups may be closed after static destructors.
Observer* observer;
const Mutant* injected;  // Or null.
std::atomic<uint64_t> groups_opened = 0;

Job*& JobOf(const plait_task* given) { return *static_cast<Job**>(given->scratch); }

void OnComplete(const plait_task* task, const plait_outcome* given) {
  auto* const job = const_cast<Job*>(static_cast<const Job*>(task));
  if (std::exchange(job->recalled, false)) return;
  const std::unique_ptr<Job> owner(job);
  --job->group.pending[job->kind];
  if (job->group.last_receive == job) job->group.last_receive = nullptr;
  plait_outcome outcome{sizeof(plait_outcome), PLAIT_OK, job->peer, 0, job->call.bytes()};
  if (given != nullptr) outcome = *given;
  if (outcome.status == PLAIT_OK) {
    if (job->kind == PLAIT_RECV) job->received = outcome.bytes;
    observer->OnSuccess(*job);
    if (job->fires && injected->effect->after != nullptr) {
      injected->effect->after(*job, outcome);
    } else if (injected != nullptr && injected->effect->after_every != nullptr) {
      injected->effect->after_every(*job);
    }
  }
  if (job->given != nullptr) host->complete(job->given, &outcome);
}

void PostOne(plait_transport& self, const plait_task* job) { shm->post(self.inner, &job, 1); }

bool PostDeferred(plait_transport& self) {
  if (self.deferred.empty()) return false;
  for (const plait_task* job : std::exchange(self.deferred, {})) PostOne(self, job);
  return true;
}

// shm gives a receive back only if no message has matched it.
void PostAheadOf(plait_transport& self, Job* job, Job* previous) {
  previous->recalled = true;
  shm->cancel(self.inner, previous);
  const bool given_back = !std::exchange(previous->recalled, false);
  PostOne(self, job);
  if (given_back) PostOne(self, previous);
}

void Start(plait_transport& self, const plait_task& task) {
  Job* const job = JobOf(&task) = new Job(task, self);
  Admit(*job, *heap);
  observer->OnPost(*job);
  job->fires = injected != nullptr && injected->Fires(job->call);
  if (job->fires) {
    job->salt = injected->id + job->call.number;
    if (injected->effect->before != nullptr) injected->effect->before(*job);
  }
  Job* const previous = task.kind == PLAIT_RECV ? std::exchange(self.last_receive, job) : nullptr;
  if (job->completes_early) {
    self.deferred.push_back(job);
    host->complete(std::exchange(job->given, nullptr), nullptr);
    return;
  }
  PostDeferred(self);
  job->overtakes ? PostAheadOf(self, job, previous) : PostOne(self, job);
}

// shm is tagged, so the tasks of a batch need not reach it together.
void Post(plait_transport* self, const plait_task* const* tasks, uint64_t count) {
  if (std::byte* target = std::exchange(self->late_target, nullptr)) *target = self->late_value;
  for (const plait_task* task : std::span(tasks, count)) Start(*self, *task);
}

plait_status Open(const plait_setup* setup, plait_transport** transport) {
  observer->OnOpen(setup->size);
  plait_transport* inner = nullptr;
  const plait_status status = shm->open(setup, &inner);
  if (status != PLAIT_OK) return status;
  *transport = new plait_transport{{inner, setup->rank, setup->size, ++groups_opened}};
  return PLAIT_OK;
}

void Close(plait_transport* self) {
  PostDeferred(*self);
  shm->close(self->inner);
  delete self;
}

const plait_plugin* LoadShm() {
  static plait_host inner = *host;
  inner.complete = OnComplete;
  return testing::LoadShm(&inner);
}

std::string Variable(const char* name, const char* otherwise = "") {
  const char* const value = std::getenv(name);
  return value != nullptr ? value : otherwise;
}

// False if a name is no mutant's.
bool ChooseMutants() {
  const bool injects = !Variable("MUTANT").empty();
  std::vector<Mutant> mutants;
  std::istringstream names(Variable(injects ? "MUTANT" : "MUTANTS"));
  for (std::string name; std::getline(names, name, ',');) {
    std::optional<Mutant> mutant = FindMutant(name);
    if (!mutant) return false;
    mutants.push_back(std::move(*mutant));
  }
  if (injects) injected = new Mutant(mutants.front());
  observer =
      new Observer(std::move(mutants), Variable("MUTANT_LOG"), Variable("PLAIT_CONFORM_TEST", "-"));
  return true;
}

const plait_plugin* Refuse(const char* why) {
  host->fail(PLAIT_ERROR_UNAVAILABLE, why);
  return nullptr;
}

const plait_plugin* MakeTable() {
  if (!ChooseMutants()) return Refuse("MUTANT or MUTANTS has a name that is no mutant's");
  heap = static_cast<const plait_shared_heap*>(host->extension(PLAIT_SHARED_HEAP_EXTENSION));
  shm = LoadShm();
  if (shm == nullptr) return Refuse("there is no shm beside the core");
  static plait_plugin plugin = *shm;
  plugin.name = "mutant";
  if (injected != nullptr && injected->effect->needs_idle_progress) {
    plugin.needs |= PLAIT_NEEDS_IDLE_PROGRESS;
  }
  plugin.open = Open;
  plugin.close = Close;
  plugin.post = Post;
  plugin.progress = [](plait_transport* self) {
    return PostDeferred(*self) ? 1 : shm->progress(self->inner);
  };
  plugin.abort = [](plait_transport* self) { shm->abort(self->inner); };
  plugin.arm = [](plait_transport* self) {
    return self->deferred.empty() ? shm->arm(self->inner) : -1;
  };
  plugin.supports = [](plait_transport* self, const plait_task* task) {
    return shm->supports(self != nullptr ? self->inner : nullptr, task);
  };
  plugin.cancel = [](plait_transport* self, const plait_task* task) {
    shm->cancel(self->inner, JobOf(task));
  };
  plugin.fail_peer = [](plait_transport* self, int32_t peer) { shm->fail_peer(self->inner, peer); };
  return &plugin;
}

}  // namespace
}  // namespace plait::mutants

const plait_plugin* plait_plugin_entry(const plait_host* host) {
  plait::mutants::host = host;
  return plait::mutants::MakeTable();
}

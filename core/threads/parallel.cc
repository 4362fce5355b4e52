#include "core/threads/parallel.h"

#include <sched.h>

#include <algorithm>
#include <array>
#include <atomic>
#include <cfenv>
#include <mutex>
#include <thread>

#include "core/os/per_process.h"
#include "core/os/process.h"
#include "core/settings/settings.h"
#include "core/threads/cpu_share.h"

namespace plait::core {
namespace {

std::atomic<const plait_thread_pool*> application_pool = nullptr;

struct Job {
  static void RunPart(void* job, uint32_t index) {
    const Job& self = *static_cast<const Job*>(job);
    std::fenv_t own;
    std::fegetenv(&own);
    std::fesetenv(&self.mode);
    self.work(self.argument, index);
    std::fesetenv(&own);
  }

  void (*work)(void* argument, uint32_t index);
  void* argument;
  std::fenv_t mode;
};

// Linux likes to wake a thread on its waker's processor, and can leave both there for long.
void LeaveProcessor(int cpu) {
  cpu_set_t allowed;
  if (sched_getcpu() != cpu || sched_getaffinity(0, sizeof(allowed), &allowed) != 0) return;
  cpu_set_t others = allowed;
  CPU_CLR(cpu, &others);
  if (sched_setaffinity(0, sizeof(others), &others) == 0) {
    sched_setaffinity(0, sizeof(allowed), &allowed);
  }
}

// They start when first needed, and then last as long as the process. A worker keeps to one index,
// whose buffers are then in its cache. The caller takes any part that its worker is late for.
class Workers {
 public:
  void Run(uint32_t count, Job& job) {
    const std::unique_lock one_job(mutex_, std::try_to_lock);
    const uint32_t helped = one_job ? Hire(count - 1) : 0;
    if (one_job) callers_cpu_ = sched_getcpu();
    for (uint32_t i = 0; i < helped; ++i) {
      workers_[i].job = &job;
      workers_[i].state = kOffered;
      workers_[i].state.notify_all();
    }
    Job::RunPart(&job, 0);
    for (uint32_t index = helped + 1; index < count; ++index) Job::RunPart(&job, index);
    for (uint32_t i = 0; i < helped; ++i) TryPart(i);
    for (uint32_t i = 0; i < helped; ++i) AwaitChange(workers_[i].state, kTaken);
  }

 private:
  enum State : uint8_t { kIdle, kOffered, kTaken };
  struct alignas(128) Worker {
    std::atomic<int> state = kIdle;
    Job* job = nullptr;
  };

  static void AwaitChange(const std::atomic<int>& state, State from) {
    const Time end = Clock::now() + kWorkerSpin;
    while (state == from && Clock::now() < end) std::this_thread::yield();
    state.wait(from);
  }

  void TryPart(uint32_t number) {
    Worker& worker = workers_[number];
    if (int offered = kOffered; !worker.state.compare_exchange_strong(offered, kTaken)) return;
    Job::RunPart(worker.job, number + 1);
    worker.state = kIdle;
    worker.state.notify_all();
  }

  // Returns how many of those there are.
  uint32_t Hire(uint32_t wanted) try {
    for (; started_ < std::min<size_t>(wanted, workers_.size()); ++started_) {
      StartThread("plait-worker", [this, number = started_] {
        for (;; TryPart(number)) {
          AwaitChange(workers_[number].state, kIdle);
          LeaveProcessor(callers_cpu_);
          workers_[number].state.wait(kTaken);
        }
      }).detach();
    }
    return std::min(wanted, started_);
  } catch (const std::exception&) {
    return started_;  // The caller does the rest.
  }

  std::mutex mutex_;  // Held for a whole job. It guards `started_`.
  uint32_t started_ = 0;
  std::atomic<int> callers_cpu_ = -1;
  std::array<Worker, kMaxThreads - 1> workers_;
};

}  // namespace

void SetThreadPool(const plait_thread_pool* pool) { application_pool = pool; }

uint32_t UsableThreads(uint32_t wanted) {
  if (IsOwnThread()) return 1;
  const plait_thread_pool* const pool = application_pool;
  const CpuShare& share = CpuShare::Get();
  double usable = wanted != 0       ? wanted
                  : pool != nullptr ? share.processors_for_pool()
                                    : share.processors();
  if (pool != nullptr) usable = std::min<double>(usable, pool->size(pool->context));
  return static_cast<uint32_t>(std::clamp<double>(usable, 1, kMaxThreads));
}

void RunInParallel(uint32_t count, void (*work)(void* argument, uint32_t index), void* argument) {
  Job job{work, argument};
  std::fegetenv(&job.mode);
  if (const plait_thread_pool* const pool = application_pool) {
    pool->run(pool->context, count, Job::RunPart, &job);
  } else {
    PerProcess<Workers>().Run(count, job);
  }
}

}  // namespace plait::core

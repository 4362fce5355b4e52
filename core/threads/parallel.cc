#include "core/threads/parallel.h"

#include <sched.h>

#include <algorithm>
#include <array>
#include <atomic>
#include <cfenv>
#include <condition_variable>
#include <mutex>
#include <span>
#include <thread>

#include "core/abi/guard.h"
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

template <typename Condition>
bool SpinUntil(Condition condition) {
  for (const Time end = Clock::now() + kWorkerSpin; !condition(); std::this_thread::yield()) {
    if (Clock::now() >= end) return false;
  }
  return true;
}

// They start when needed, and end when they have long been idle. A worker keeps to one index, whose
// buffers are then in its cache. The caller takes any part that its worker is late for.
class Workers {
 public:
  void Run(uint32_t count, Job& job) {
    const std::unique_lock one_job(mutex_, std::try_to_lock);
    const uint32_t helped = one_job ? std::min<size_t>(count - 1, workers_.size()) : 0;
    for (uint32_t number = 0; number < helped; ++number) Offer(number, job);
    Job::RunPart(&job, 0);
    for (uint32_t index = helped + 1; index < count; ++index) Job::RunPart(&job, index);
    for (uint32_t number = 0; number < helped; ++number) TryPart(number);
    for (const Worker& worker : std::span(workers_).first(helped)) {
      if (!SpinUntil([&] { return worker.state == kIdle; })) worker.state.wait(kTaken);
    }
  }

 private:
  enum State : uint8_t { kIdle, kOffered, kTaken };
  struct alignas(128) Worker {
    std::atomic<int> state = kIdle;
    Job* job = nullptr;
    std::atomic<int> callers_cpu = -1;
    std::mutex mutex;  // Guards `running`.
    std::condition_variable offered;
    bool running = false;
  };

  void Offer(uint32_t number, Job& job) {
    Worker& worker = workers_[number];
    worker.job = &job;
    worker.callers_cpu = sched_getcpu();
    worker.state = kOffered;
    const std::scoped_lock lock(worker.mutex);
    worker.offered.notify_one();
    if (worker.running) return;
    // If no thread can be started, the caller does this part too.
    worker.running = Guard([&] {
                       StartThread("plait-worker", [this, number] { Serve(number); }).detach();
                     }) == PLAIT_OK;
  }

  void Serve(uint32_t number) {
    Worker& worker = workers_[number];
    const auto is_offered = [&] { return worker.state == kOffered; };
    for (;; TryPart(number)) {
      if (!SpinUntil(is_offered)) {
        std::unique_lock lock(worker.mutex);
        // A wake-up whose part the caller took also shows that it is still wanted.
        worker.running =
            is_offered() ||
            worker.offered.wait_for(lock, kWorkerLifetime) == std::cv_status::no_timeout ||
            is_offered();
        if (!worker.running) return;
      }
      LeaveProcessor(worker.callers_cpu);
    }
  }

  void TryPart(uint32_t number) {
    Worker& worker = workers_[number];
    if (int offered = kOffered; !worker.state.compare_exchange_strong(offered, kTaken)) return;
    Job::RunPart(worker.job, number + 1);
    worker.state = kIdle;
    worker.state.notify_one();
  }

  std::mutex mutex_;  // Held for a whole job.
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

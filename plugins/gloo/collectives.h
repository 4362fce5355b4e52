// Gloo's own collectives. They block, so a thread runs them.
#pragma once

#include <atomic>
#include <optional>
#include <semaphore>
#include <thread>

#include "plugins/gloo/abortable.h"
#include "plugins/gloo/notifier.h"

namespace plait::gloo_plugin {

class Collectives {
 public:
  Collectives(Pairs& pairs, Notifier& notifier)
      : notifier_(notifier), context_(std::make_shared<AbortableContext>(pairs)) {}
  ~Collectives() { Stop(); }

  // Whether Gloo can run the task, whatever its size.
  static bool CanRun(const plait_task& task);

  void Start(const plait_task& task);
  bool running() const { return task_ != nullptr; }
  // Completes the task if it has succeeded. If it has failed, says how, and leaves it to Fail.
  const Interruption* Progress();
  // Ends the thread for good.
  void Stop();
  // Fails the running task. The pairs must be closed first, so that Gloo has let go of its buffers.
  void Fail(plait_status status, int peer, const char* why);

 private:
  void Serve();

  Notifier& notifier_;
  std::shared_ptr<AbortableContext> context_;
  const plait_task* task_ = nullptr;
  std::counting_semaphore<2> work_ready_{0};
  std::atomic<bool> stopping_ = false;
  std::optional<Interruption> interruption_;
  std::atomic<bool> finished_ = false;
  std::thread thread_;
};

}  // namespace plait::gloo_plugin

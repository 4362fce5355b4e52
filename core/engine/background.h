// The one thread that advances operations which nobody waits for.
#pragma once

#include <atomic>
#include <memory>
#include <mutex>
#include <optional>
#include <thread>
#include <vector>

#include "core/engine/engine.h"

namespace plait::core {

class Background {
 public:
  using Engines = std::vector<std::shared_ptr<Engine>>;

  // Starts the thread, or throws. For a call whose work might otherwise never advance.
  static void Require();
  // Makes sure that the engine's work goes on. Unless it is `urgent`, that may take a millisecond
  // to begin, which spares a system call on every post of a busy program.
  static void Attend(Engine& engine, bool urgent);
  // For every new engine, so that Attend never has to allocate. If it is `tended`, calls its Tend
  // until it closes.
  static void Welcome(Engine& engine, bool tended);
  // In the order of creation.
  static Engines LiveEngines();
  // Lets go of the engines that have closed, without waiting for the thread's next tick.
  static void DropClosed();
  // Lends the calling thread to every other such engine. Returns whether anything happened.
  static bool AdvanceOthers(const Engine& own, Time now);

 private:
  void Enlist(Engine& engine);
  void Start();
  // Also unlists the engines that have no work.
  Engines Unattended();
  void Serve();
  void Sleep(const Engines& engines, bool ticking);
  static void StopAtExit();

  std::mutex mutex_;
  std::vector<std::weak_ptr<Engine>> live_;
  Engines engines_;
  Engines tended_;
  std::atomic<size_t> engine_count_ = 0;
  std::atomic<bool> started_ = false;
  std::atomic<bool> called_ = false;
  std::atomic<bool> parked_ = false;
  std::atomic<bool> stopping_ = false;
  std::optional<Doorbell> bell_;
  std::thread thread_;
};

}  // namespace plait::core

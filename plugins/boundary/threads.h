// Keeps a plugin's threads, and its library's writes, from the application's signals.
#pragma once

#include <pthread.h>

#include <csignal>
#include <ctime>
#include <future>
#include <thread>
#include <utility>

namespace plait::plugin {

// For the application's threads: blocks the signal, and swallows any that this scope raised.
class WithoutSigpipe {
 public:
  WithoutSigpipe() {
    sigemptyset(&sigpipe_);
    sigaddset(&sigpipe_, SIGPIPE);
    pthread_sigmask(SIG_BLOCK, &sigpipe_, &before_);
  }
  WithoutSigpipe(const WithoutSigpipe&) = delete;
  WithoutSigpipe& operator=(const WithoutSigpipe&) = delete;
  ~WithoutSigpipe() {
    if (sigismember(&before_, SIGPIPE) != 0) return;
    const timespec at_once{};
    sigtimedwait(&sigpipe_, nullptr, &at_once);
    pthread_sigmask(SIG_SETMASK, &before_, nullptr);
  }

 private:
  sigset_t sigpipe_;
  sigset_t before_;
};

// Threads that start in this scope block every signal, for life.
class WithoutSignals {
 public:
  WithoutSignals() {
    sigset_t all;
    sigfillset(&all);
    pthread_sigmask(SIG_BLOCK, &all, &before_);
  }
  WithoutSignals(const WithoutSignals&) = delete;
  WithoutSignals& operator=(const WithoutSignals&) = delete;
  ~WithoutSignals() { pthread_sigmask(SIG_SETMASK, &before_, nullptr); }

 private:
  sigset_t before_;
};

// Keeps a thread from preempting others when it wakes. A library's thread may spin on a lock, as
// Gloo's does, and if the lock's holder was preempted, the spin lasts a whole time slice.
inline void StopPreempting(pthread_t thread) {
  const sched_param none{};
  pthread_setschedparam(thread, SCHED_BATCH, &none);
}

template <typename Body>
std::thread StartThread(const char* name, Body body) {
  const WithoutSignals without_signals;
  std::thread thread(std::move(body));
  pthread_setname_np(thread.native_handle(), name);
  StopPreempting(thread.native_handle());
  return thread;
}

// Runs what cannot be interrupted on a thread that can be abandoned. That thread, and those that a
// library starts from it, take none of the application's signals.
template <typename Body>
auto RunDetached(Body body) {
  std::packaged_task<decltype(body())()> task(std::move(body));
  auto result = task.get_future();
  const WithoutSignals without_signals;
  std::thread(std::move(task)).detach();
  return result;
}

}  // namespace plait::plugin

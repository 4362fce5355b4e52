#include "testing/conformance/process/application.h"

#include <linux/mempolicy.h>
#include <sched.h>
#include <sys/mman.h>
#include <sys/prctl.h>
#include <sys/resource.h>
#include <sys/stat.h>
#include <sys/syscall.h>
#include <sys/time.h>
#include <sys/wait.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <clocale>
#include <csignal>
#include <cstdlib>

#include "testing/conformance/process/facts.h"
#include "testing/conformance/process/thread_state.h"

namespace plait::conformance {
namespace {

// A handler that lets the signal end the process, as a crash reporter's does.
void PassSignalOn(int signal, siginfo_t* /*info*/, void* /*context*/) {
  if (signal == SIGCHLD || signal == SIGWINCH || signal == SIGURG) return;
  std::signal(signal, SIG_DFL);
  std::raise(signal);
}

void AdoptUnusualSignals() {
  struct sigaction action{};
  action.sa_sigaction = PassSignalOn;
  action.sa_flags = SA_SIGINFO | SA_ONSTACK;
  sigaddset(&action.sa_mask, SIGUSR2);
  constexpr std::array kJobControl{SIGCONT, SIGTSTP, SIGTTIN, SIGTTOU};
  for (int signal = 1; signal <= SIGRTMAX; ++signal) {
    if (std::ranges::count(kJobControl, signal) == 0) sigaction(signal, &action, nullptr);
  }
  // A library that blocks SIGPIPE around its writes must not consume or unblock this pending one.
  sigset_t blocked;
  sigemptyset(&blocked);
  for (const int signal : {SIGPIPE, SIGUSR1, SIGRTMIN + 3}) sigaddset(&blocked, signal);
  pthread_sigmask(SIG_BLOCK, &blocked, nullptr);
  std::raise(SIGPIPE);

  static std::array<char, 1 << 16> space;
  const stack_t own{.ss_sp = space.data(), .ss_size = space.size()};
  stack_t present{};
  sigaltstack(nullptr, &present);
  if (present.ss_flags == SS_DISABLE) sigaltstack(&own, nullptr);  // A sanitizer has its own.
  constexpr itimerval kDaily{{86400, 0}, {86400, 0}};
  for (const auto which : {ITIMER_REAL, ITIMER_VIRTUAL, ITIMER_PROF}) {
    setitimer(which, &kDaily, nullptr);
  }
}

void AdoptUnusualKernelSettings() {
  if (cpu_set_t cpus; sched_getaffinity(0, sizeof(cpus), &cpus) == 0 && CPU_COUNT(&cpus) > 1) {
    CPU_CLR(sched_getcpu(), &cpus);
    sched_setaffinity(0, sizeof(cpus), &cpus);
  }
  const sched_param no_priority{};
  sched_setscheduler(0, SCHED_BATCH, &no_priority);
  setpriority(PRIO_PROCESS, 0, getpriority(PRIO_PROCESS, 0) + 1);
  prctl(PR_SET_TIMERSLACK, 40'000);
  prctl(PR_SET_THP_DISABLE, 1, 0, 0, 0);
  syscall(SYS_set_mempolicy, MPOL_LOCAL, nullptr, 0);
  mlock(OwnPage(), 1);
  // So that raising a soft limit to the hard one is a change.
  for (const auto resource : {RLIMIT_CORE, RLIMIT_MEMLOCK, RLIMIT_NPROC}) {
    rlimit limit{};
    getrlimit(resource, &limit);
    if (limit.rlim_cur == limit.rlim_max && limit.rlim_cur > 1) --limit.rlim_cur;
    setrlimit(resource, &limit);
  }
  // A child whose status the application has yet to collect.
  const pid_t child = fork();
  if (child == 0) _exit(0);
  siginfo_t ended{};
  TEMP_FAILURE_RETRY(waitid(P_PID, child, &ended, WEXITED | WNOWAIT));
}

void AdoptUnusualLibrarySettings() {
  umask(S_IWGRP | S_IWOTH | S_IXOTH);
  std::setlocale(LC_CTYPE, "C.UTF-8");
  srandom(getpid());
  srand48(getpid());
}

}  // namespace

void AdoptUnusualSettings(int aspects) {
  if ((aspects & kKernelSettings) != 0) AdoptUnusualKernelSettings();
  if ((aspects & kSignals) != 0) AdoptUnusualSignals();
  if ((aspects & kLibrarySettings) != 0) AdoptUnusualLibrarySettings();
  if ((aspects & kFloatControl) != 0) SetUnusualFloatControl();
}

}  // namespace plait::conformance

// Bugs that leave the process, or the host, other than it was.
#include <fcntl.h>
#include <sys/mman.h>
#include <sys/prctl.h>
#include <sys/resource.h>
#include <sys/socket.h>
#include <sys/stat.h>
#include <sys/wait.h>
#include <unistd.h>

#include <cfenv>
#include <clocale>
#include <csignal>
#include <cstdio>
#include <cstdlib>
#include <thread>

#include "testing/faults/fault.h"

namespace plait::faults {
namespace {

template <auto kAct>
void OnLoad(plait_plugin& /*plugin*/) {
  kAct();
}

template <auto kAct>
void OnOpen(plait_plugin& plugin) {
  plugin.open = [](const plait_setup* setup, plait_transport** transport) {
    kAct();
    return Open(setup, transport);
  };
}

template <auto kAct>
void OnAbort(plait_plugin& plugin) {
  plugin.abort = [](plait_transport* self) {
    kAct();
    shm->abort(self->inner);
  };
}

template <auto kAct>
void OnClose(plait_plugin& plugin) {
  static const auto own_close = plugin.close;
  plugin.close = [](plait_transport* self) {
    own_close(self);
    kAct();
  };
}

void BlockSigpipe() {
  sigset_t signals;
  sigemptyset(&signals);
  sigaddset(&signals, SIGPIPE);
  pthread_sigmask(SIG_BLOCK, &signals, nullptr);
}

// signal() drops the flags of the handler that it puts back.
void RestoreWithSignal() { std::signal(SIGBUS, std::signal(SIGBUS, SIG_IGN)); }
void CancelAlarm() { alarm(0); }
void RoundToNearest() { std::fesetround(FE_TONEAREST); }

void RoundUpAfterLargeBfloat16(Job& job) {
  if (job.type == PLAIT_BFLOAT16 && job.kind == PLAIT_REDUCE && job.bytes() >= 65536) {
    std::fesetround(FE_UPWARD);
  }
}

void RoundUpOnTheProgressThread(Job& /*job*/, plait_outcome& /*outcome*/) {
  std::array<char, 16> name{};
  prctl(PR_GET_NAME, name.data());
  if (std::string_view(name.data()) == "plait-progress") std::fesetround(FE_UPWARD);
}

void ShortenTimerSlack() { prctl(PR_SET_TIMERSLACK, 1); }
void NameTheThread() { prctl(PR_SET_NAME, "worker"); }
void ReapAnyChild() { waitpid(-1, nullptr, WNOHANG); }

void LowerLockLimit() {
  rlimit limit{};
  getrlimit(RLIMIT_MEMLOCK, &limit);
  limit.rlim_cur /= 2;
  setrlimit(RLIMIT_MEMLOCK, &limit);
}

void SetVariable() { setenv("BUGGY_FORK_SAFE", "1", 1); }
void SeedRand() { std::srand(getpid() + 1); }
void ClearUmask() { umask(0); }
void ResetLocale() { std::setlocale(LC_ALL, "C"); }

void CloseDescriptorZero() { close(0); }
void PrintBanner() { std::puts("buggy 1.0"); }

// The second close comes a group later.
void CloseTwice() {
  static int last = -1;
  if (last >= 0) close(last);
  last = fcntl(STDERR_FILENO, F_DUPFD_CLOEXEC, 0);
  close(last);
}

void OpenInheritableSocket() {
  [[maybe_unused]] static const int kept = socket(AF_UNIX, SOCK_STREAM, 0);
}
void LeakThread() {
  std::thread([] { pause(); }).detach();
}

void LeakMapping() {
  [[maybe_unused]] const void* const lost =
      mmap(nullptr, 65536, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
}

void LeakOnAbort() { open("/dev/null", O_RDONLY | O_CLOEXEC); }

// It stays open, so that it is found where the kernel does not report who made it.
void LeaveFile() {
  std::string name = "buggy-XXXXXX";
  [[maybe_unused]] const int file = mkostemp(name.data(), O_CLOEXEC);
}

constexpr auto kProcessFaults = std::to_array<Fault>({
    {.name = "sigpipe_left_blocked", .table = OnOpen<BlockSigpipe>},
    {.name = "handler_loses_its_flags", .table = OnOpen<RestoreWithSignal>},
    {.name = "cancelled_alarm", .table = OnClose<CancelAlarm>},
    {.name = "default_rounding_on_load", .table = OnLoad<RoundToNearest>},
    {.name = "rounding_after_large_bfloat16", .before = RoundUpAfterLargeBfloat16},
    {.name = "rounding_on_the_progress_thread", .after = RoundUpOnTheProgressThread},
    {.name = "timer_slack", .table = OnOpen<ShortenTimerSlack>},
    {.name = "renamed_thread", .table = OnOpen<NameTheThread>},
    {.name = "reaped_child", .table = OnClose<ReapAnyChild>},
    {.name = "lowered_limit", .table = OnLoad<LowerLockLimit>},
    {.name = "set_variable", .table = OnLoad<SetVariable>},
    {.name = "seeded_rand", .table = OnOpen<SeedRand>},
    {.name = "cleared_umask", .table = OnOpen<ClearUmask>},
    {.name = "reset_locale", .table = OnOpen<ResetLocale>},
    {.name = "closed_descriptor_zero", .table = OnClose<CloseDescriptorZero>},
    {.name = "closed_twice", .table = OnClose<CloseTwice>},
    {.name = "banner", .table = OnLoad<PrintBanner>},
    {.name = "inheritable_socket", .table = OnOpen<OpenInheritableSocket>},
    {.name = "leaked_thread", .table = OnOpen<LeakThread>},
    {.name = "leaked_mapping", .table = OnOpen<LeakMapping>},
    {.name = "leak_on_abort", .table = OnAbort<LeakOnAbort>},
    {.name = "file_left", .table = OnOpen<LeaveFile>},
});

}  // namespace

std::span<const Fault> ProcessFaults() { return kProcessFaults; }

}  // namespace plait::faults

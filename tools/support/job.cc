#include "tools/support/job.h"

#include <fcntl.h>
#include <netinet/in.h>
#include <sched.h>
#include <sys/socket.h>
#include <sys/wait.h>
#include <unistd.h>

#include <algorithm>
#include <chrono>
#include <climits>
#include <csignal>
#include <cstdlib>
#include <cstring>
#include <memory>
#include <random>
#include <set>
#include <system_error>
#include <utility>

#include "tools/support/child.h"
#include "tools/support/labeler.h"
#include "tools/support/restarts.h"
#include "tools/support/signals.h"

namespace plait::tools {
namespace {

using namespace std::chrono_literals;
using Clock = std::chrono::steady_clock;

// After a rank fails, how long the others get to report it, and then to obey SIGTERM.
constexpr auto kReportGrace = 1s;
constexpr auto kTerminateGrace = 5s;
constexpr auto kOrphanGrace = 30s;

// The user's own lets another job merge with this one, or a process started by hand join it.
std::string JobSecret() {
  const char* const given = std::getenv("PLAIT_JOB_SECRET");
  const bool is_set = given != nullptr && given[std::strspn(given, " \t\r\n")] != '\0';
  return is_set ? given : MakeSecret();
}

class Job {
 public:
  explicit Job(const JobOptions& options) : options_(options) {
    AdoptOrphans();
    const std::string size = std::to_string(options.ranks);
    const std::vector<int> cpus = UsableCpus();
    Launch launch{options.command,
                  {{"WORLD_SIZE", size},
                   {"LOCAL_WORLD_SIZE", size},
                   {"MASTER_ADDR", "127.0.0.1"},
                   // Two ports, since PyTorch's store keeps the first.
                   {"MASTER_PORT", std::to_string(ReservePort())},
                   {"PLAIT_STORE_PORT", std::to_string(ReservePort())},
                   {"PLAIT_RUN_ID", MakeSecret()},
                   {"PLAIT_JOB_SECRET", JobSecret()},
                   {"PLAIT_RESTART_COUNT", "0"}}};
    if (options.restarts != 0) restarts_.emplace(options.ranks, options.restarts);
    // Set either way, so that a job inside another does not report to the outer launcher.
    launch.environment["PLAIT_LAUNCHER_PIPE"] = restarts_ ? restarts_->pipe() : "";
    for (int rank = 0; rank < options.ranks; ++rank) {
      launch.environment["RANK"] = launch.environment["LOCAL_RANK"] = std::to_string(rank);
      launch.keeps_input = rank == 0;
      if (options.pin) launch.cpu = cpus[rank % cpus.size()];
      ranks_.emplace_back(launch, options.label_output ? "[" + std::to_string(rank) + "] " : "");
    }
    signals_.StartWitness();
  }

  int Run() {
    // A signal that has ended the ranks may have set their children saving.
    while (AnyRankRuns() || signals_.AnyPending() || AnyOrphanMaySave()) {
      std::vector<pollfd> watched;
      for (const Rank& rank : ranks_) rank.child->Watch(watched);
      if (restarts_) restarts_->Watch(watched);
      Poll(watched);
      ExplainWaiting();
      for (int rank = 0; rank < options_.ranks; ++rank) Update(rank);
      if (restarts_) EndFutileReplacements();
    }
    KillOrphans();
    for (int rank = 0; rank < options_.ranks; ++rank) Update(rank);
    for (Rank& rank : ranks_) FinishLines(rank);
    if (restarts_ && exit_code_ == 0) exit_code_ = restarts_->UnrepairedFailure();
    return options_.keep_going && any_succeeded_ ? 0 : exit_code_;
  }

 private:
  struct Rank {
    Rank(const Launch& first, std::string label)
        : launch(first), child(std::make_unique<Child>(first)), labeler(std::move(label)) {}

    Launch launch;
    std::unique_ptr<Child> child;
    Labeler labeler;
    bool is_too_late = false;  // It is a replacement that the launcher has killed.
  };

  // A request that the job end.
  struct Interruption {
    Signals::Caught signal;
    Clock::time_point time;
  };

  bool AnyRankRuns() const {
    return std::ranges::any_of(ranks_, [](const Rank& rank) { return !rank.child->status(); });
  }

  bool IsRunningRank(pid_t pid) const {
    return std::ranges::any_of(ranks_, [&](const Rank& rank) {
      return rank.child->pid() == pid && !rank.child->status();
    });
  }

  // Waits briefly for any of `watched`, and does all that prints nothing.
  void Poll(std::vector<pollfd>& watched) {
    signals_.Watch(watched);
    poll(watched.data(), watched.size(), 100);
    ForwardSignals();
    ReapOrphans();
    InterruptOrphans();
    Escalate();
  }

  // In pieces that cannot block, so that signals work while the reader is paused.
  void Print(int stream, std::string_view text) {
    while (!text.empty()) {
      std::vector<pollfd> watched{{stream, POLLOUT, 0}};
      if (poll(watched.data(), 1, 0) <= 0) Poll(watched);
      if (watched[0].revents == 0 && !killed_) continue;
      if (watched[0].revents == 0) return;
      const ssize_t written = write(stream, text.data(), std::min<size_t>(text.size(), PIPE_BUF));
      // Nobody is reading the output any more.
      if (written < 0 && errno == EPIPE) {
        if (!terminate_at_) terminate_at_ = Clock::now();
        if (exit_code_ == 0) exit_code_ = 128 + SIGPIPE;
      }
      if (written < 0 && errno != EAGAIN) return;
      text.remove_prefix(std::max<ssize_t>(written, 0));
    }
  }

  void FinishLines(Rank& rank) {
    for (const int stream : {STDOUT_FILENO, STDERR_FILENO}) {
      Print(stream, rank.labeler.Finish(stream));
    }
  }

  void Update(int number) {
    Rank& rank = ranks_[number];
    const bool was_running = !rank.child->status();
    rank.child->Update(
        [&](int stream, std::string_view data) { Print(stream, rank.labeler.Add(stream, data)); });
    const std::optional<int> status = rank.child->status();
    if (!was_running || !status) return;
    FinishLines(rank);
    any_succeeded_ |= *status == 0;
    if (restarts_) restarts_->OnExit(number, *status);
    if (*status == 0 || terminated_ || rank.is_too_late) return;
    std::string obstacle;
    if (restarts_ && !IsEnding()) {
      obstacle = Replace(number, *status);
      if (obstacle.empty()) return;
    }
    const bool first = exit_code_ == 0;
    if (first) exit_code_ = ExitCode(*status);
    if (first && !options_.keep_going) terminate_at_ = Clock::now() + kReportGrace;
    Say(number, (first && !restarts_ ? "was the first to fail: it " : "") +
                    DescribeStatus(*status) +
                    (obstacle.empty() ? "" : ", and is not replaced: " + obstacle));
  }

  void Say(int rank, const std::string& news) {
    Print(STDERR_FILENO, "plait: rank " + std::to_string(rank) + " " + news + "\n");
  }

  // Waits for any signal that is being gathered, since a rank may have died of it.
  bool IsEnding() {
    while (signals_.AnyPending()) {
      std::vector<pollfd> watched;
      Poll(watched);
    }
    return interruption_ || terminate_at_;
  }

  // Starts a failed rank again. Returns why it cannot, or nothing.
  std::string Replace(int number, int status) {
    if (std::string obstacle = restarts_->Obstacle(); !obstacle.empty()) return obstacle;
    Rank& rank = ranks_[number];
    rank.launch.environment["PLAIT_RESTART_COUNT"] =
        std::to_string(restarts_->Replace(number, status));
    try {
      rank.child = std::make_unique<Child>(rank.launch);
    } catch (const std::system_error& error) {
      restarts_->OnExit(number, status);
      return error.what();
    }
    Say(number, DescribeStatus(status) + ", and is replaced (" + restarts_->Tally() + ")");
    return "";
  }

  // Otherwise they would wait to be admitted until their timeout.
  void EndFutileReplacements() {
    restarts_->Read();
    if (terminate_at_) return;
    for (int number = 0; number < options_.ranks; ++number) {
      Rank& rank = ranks_[number];
      if (!restarts_->IsTooLate(number) || std::exchange(rank.is_too_late, true)) continue;
      rank.child->Signal(SIGKILL);
      Say(number,
          "was replaced, but the job ended before the replacement joined. It was still starting, "
          "or it creates its group instead of joining, or the others never listen and admit");
    }
    if (const std::optional<int> rank = restarts_->FailedBeforeStart()) {
      if (exit_code_ == 0) exit_code_ = restarts_->FailureOf(*rank);
      terminate_at_ = Clock::now();
      Say(*rank, "failed before the job had started, so its replacement has nothing to join");
    }
  }

  void ForwardSignals() {
    const bool was_interrupted = interruption_.has_value();
    bool interrupts = false;
    for (const Signals::Caught caught : signals_.Take()) {
      interrupts |= caught.number != SIGUSR1 && caught.number != SIGUSR2;
      if (interrupts && !interruption_) {
        for (const pid_t orphan : LiveOrphans()) {
          if (!caught.HasReached(orphan)) daemons_.insert(orphan);
        }
        interruption_ = {caught, Clock::now()};
      }
      for (const Rank& rank : ranks_) {
        if (!caught.HasReached(rank.child->pid())) rank.child->Signal(caught.number);
      }
    }
    if (!interrupts) return;
    // A rank may want to save its work. Asking a second time ends it regardless.
    killed_ = was_interrupted;
    SignalAll(killed_ ? SIGKILL : SIGCONT);
  }

  // A wrapper script that dies of the signal leaves its program to this process.
  void InterruptOrphans() {
    if (!interruption_ || Clock::now() < next_orphan_scan_) return;
    next_orphan_scan_ = Clock::now() + 50ms;
    for (const pid_t orphan : LiveOrphans()) {
      if (!interrupted_orphans_.insert(orphan).second) continue;
      if (!interruption_->signal.HasReached(orphan)) kill(orphan, interruption_->signal.number);
    }
  }

  std::vector<pid_t> LiveOrphans() const {
    std::vector<pid_t> orphans = Orphans();
    std::erase_if(orphans, [&](pid_t pid) {
      return pid == signals_.witness() || IsRunningRank(pid) || daemons_.contains(pid);
    });
    return orphans;
  }

  // The limit is for one that ignores the signal, as a shell's background jobs do SIGINT.
  bool AnyOrphanMaySave() const {
    return interruption_ && !killed_ && Clock::now() < interruption_->time + kOrphanGrace &&
           !LiveOrphans().empty();
  }

  // Without the request, the job would have been ended by now.
  void ExplainWaiting() {
    if (!interruption_ || killed_ || Clock::now() < interruption_->time + kReportGrace) return;
    if ((!terminate_at_ && AnyRankRuns()) || std::exchange(has_explained_, true)) return;
    Print(STDERR_FILENO, "plait: waiting for the rest of the job; interrupt again to kill it\n");
  }

  void ReapOrphans() {
    for (siginfo_t ended{}; waitid(P_ALL, 0, &ended, WEXITED | WNOHANG | WNOWAIT) == 0;
         ended = {}) {
      if (ended.si_pid == 0 || IsRunningRank(ended.si_pid)) return;
      waitpid(ended.si_pid, nullptr, 0);
    }
  }

  void Escalate() {
    if (!terminate_at_ || Clock::now() < *terminate_at_) return;
    // The ranks have been asked to end, and may be saving.
    if (!terminated_ && (interruption_ || signals_.AnyPending())) return;
    if (!std::exchange(terminated_, true)) {
      SignalAll(SIGTERM);
      SignalAll(SIGCONT);
    }
    if (Clock::now() >= *terminate_at_ + kTerminateGrace) SignalAll(SIGKILL);
  }

  void SignalAll(int signal) {
    for (const Rank& rank : ranks_) rank.child->Signal(signal);
  }

  const JobOptions& options_;
  Signals signals_;
  std::optional<Restarts> restarts_;
  std::vector<Rank> ranks_;
  int exit_code_ = 0;
  bool any_succeeded_ = false;
  std::optional<Interruption> interruption_;
  // Orphans from before the interruption, which a save may need. They end with the job.
  std::set<pid_t> daemons_;
  std::set<pid_t> interrupted_orphans_;
  Clock::time_point next_orphan_scan_;
  bool has_explained_ = false;
  bool killed_ = false;
  bool terminated_ = false;
  std::optional<Clock::time_point> terminate_at_;
};

}  // namespace

int RunJob(const JobOptions& options) {
  // Or a descriptor of the job's would take a closed stream's number, and never be writable.
  for (const int stream : {STDIN_FILENO, STDOUT_FILENO, STDERR_FILENO}) {
    if (fcntl(stream, F_GETFD) < 0) open("/dev/null", O_RDWR);
  }
  return Job(options).Run();
}

int ReservePort() {
  const int fd = socket(AF_INET, SOCK_STREAM | SOCK_CLOEXEC, 0);
  sockaddr_in address{.sin_family = AF_INET, .sin_addr = {htonl(INADDR_LOOPBACK)}};
  socklen_t length = sizeof(address);
  const int on = 1;
  if (bind(fd, reinterpret_cast<sockaddr*>(&address), length) != 0 ||
      setsockopt(fd, SOL_SOCKET, SO_REUSEADDR, &on, sizeof(on)) != 0 ||
      getsockname(fd, reinterpret_cast<sockaddr*>(&address), &length) != 0) {
    throw std::system_error(errno, std::generic_category(), "cannot reserve a loopback port");
  }
  return ntohs(address.sin_port);
}

std::vector<int> UsableCpus() {
  cpu_set_t set;
  std::vector<int> cpus;
  if (sched_getaffinity(0, sizeof(set), &set) != 0) return {0};
  for (int cpu = 0; cpu < CPU_SETSIZE; ++cpu) {
    if (CPU_ISSET(cpu, &set)) cpus.push_back(cpu);
  }
  return cpus;
}

std::string MakeSecret() {
  std::random_device random("/dev/urandom");
  std::string secret(32, '0');
  for (char& digit : secret) digit = "0123456789abcdef"[random() % 16];
  return secret;
}

}  // namespace plait::tools

#include "tools/support/job.h"

#include <netinet/in.h>
#include <sched.h>
#include <sys/socket.h>
#include <sys/wait.h>
#include <unistd.h>

#include <algorithm>
#include <chrono>
#include <csignal>
#include <cstdio>
#include <deque>
#include <random>
#include <system_error>
#include <utility>

#include "tools/support/child.h"
#include "tools/support/signals.h"

namespace plait::tools {
namespace {

using namespace std::chrono_literals;
using Clock = std::chrono::steady_clock;

// After a rank fails, how long the others get to report it, and then to obey SIGTERM.
constexpr auto kReportGrace = 1s;
constexpr auto kTerminateGrace = 5s;
constexpr size_t kLongestLine = 65536;

// Writes whole lines, so that those of different ranks do not mix.
class Labeler {
 public:
  explicit Labeler(std::string label) : label_(std::move(label)) {}

  void Write(int stream, std::string_view data) {
    std::string& line = lines_[stream - 1];
    for (const char c : data) {
      // A carriage return ends a line too, or a progress bar would never show.
      const bool after_return = !line.empty() && line.back() == '\r';
      if (after_return && c != '\n') Emit(stream);
      line += c;
      if (c == '\n' || line.size() >= kLongestLine) Emit(stream);
    }
    std::fflush(File(stream));
  }
  void Finish() {
    for (const int stream : {STDOUT_FILENO, STDERR_FILENO}) {
      if (!lines_[stream - 1].empty()) Write(stream, "\n");
    }
  }

 private:
  static std::FILE* File(int stream) { return stream == STDOUT_FILENO ? stdout : stderr; }
  void Emit(int stream) {
    const std::string text = label_ + std::exchange(lines_[stream - 1], {});
    std::fwrite(text.data(), 1, text.size(), File(stream));
  }

  std::string label_;
  std::array<std::string, 2> lines_;
};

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
                   {"PLAIT_JOB_SECRET", MakeSecret()}}};
    for (int rank = 0; rank < options.ranks; ++rank) {
      launch.environment["RANK"] = launch.environment["LOCAL_RANK"] = std::to_string(rank);
      launch.keeps_input = rank == 0;
      if (options.pin) launch.cpu = cpus[rank % cpus.size()];
      ranks_.emplace_back(launch, options.label_output ? "[" + std::to_string(rank) + "] " : "");
    }
    signals_.StartWitness();
  }

  int Run() {
    while (std::ranges::any_of(ranks_, [](const Rank& rank) { return !rank.child.status(); })) {
      std::vector<pollfd> watched;
      signals_.Watch(watched);
      for (const Rank& rank : ranks_) rank.child.Watch(watched);
      poll(watched.data(), watched.size(), 100);
      ForwardSignals();
      for (int rank = 0; rank < options_.ranks; ++rank) Update(rank);
      ReapOrphans();
      Escalate();
    }
    KillOrphans();
    for (int rank = 0; rank < options_.ranks; ++rank) Update(rank);
    for (Rank& rank : ranks_) rank.labeler.Finish();
    return options_.keep_going && any_succeeded_ ? 0 : exit_code_;
  }

 private:
  struct Rank {
    Rank(const Launch& launch, std::string label) : child(launch), labeler(std::move(label)) {}

    Child child;
    Labeler labeler;
  };

  void Update(int number) {
    Rank& rank = ranks_[number];
    const bool was_running = !rank.child.status();
    rank.child.Update([&](int stream, std::string_view data) { rank.labeler.Write(stream, data); });
    const std::optional<int> status = rank.child.status();
    if (!was_running || !status) return;
    rank.labeler.Finish();
    any_succeeded_ |= *status == 0;
    if (*status == 0 || terminated_) return;
    const bool first = exit_code_ == 0;
    std::fprintf(stderr, "plait: rank %d %s%s\n", number, first ? "was the first to fail: it " : "",
                 DescribeStatus(*status).c_str());
    if (first) exit_code_ = ExitCode(*status);
    if (first && !options_.keep_going) terminate_at_ = Clock::now() + kReportGrace;
  }

  void ForwardSignals() {
    bool interrupts = false;
    for (const auto [signal, reached_group] : signals_.Take()) {
      // Nobody is reading the output any more.
      if (signal == SIGPIPE) {
        if (!terminate_at_) terminate_at_ = Clock::now();
        if (exit_code_ == 0) exit_code_ = 128 + SIGPIPE;
        continue;
      }
      // A repeat could interrupt a handler that is saving.
      for (const Rank& rank : ranks_) {
        if (!reached_group || getpgid(rank.child.pid()) != getpgrp()) rank.child.Signal(signal);
      }
      interrupts |= signal != SIGUSR1 && signal != SIGUSR2;
    }
    // A rank may want to save its work. Asking a second time ends it regardless.
    if (interrupts) SignalAll(std::exchange(interrupted_, true) ? SIGKILL : SIGCONT);
  }

  void ReapOrphans() {
    for (siginfo_t ended{}; waitid(P_ALL, 0, &ended, WEXITED | WNOHANG | WNOWAIT) == 0;
         ended = {}) {
      const auto is_rank = [&](const Rank& rank) {
        return rank.child.pid() == ended.si_pid && !rank.child.status();
      };
      if (ended.si_pid == 0 || std::ranges::any_of(ranks_, is_rank)) return;
      waitpid(ended.si_pid, nullptr, 0);
    }
  }

  void Escalate() {
    if (!terminate_at_ || Clock::now() < *terminate_at_) return;
    if (!std::exchange(terminated_, true)) {
      SignalAll(SIGTERM);
      SignalAll(SIGCONT);
    }
    if (Clock::now() >= *terminate_at_ + kTerminateGrace) SignalAll(SIGKILL);
  }

  void SignalAll(int signal) {
    for (const Rank& rank : ranks_) rank.child.Signal(signal);
  }

  const JobOptions& options_;
  Signals signals_;
  std::deque<Rank> ranks_;
  int exit_code_ = 0;
  bool any_succeeded_ = false;
  bool interrupted_ = false;
  bool terminated_ = false;
  std::optional<Clock::time_point> terminate_at_;
};

}  // namespace

int RunJob(const JobOptions& options) { return Job(options).Run(); }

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

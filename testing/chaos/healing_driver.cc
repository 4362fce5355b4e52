// In each round of a trial, newcomers come to a running job, and a fault strikes while they do. The
// job must then settle into one group of all the processes that still run.
#include <sys/wait.h>

#include <algorithm>
#include <bit>
#include <csignal>
#include <cstdio>
#include <functional>
#include <random>
#include <stdexcept>
#include <thread>

#include "testing/chaos/driver.h"
#include "testing/chaos/healing.h"
#include "testing/chaos/network.h"
#include "testing/harness/ranks.h"
#include "tools/support/child.h"
#include "tools/support/job.h"

namespace plait::chaos {
namespace {

using namespace std::chrono_literals;

constexpr int kMostAtOnce = 8;
constexpr std::array kPhaseNames{"starting",  "joining",   "working",
                                 "admitting", "shrinking", "leaving"};

// A fault that only a deadline can detect. Few trials have one, since it is slow.
enum class Silence : uint8_t { kNone, kStop, kDropHost, kResetHost };

// Trials take these in turn, so that even a short run has every kind.
Silence SilenceOf(uint64_t seed, bool across_hosts) {
  if (seed % 16 == 3) return Silence::kStop;
  if (across_hosts && seed % 4 == 2)
    return seed % 8 == 2 ? Silence::kDropHost : Silence::kResetHost;
  return Silence::kNone;
}

std::vector<int> Listed(ProcessSet set) {
  std::vector<int> processes;
  for (; set != 0; set &= set - 1) processes.push_back(std::countr_zero(set));
  return processes;
}

class HealingDriver {
 public:
  HealingDriver(const Settings& settings, uint64_t seed, HealingBoard& board, Findings& findings)
      : random_(seed),
        settings_(settings),
        board_(board),
        findings_(findings),
        silence_(SilenceOf(seed, !settings.hosts.empty())),
        numbered_(Below(2) == 0),
        trial_{.backend = settings.backend,
               .options = "start_timeout_ms=60000",
               .seed = seed,
               .timeout = silence_ == Silence::kNone ? 60s : settings.patience} {}
  HealingDriver(const HealingDriver&) = delete;
  HealingDriver& operator=(const HealingDriver&) = delete;
  ~HealingDriver() {
    for (const std::string& file : files_) std::remove(file.c_str());
  }

  // Returns what went wrong.
  std::string Run() {
    try {
      Found();
      const int rounds = 2 + Below(2);
      const int silent_round = silence_ == Silence::kNone ? -1 : Below(rounds);
      for (int round = 0; round < rounds && running_ != 0; ++round) {
        round == silent_round ? RoundOfSilence() : RoundOfKills();
      }
      Settle();
      board_.over = true;
      Await("the processes to end", [&] { return running_ == 0; });
    } catch (const std::runtime_error& error) {
      std::string problem = std::string(" ") + error.what();
      for (const int process : Listed(running_)) problem += Describe(process, "is");
      KillAll();
      if (cut_host_ && !RunOnNetwork("reconnect", *cut_host_)) problem += " A cut is left.";
      return problem + board_.journal.Read();
    }
    findings_.events["admissions"] += board_.admissions;
    findings_.events["admissions that a fault undid"] += board_.failed_admissions;
    findings_.events["processes left out by a silence"] += std::popcount(board_.left_out.load());
    return "";
  }

 private:
  struct Process {
    pid_t pid;
    int host;
  };

  // ---- Rounds ----

  void Found() {
    const int size = 1 + Below(5);
    std::vector<int> hosts(size);
    for (int rank = 0; rank < size; ++rank) hosts[rank] = AnyHost();
    trial_.first_rendezvous = trial_.rendezvous = FreshFile();
    // Any host that has a member answers at the port. Newcomers use one that keeps a member.
    if (silence_ == Silence::kNone && Below(2) == 0) {
      door_host_ = hosts[Below(size)];
      trial_.first_rendezvous = TcpUrl(hosts[0]);
      trial_.rendezvous = TcpUrl(*door_host_);
    } else if (!settings_.hosts.empty()) {
      // Founders that share a host and meet in a file would stay on loopback.
      trial_.options += ",interface=eth0";
    }
    board_.journal.Write("driver", "sends newcomers to " + trial_.rendezvous);
    for (int rank = 0; rank < size; ++rank) Start({Entrance::Way::kFound, rank, size}, hosts[rank]);
    Settle();
  }

  void RoundOfKills() {
    if (Below(3) != 0) {
      Sleep(3ms);
      KillOneOf(Members());
      // Otherwise the replacement comes before the survivors have shrunk.
      if (Below(2) == 0) Settle();
    }
    const ProcessSet newcomers = StartNewcomers();
    AwaitMoment(newcomers);
    for (int kills = std::array{0, 1, 1, 1, 2}[Below(5)]; kills > 0; --kills) {
      KillOneOf(Below(2) == 0 ? newcomers : Members());
      Sleep(board_.making_time);
    }
    if (Below(3) != 0) Settle();
  }

  void RoundOfSilence() {
    Settle();
    const ProcessSet members = running_;
    const ProcessSet newcomers = StartNewcomers();
    const int target = OneOf(Below(2) == 0 && newcomers != 0 ? newcomers : members);
    const int host = processes_[target].host;
    const ProcessSet silent = silence_ == Silence::kStop ? Only(target) : On(host);
    // With or without the newcomers, the others may be a sure majority. If they are not, either
    // side may go on, or neither.
    const bool outvoted = std::popcount(silent) < std::popcount(members & ~silent);
    const bool also_kills = !outvoted && Below(3) == 0;
    AwaitMoment(newcomers);
    board_.expendable = outvoted ? silent | newcomers : running_;
    board_.silenced = true;
    Record(silence_ == Silence::kStop ? "stops of" : "cuts of the host of", target);
    if (silence_ == Silence::kStop) {
      kill(processes_[target].pid, SIGSTOP);
    } else {
      if (!RunOnNetwork(silence_ == Silence::kDropHost ? "cut_off" : "reset_at", host)) {
        throw std::runtime_error("The network could not be cut.");
      }
      cut_host_ = host;
    }
    if (also_kills) KillOneOf(running_ & ~Only(target));
    if (outvoted && Below(3) != 0) {
      Await("the majority to go on", [&] { return (board_.latest.load().members & silent) == 0; });
      Sleep(settings_.patience);
    } else {
      Sleep(settings_.patience * 4);
    }
    board_.journal.Write("driver", "ends the silence");
    if ((running_ & Only(target)) != 0) kill(processes_[target].pid, SIGCONT);
    if (cut_host_ && !RunOnNetwork("reconnect", *std::exchange(cut_host_, std::nullopt))) {
      throw std::runtime_error("The network could not be mended.");
    }
    Settle();
  }

  ProcessSet StartNewcomers() {
    const ProcessSet before = running_;
    const int count = std::min(1 + Below(3), kMostAtOnce - std::popcount(running_));
    if (!numbered_ && count > 1 && Below(2) == 0) {
      const std::string own = FreshFile();
      for (int rank = 0; rank < count; ++rank) {
        Start({Entrance::Way::kMerge, rank, count, own}, AnyHost());
      }
      ++findings_.events["groups that came to merge"];
      // A death during their own group's creation is the other trials' subject.
      const ProcessSet started = running_ & ~before;
      Await("a group to be created", [&] { return In(Phase::kStarting, started) == 0; });
    } else {
      for (int i = 0; i < count; ++i) {
        Start({Entrance::Way::kJoin, numbered_ ? FreeNumber() : PLAIT_ANY_RANK, 0}, AnyHost());
      }
    }
    return running_ & ~before;
  }

  // Returns at a random moment, most often within the admission of the newcomers.
  void AwaitMoment(ProcessSet newcomers) {
    if (Below(4) != 0) {
      Await("an admission", [&] {
        return In(Phase::kAdmitting, running_) != 0 || (newcomers & running_ & ~Members()) == 0 ||
               JobHasEnded();
      });
    }
    Sleep(board_.making_time);
  }

  // Spares the last member, and the last on the host where newcomers look for the job.
  void KillOneOf(ProcessSet candidates) {
    const ProcessSet needed = door_host_ ? Members() & On(*door_host_) : Members();
    candidates &= running_ & ~(std::popcount(needed) == 1 ? needed : 0);
    if (candidates == 0) return;
    const int victim = OneOf(candidates);
    Record("kills of", victim);
    Kill(victim);
  }

  void Settle() {
    // The latest group is full, and has not failed since.
    Await("the job to settle", [&] {
      return (board_.latest.load().members == running_ &&
              In(Phase::kWorking, running_) == running_) ||
             JobHasEnded();
    });
    if (!JobHasEnded()) return;
    ++findings_.events["jobs that a silence ended, with no sure majority"];
    KillAll();
  }

  // Every member was left out, as each is checked to have been allowed. Nobody admits the rest.
  bool JobHasEnded() const {
    return board_.left_out != 0 && In(Phase::kJoining, running_) == running_ && Members() == 0;
  }

  // ---- Processes ----

  void Start(const Entrance& entrance, int host) {
    const int process = static_cast<int>(processes_.size());
    board_.numbers.at(process) = numbered_ ? entrance.rank : PLAIT_ANY_RANK;
    board_.journal.Write("driver", "starts process " + std::to_string(process) + " on host " +
                                       std::to_string(host + 1) + " as " +
                                       std::to_string(entrance.rank) + " of " +
                                       std::to_string(entrance.size));
    const pid_t pid = testing::Fork([&] {
      if (!settings_.hosts.empty()) EnterHost(settings_.hosts[host]);
      RunProcess(trial_, entrance, process, board_);
    });
    processes_.push_back({pid, host});
    running_ |= Only(process);
  }

  void Kill(int process) {
    board_.killed |= Only(process);
    kill(processes_[process].pid, SIGKILL);
    running_ &= ~Only(process);
    const int status = testing::Reap(processes_[process].pid);
    if (status != SIGKILL) CheckEnd(process, status);
  }

  void KillAll() {
    board_.expendable = board_.killed |= running_;
    const std::vector<int> all = Listed(std::exchange(running_, 0));
    for (const int process : all) kill(processes_[process].pid, SIGKILL);
    for (const int process : all) testing::Reap(processes_[process].pid);
  }

  void CheckEnd(int process, int status) const {
    if (status == 0 && (board_.over || (board_.left_out & Only(process)) != 0)) return;
    throw std::runtime_error("Process " + std::to_string(process) + " " +
                             tools::DescribeStatus(status) + ".");
  }

  // Meanwhile reaps the processes that end.
  void Await(const std::string& what, const std::function<bool()>& has_happened) {
    const Clock::time_point start = Clock::now();
    while (!has_happened()) {
      const Clock::duration waited = Clock::now() - start;
      if (waited > kHang) throw std::runtime_error("It hung, waiting for " + what + ".");
      std::this_thread::sleep_for(std::clamp<Clock::duration>(waited / 50, 200us, 10ms));
      for (const int process : Listed(running_)) {
        int status = 0;
        if (waitpid(processes_[process].pid, &status, WNOHANG) == 0) continue;
        running_ &= ~Only(process);
        CheckEnd(process, status);
      }
    }
  }

  void Record(const std::string& fault, int process) {
    ++findings_.events[fault + " a process that was " + PhaseName(process) +
                       (In(Phase::kAdmitting, running_ & ~Only(process)) != 0 &&
                                board_.phases[process] == Phase::kJoining
                            ? ", in its admission"
                            : "")];
    board_.journal.Write("driver", fault + Describe(process, "was"));
  }

  const char* PhaseName(int process) const {
    return kPhaseNames[static_cast<int>(board_.phases[process].load())];
  }
  std::string Describe(int process, const std::string& verb) const {
    return " Process " + std::to_string(process) + " " + verb + " " + PhaseName(process) + ".";
  }

  ProcessSet Members() const { return board_.latest.load().members & running_; }
  ProcessSet Where(ProcessSet set, const std::function<bool(int)>& holds) const {
    for (const int process : Listed(set)) set &= holds(process) ? ~0U : ~Only(process);
    return set;
  }
  ProcessSet In(Phase phase, ProcessSet set) const {
    return Where(set, [&](int process) { return board_.phases[process] == phase; });
  }
  ProcessSet On(int host) const {
    return Where(running_, [&](int process) { return processes_[process].host == host; });
  }

  // The lowest, which is a lost member's if there is one.
  int FreeNumber() const {
    int number = 0;
    while (Where(running_, [&](int each) { return board_.numbers[each] == number; }) != 0) ++number;
    return number;
  }

  // ---- Chance, and addresses ----

  int Below(uint64_t limit) { return static_cast<int>(random_() % limit); }
  int OneOf(ProcessSet set) { return Listed(set)[Below(std::popcount(set))]; }
  int AnyHost() { return Below(std::max<size_t>(settings_.hosts.size(), 1)); }
  void Sleep(Clock::duration most) { std::this_thread::sleep_for(most * Below(1000) / 1000); }

  std::string FreshFile() { return "file://" + files_.emplace_back(testing::FreshPath()); }
  std::string TcpUrl(int host) const {
    static const std::string port = std::to_string(tools::ReservePort());
    return "tcp://" + (settings_.hosts.empty() ? "127.0.0.1" : AddressOf(host)) + ":" + port;
  }

  std::mt19937_64 random_;
  const Settings& settings_;
  HealingBoard& board_;
  Findings& findings_;
  Silence silence_;
  bool numbered_;  // Each newcomer asks for a number. Otherwise none does, and some merge.
  HealingTrial trial_;
  std::vector<Process> processes_;
  ProcessSet running_ = 0;
  std::optional<int> door_host_;
  std::optional<int> cut_host_;
  std::vector<std::string> files_;
};

}  // namespace

std::string RunHealingTrial(const Settings& settings, uint64_t seed, Findings& findings) {
  const Shared<HealingBoard> board;
  return HealingDriver(settings, seed, *board, findings).Run();
}

}  // namespace plait::chaos

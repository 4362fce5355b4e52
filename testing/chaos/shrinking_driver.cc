// Kills, stops and desynchronizes ranks, and breaks their network, at random moments.
#include <sys/wait.h>

#include <algorithm>
#include <csignal>
#include <cstdio>
#include <random>
#include <thread>

#include "testing/chaos/driver.h"
#include "testing/chaos/network.h"
#include "testing/chaos/shrinking.h"
#include "testing/harness/ranks.h"
#include "tools/support/child.h"

namespace plait::chaos {
namespace {

using namespace std::chrono_literals;

// Faults that only a deadline can detect are slow, so they are listed less often.
constexpr std::array kFaultsOnAHost{Fault::kKill,         Fault::kKill,      Fault::kKill,
                                    Fault::kKillTwice,    Fault::kKillTwice, Fault::kKillAtStart,
                                    Fault::kStop,         Fault::kSuspend,   Fault::kDesynchronize,
                                    Fault::kDesynchronize};
constexpr std::array kFaultsAcrossHosts{
    Fault::kKill,      Fault::kKill,         Fault::kKillTwice,    Fault::kStop,
    Fault::kSuspend,   Fault::kCloseControl, Fault::kResetControl, Fault::kDropHost,
    Fault::kResetHost, Fault::kResetHost};

class ShrinkingDriver {
 public:
  ShrinkingDriver(const Settings& settings, uint64_t seed, Scoreboard& board)
      : random_(seed), board_(board), hosts_(settings.hosts) {
    // Trials take the faults in turn, so that even a short run has every kind.
    const auto& faults = hosts_.empty() ? kFaultsOnAHost : kFaultsAcrossHosts;
    const Fault fault = faults[seed % faults.size()];
    const int fewest = fault == Fault::kStop || fault == Fault::kKillTwice ? 3 : 2;
    const int size = fewest + Below(kMostRanks - fewest + 1);
    const int victim = Below(size);
    trial_ = {settings.backend,
              "file://" + store_file_,
              seed,
              fault,
              size,
              victim,
              (victim + 1 + Below(size - 1)) % size,
              settings.patience};
    // Ranks 0 and 1 are always on different hosts.
    for (int rank = 0; rank < size && !hosts_.empty(); ++rank) {
      places_.push_back(rank < 2 ? rank : Below(hosts_.size()));
    }
  }
  ShrinkingDriver(const ShrinkingDriver&) = delete;
  ShrinkingDriver& operator=(const ShrinkingDriver&) = delete;
  ~ShrinkingDriver() { std::remove(store_file_.c_str()); }

  // Returns what went wrong.
  std::string Run(std::vector<double>& delays_ms) {
    for (int rank = 0; rank < trial_.size; ++rank) {
      ranks_.push_back(testing::Fork([&] {
        if (!hosts_.empty()) EnterHost(hosts_[places_[rank]]);
        RunRank(trial_, rank, board_);
      }));
    }
    const Clock::time_point deadline = Clock::now() + kHang;
    const bool at_start = trial_.fault == Fault::kKillAtStart;
    while (!at_start && board_.created < trial_.size && Clock::now() < deadline) {
      std::this_thread::sleep_for(200us);
    }
    const Clock::time_point struck_at =
        InjectFault(trial_.victim, at_start ? 3ms * trial_.size : 30ms);
    if (trial_.fault == Fault::kKillTwice) InjectFault(trial_.second_victim, 90ms);
    board_.last_blow_landed = true;

    std::string problems;
    for (const bool struck : {false, true}) {
      for (int rank = 0; rank < trial_.size; ++rank) {
        if (board_.struck[rank] != struck) continue;
        if (struck) kill(ranks_[rank], SIGCONT);
        const bool killed = struck && trial_.fault != Fault::kStop && !IsCut(trial_.fault);
        problems += Collect(rank, killed ? SIGKILL : 0, deadline);
        if (struck || trial_.fault != Fault::kKill) continue;
        delays_ms.push_back((board_.first_error[rank].load() - struck_at) / 1.0ms);
      }
    }
    if (IsCut(trial_.fault) && !(was_cut_ && RunOnNetwork("reconnect", places_[trial_.victim]))) {
      problems += " The network could not be cut and mended.";
    }
    return problems;
  }

 private:
  int Below(int64_t limit) { return static_cast<int>(random_() % limit); }

  Clock::time_point InjectFault(int rank, std::chrono::microseconds within) {
    if (trial_.fault == Fault::kDesynchronize || BreaksControl(trial_.fault)) return {};
    std::this_thread::sleep_for(Below(within.count()) * 1us);
    if (trial_.fault == Fault::kSuspend) return Suspend();
    if (IsCut(trial_.fault)) return Cut(places_[rank]);
    board_.struck[rank] = true;
    const Clock::time_point now = Clock::now();
    kill(ranks_[rank], trial_.fault == Fault::kStop ? SIGSTOP : SIGKILL);
    return now;
  }

  Clock::time_point Suspend() {
    for (const pid_t rank : ranks_) kill(rank, SIGSTOP);
    std::this_thread::sleep_for(trial_.timeout * 5 / 4);
    for (const pid_t rank : ranks_) kill(rank, SIGCONT);
    return {};
  }

  Clock::time_point Cut(int host) {
    const int inside = std::ranges::count(places_, host);
    for (int rank = 0; rank < trial_.size; ++rank) {
      const int side = places_[rank] == host ? inside : trial_.size - inside;
      board_.struck[rank] = 2 * side <= trial_.size;
    }
    was_cut_ = RunOnNetwork(trial_.fault == Fault::kDropHost ? "cut_off" : "reset_at", host);
    return {};
  }

  std::string Collect(int rank, int expected_status, Clock::time_point deadline) {
    const std::string name = " Rank " + std::to_string(rank) + " ";
    int status = 0;
    while (waitpid(ranks_[rank], &status, WNOHANG) == 0) {
      if (Clock::now() > deadline) {
        kill(ranks_[rank], SIGKILL);
        testing::Reap(ranks_[rank]);
        return name + "hung.";
      }
      std::this_thread::sleep_for(500us);
    }
    return status == expected_status ? "" : name + tools::DescribeStatus(status) + ".";
  }

  std::mt19937_64 random_;
  Scoreboard& board_;
  std::vector<std::string> hosts_;
  std::string store_file_ = testing::FreshPath();
  std::vector<int> places_;  // Each rank's host.
  bool was_cut_ = false;
  Trial trial_;
  std::vector<pid_t> ranks_;
};

}  // namespace

std::string RunShrinkingTrial(const Settings& settings, uint64_t seed, Findings& findings) {
  const Shared<Scoreboard> board;
  return ShrinkingDriver(settings, seed, *board).Run(findings.delays_ms);
}

}  // namespace plait::chaos

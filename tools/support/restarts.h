// Decides whether a failed rank is replaced, and when a replacement has no job left to join.
//
// From outside, a replacement that waits in vain looks like one that trains. So the core writes a
// line to the FIFO at PLAIT_LAUNCHER_PIPE: "waiting RANK COUNT" when a process begins to join a
// group, and "member RANK COUNT" once it has one. COUNT is its PLAIT_RESTART_COUNT.
#pragma once

#include <poll.h>

#include <filesystem>
#include <optional>
#include <string>
#include <vector>

namespace plait::tools {

class Restarts {
 public:
  Restarts(int ranks, int allowed);
  Restarts(const Restarts&) = delete;
  Restarts& operator=(const Restarts&) = delete;
  ~Restarts();

  std::string pipe() const { return directory_ / "pipe"; }
  void Watch(std::vector<pollfd>& watched) const { watched.push_back({fd_, POLLIN, 0}); }
  // Takes in what the ranks have reported. Never blocks.
  void Read();

  // `status` is as waitpid gives it.
  void OnExit(int rank, int status);
  // Why a rank that has just failed cannot be replaced, or empty if it can.
  std::string Obstacle() const;
  // Counts a restart of a rank that ended with `status`. Returns its PLAIT_RESTART_COUNT.
  int Replace(int rank, int status);
  // Such as "restart 2 of 5".
  std::string Tally() const;

  // A replacement that runs, but that nobody is left to admit.
  bool IsTooLate(int rank) const;
  // A rank whose replacement waits to join a group that cannot be created without that rank.
  std::optional<int> FailedBeforeStart() const;
  // The exit code of the first life that the rank has not made good.
  int FailureOf(int rank) const;
  // That of a rank whose replacement never joined, if it failed by itself or is rank 0, which
  // usually saves the result. Otherwise 0.
  int UnrepairedFailure() const;

 private:
  enum class Stage : uint8_t { kStarted, kWaiting, kMember, kEnded };
  struct Rank {
    int restarts = 0;
    Stage stage = Stage::kStarted;
    int failure = 0;  // As waitpid gave it. Cleared when a replacement joins or succeeds.
  };

  bool Any(Stage stage) const;

  const int allowed_;
  int used_ = 0;
  bool has_started_ = false;  // Some rank has been a member.
  std::vector<Rank> ranks_;
  std::filesystem::path directory_;
  int fd_;
  std::string unread_;
};

}  // namespace plait::tools

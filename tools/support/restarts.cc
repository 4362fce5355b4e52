#include "tools/support/restarts.h"

#include <fcntl.h>
#include <sys/stat.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <csignal>
#include <cstdlib>
#include <sstream>
#include <system_error>
#include <utility>

#include "tools/support/child.h"

namespace plait::tools {
namespace {

// As by preemption, and not by a fault of the program. A wrapper script passes it on as a code.
bool WasKilled(int status) {
  return ExitCode(status) == 128 + SIGKILL || ExitCode(status) == 128 + SIGTERM;
}

}  // namespace

Restarts::Restarts(int ranks, int allowed) : allowed_(allowed), ranks_(ranks) {
  std::string name =
      std::filesystem::absolute(std::filesystem::temp_directory_path()) / "plait-run-XXXXXX";
  if (mkdtemp(name.data()) == nullptr) {
    throw std::system_error(errno, std::generic_category(), "cannot make " + name);
  }
  directory_ = name;
  // For writing too, or it would always be readable once a rank had closed it.
  fd_ = mkfifo(pipe().c_str(), 0600) == 0 ? open(pipe().c_str(), O_RDWR | O_NONBLOCK | O_CLOEXEC)
                                          : -1;
  if (fd_ >= 0) return;
  const int failure = errno;
  std::filesystem::remove_all(directory_);
  throw std::system_error(failure, std::generic_category(), "cannot make " + pipe());
}

Restarts::~Restarts() {
  close(fd_);
  std::error_code ignored;
  std::filesystem::remove_all(directory_, ignored);
}

void Restarts::Read() {
  std::array<char, 4096> buffer{};
  for (ssize_t got = 0; (got = read(fd_, buffer.data(), buffer.size())) > 0;) {
    unread_.append(buffer.data(), got);
  }
  for (size_t end = 0; (end = unread_.find('\n')) != std::string::npos; unread_.erase(0, end + 1)) {
    std::istringstream line(unread_.substr(0, end));
    std::string word;
    size_t number = 0;
    int count = 0;
    if (!(line >> word >> number >> count) || number >= ranks_.size()) continue;
    Rank& rank = ranks_[number];
    // It may come from a child that has outlived its rank.
    if (count != rank.restarts || rank.stage == Stage::kEnded) continue;
    if (word == "waiting" && rank.stage == Stage::kStarted) rank.stage = Stage::kWaiting;
    if (word != "member") continue;
    rank = {rank.restarts, Stage::kMember};
    has_started_ = true;
  }
}

void Restarts::OnExit(int rank, int status) {
  Read();
  ranks_[rank].stage = Stage::kEnded;
  if (status == 0) ranks_[rank].failure = 0;
}

bool Restarts::Any(Stage stage) const {
  return std::ranges::find(ranks_, stage, &Rank::stage) != ranks_.end();
}

std::string Restarts::Obstacle() const {
  const bool any_runs = Any(Stage::kStarted) || Any(Stage::kWaiting);
  if (has_started_ ? !Any(Stage::kMember) : !any_runs) return "no rank is left to join";
  return used_ == allowed_ ? "no restart is left" : "";
}

int Restarts::Replace(int rank, int status) {
  Rank& replaced = ranks_[rank];
  if (replaced.failure == 0 || WasKilled(replaced.failure)) replaced.failure = status;
  replaced.stage = Stage::kStarted;
  ++used_;
  return ++replaced.restarts;
}

std::string Restarts::Tally() const {
  return "restart " + std::to_string(used_) + " of " + std::to_string(allowed_);
}

bool Restarts::IsTooLate(int rank) const {
  return has_started_ && ranks_[rank].restarts != 0 && ranks_[rank].stage != Stage::kEnded &&
         !Any(Stage::kMember);
}

std::optional<int> Restarts::FailedBeforeStart() const {
  for (int rank = 0; !has_started_ && std::cmp_less(rank, ranks_.size()); ++rank) {
    if (ranks_[rank].restarts != 0 && ranks_[rank].stage == Stage::kWaiting) return rank;
  }
  return std::nullopt;
}

int Restarts::FailureOf(int rank) const { return ExitCode(ranks_[rank].failure); }

int Restarts::UnrepairedFailure() const {
  for (const Rank& rank : ranks_) {
    const bool matters = &rank == &ranks_.front() || !WasKilled(rank.failure);
    if (rank.failure != 0 && matters) return ExitCode(rank.failure);
  }
  return 0;
}

}  // namespace plait::tools

#include <algorithm>
#include <string>
#include <vector>

#include "testing/chaos/healing.h"
#include "testing/chaos/workload.h"
#include "testing/conformance/exercise.h"

namespace plait::chaos {
namespace {

using namespace std::chrono_literals;
using namespace plait::conformance;

constexpr int kUnknown = -1;

// What a silence can cause. A backend may notice a reset first, and reports it in its own words.
bool IsOfSilence(const Error& error) {
  constexpr std::array kStatuses{PLAIT_ERROR_TIMEOUT, PLAIT_ERROR_PEER_LOST,
                                 PLAIT_ERROR_ABORTED, PLAIT_ERROR_NOT_MEMBER,
                                 PLAIT_ERROR_SYSTEM,  PLAIT_ERROR_UNAVAILABLE};
  return std::ranges::count(kStatuses, error.status()) != 0;
}

class Member {
 public:
  Member(const HealingTrial& trial, int process, HealingBoard& board)
      : trial_(trial), process_(process), board_(board) {}

  void Run(const Entrance& entrance) {
    try {
      Adopt(Enter(entrance));
      while (!WorksToTheEnd() && !::testing::Test::HasFailure()) {
        board_.phases[process_] = Phase::kShrinking;
        Adopt(group_.Shrink());
      }
    } catch (const Error& error) {
      Note(std::string("is left out: ") + error.what());
      EXPECT_TRUE((board_.expendable & Only(process_)) != 0 && IsOfSilence(error))
          << "it was left out: " << error.what();
      board_.left_out |= Only(process_);
    }
    board_.phases[process_] = Phase::kLeaving;
  }

 private:
  void Note(const std::string& what) const {
    board_.journal.Write("process " + std::to_string(process_), what);
  }

  Group Enter(const Entrance& entrance) {
    GroupConfig door{.rendezvous = trial_.rendezvous, .rank = entrance.rank, .size = 1};
    if (entrance.way == Entrance::Way::kJoin) {
      board_.phases[process_] = Phase::kJoining;
      return Group::Join(door);
    }
    const bool founds = entrance.way == Entrance::Way::kFound;
    const Clock::time_point start = Clock::now();
    Group own =
        Group::Create({.backend = trial_.backend,
                       .options = trial_.options,
                       .timeout = trial_.timeout,
                       .rendezvous = founds ? trial_.first_rendezvous : entrance.own_rendezvous,
                       .rank = entrance.rank,
                       .size = entrance.size});
    if (founds) {
      own.Listen();
      board_.making_time = Clock::now() - start;
      return own;
    }
    board_.phases[process_] = Phase::kJoining;
    try {
      return own.Merge({.rendezvous = trial_.rendezvous});
    } catch (const Error& error) {
      Note(std::string("joins alone: ") + error.what());
      EXPECT_TRUE((board_.silenced && IsOfSilence(error)) ||
                  (error.status() == PLAIT_ERROR_PEER_LOST && board_.killed != 0))
          << "its merge failed: " << error.what();
    }
    own = Group(nullptr);
    door.rank = PLAIT_ANY_RANK;
    return Group::Join(door);
  }

  // Carries over what is known of who the ranks are.
  void Adopt(Group next) {
    std::vector<int> members(next.size(), kUnknown);
    for (int rank = 0; group_ && rank < group_.size(); ++rank) {
      if (const auto now = group_.Translate(rank, next)) members[*now] = members_[rank];
    }
    members[next.rank()] = process_;
    members_ = std::move(members);
    group_ = std::move(next);
    Note("is rank " + std::to_string(group_.rank()) + " of " + std::to_string(group_.size()));
  }

  // False if the group failed.
  bool WorksToTheEnd() {
    try {
      for (;;) {
        board_.phases[process_] = Phase::kWorking;
        Group next = WorkUntilAdmission(Meet());
        if (!next) return true;
        if (next.rank() == 0) ++board_.admissions;
        if (next.rank() == 0 && next.size() <= group_.size()) ++board_.failed_admissions;
        Adopt(std::move(next));
      }
    } catch (const Error& error) {
      Note(error.what());
      EXPECT_TRUE((board_.silenced && IsOfSilence(error)) || NamesAKilledMember(error))
          << "the error names the wrong cause: " << error.what();
      return false;
    }
  }

  // The first collective of every group, whichever call made it. Returns the group's age.
  uint32_t Meet() {
    std::vector<uint32_t> all(size_t{2} * group_.size());
    const std::array<uint32_t, 2> own{static_cast<uint32_t>(process_), ++board_.tickets};
    group_.Run(Allgather(own.data(), all.data(), own.size()));
    Epoch epoch{UINT32_MAX, 0};
    int last_number = -1;
    for (size_t rank = 0; rank < members_.size(); ++rank) {
      const int process = static_cast<int>(all[2 * rank]);
      EXPECT_TRUE(members_[rank] == kUnknown || members_[rank] == process)
          << "rank " << rank << " is process " << process << " but translates to "
          << members_[rank];
      members_[rank] = process;
      epoch = {std::min(epoch.age, all[2 * rank + 1]), epoch.members | Only(process)};
      if (const int number = board_.numbers.at(process); number != PLAIT_ANY_RANK) {
        EXPECT_GT(number, std::exchange(last_number, number)) << "the ranks are out of order";
      }
    }
    Epoch latest = board_.latest;
    while (latest.age < epoch.age && !board_.latest.compare_exchange_weak(latest, epoch)) {
    }
    return epoch.age;
  }

  // Returns the next group, or none when the trial is over.
  Group WorkUntilAdmission(uint32_t age) {
    for (uint64_t step = 0, steps_superseded = 0;; ++step) {
      // One allreduce may finish on what a rank sent before it moved on. A second cannot.
      if (board_.latest.load().age > age && ++steps_superseded > 2) {
        ADD_FAILURE() << "the job has split: this group works on, and so does a later one";
        return Group(nullptr);
      }
      const uint64_t draw = Scramble(Scramble(trial_.seed, age), step);
      const Exercise exercise(group_, DrawCollective(draw, step, group_.size(), /*most_bits=*/15));
      group_.Run(exercise.op());
      EXPECT_TRUE(exercise.Verify());
      // Only a collective's timeout names every missing rank.
      if (draw % 4 == 0 && trial_.timeout > kHang) {
        EXPECT_TRUE(ExchangeWithNeighbors(group_, exercise.spec().count, step));
      }

      // A group that has settled idles, to leave the processors to other trials.
      const int waiting =
          group_.Waiting(std::chrono::milliseconds(std::min<uint64_t>(step / 4, 9)));
      std::array<int, 2> any{waiting, board_.over ? 1 : 0};
      group_.Run(Allreduce(any.data(), any.data(), any.size(), PLAIT_MAX));
      if (any[1] != 0) return Group(nullptr);
      // Admitting must also be right when nobody is known to wait.
      if (any[0] == 0 && draw % 3 != 0) continue;
      if (any[0] != 0) board_.phases[process_] = Phase::kAdmitting;
      const Clock::time_point start = Clock::now();
      if (Group next = group_.Admit()) {
        if (!board_.silenced) board_.making_time = Clock::now() - start;
        return next;
      }
      board_.phases[process_] = Phase::kWorking;
    }
  }

  bool NamesAKilledMember(const Error& error) const {
    if (error.status() != PLAIT_ERROR_PEER_LOST) return false;
    const std::string text = error.what();
    for (size_t rank = 0; rank < members_.size(); ++rank) {
      const ProcessSet suspects = members_[rank] == kUnknown ? ~0U : Only(members_[rank]);
      if ((board_.killed & suspects) != 0 &&
          text.find("rank " + std::to_string(rank) + " died") != std::string::npos) {
        return true;
      }
    }
    return false;
  }

  const HealingTrial& trial_;
  int process_;
  HealingBoard& board_;
  Group group_{nullptr};
  std::vector<int> members_;  // The process of each rank of `group_`.
};

}  // namespace

void Journal::Write(const std::string& who, const std::string& what) {
  const std::string line =
      "\n  " + std::to_string((Clock::now() - start_) / 1us) + " us, " + who + ": " + what;
  const size_t at = length_.fetch_add(line.size());
  if (at < text_.size()) line.copy(&text_[at], text_.size() - at);
}

std::string Journal::Read() const {
  std::string text(text_.data(), std::min(length_.load(), text_.size()));
  std::erase(text, '\0');  // A writer was killed.
  return text;
}

void RunProcess(const HealingTrial& trial, const Entrance& entrance, int process,
                HealingBoard& board) {
  Member(trial, process, board).Run(entrance);
}

}  // namespace plait::chaos

#include <numeric>
#include <thread>

#include "testing/chaos/network.h"
#include "testing/chaos/shrinking.h"
#include "testing/chaos/workload.h"
#include "testing/conformance/exercise.h"
#include "testing/harness/errors.h"

namespace plait::chaos {
namespace {

using namespace std::chrono_literals;
using namespace plait::conformance;

class Worker {
 public:
  Worker(const Trial& trial, int rank, Scoreboard& board)
      : trial_(trial), rank_(rank), board_(board), members_(trial.size) {
    std::iota(members_.begin(), members_.end(), 0);
  }

  void Run() {
    std::optional<Group> world;
    try {
      world = Group::Create({.backend = trial_.backend,
                             .timeout = trial_.fault == Fault::kKillAtStart ? trial_.timeout : 60s,
                             .rendezvous = trial_.rendezvous,
                             .rank = rank_,
                             .size = trial_.size});
    } catch (const Error& error) {
      board_.never_joined[rank_] = true;
      ASSERT_EQ(trial_.fault, Fault::kKillAtStart) << error.what();
      ASSERT_TRUE(testing::Mentions(error.what(), {"rank " + std::to_string(trial_.victim)}));
      return;
    }
    ++board_.created;
    std::optional<Group> shrunk;
    while (!Survives(shrunk ? *shrunk : *world) && !::testing::Test::HasFailure()) {
      const Group& failed = shrunk ? *shrunk : *world;
      const GroupConfig config{.timeout = NeedsDeadline() ? trial_.timeout : 60s};
      if (board_.struck[rank_]) {
        // The others go on without a rank that was stopped. It may fail, but must get no wrong
        // result.
        if (IsCut(trial_.fault)) EXPECT_THROW(failed.Shrink(config), Error) << "a minority went on";
        return;
      }
      shrunk = failed.Shrink(config);
      members_.resize(shrunk->size());
      for (int rank = 0; rank < shrunk->size(); ++rank) {
        members_[rank] = shrunk->Translate(rank, *world).value_or(-1);
      }
      ++recoveries_;
    }
    // Ranks 0 and 1 are on different hosts.
    if (BreaksControl(trial_.fault) && rank_ == 0) EXPECT_GT(broken_, 0);
    for (int rank = 0; rank < trial_.size; ++rank) {
      const bool lost = board_.struck[rank] || board_.never_joined[rank];
      EXPECT_EQ(std::ranges::count(members_, rank), lost ? 0 : 1) << "of rank " << rank;
    }
  }

 private:
  // False if the group failed, as it should have.
  bool Survives(const Group& group) {
    try {
      for (uint64_t step = 0; !Finished(group); ++step) {
        Step(group, step);
        if (BreaksControl(trial_.fault)) BreakAndUseControl(group, step);
      }
      return true;
    } catch (const Error& error) {
      if (recoveries_ == 0) board_.first_error[rank_] = Clock::now();
      if (!board_.struck[rank_]) EXPECT_TRUE(NamesTheFault(error));
      return false;
    }
  }

  bool NeedsDeadline() const {
    return trial_.fault == Fault::kStop || trial_.fault == Fault::kSuspend || IsCut(trial_.fault);
  }
  Op Timed(Op op) const { return NeedsDeadline() ? op.Timeout(trial_.timeout) : op; }

  // Making a group sends many control messages, none of which may be lost or repeated.
  void BreakAndUseControl(const Group& group, uint64_t step) {
    const std::jthread breaker([&] {
      std::this_thread::sleep_for(Scramble(Scramble(trial_.seed, step), rank_) % 3000 * 1us);
      broken_ += BreakControlConnections(trial_.fault == Fault::kResetControl);
    });
    group.Split(0, -rank_).Barrier();
  }

  bool Finished(const Group& group) {
    bool over =
        board_.last_blow_landed && (recoveries_ > 0 || IsHarmless(trial_.fault)) &&
        ++steps_since_ > 3 &&
        std::ranges::none_of(members_, [&](int member) { return board_.struck[member].load(); });
    group.Run(Timed(Allreduce(&over, &over, 1, PLAIT_MIN)));
    return over;
  }

  void Step(const Group& group, uint64_t step) {
    const uint64_t key = Scramble(trial_.seed, step);
    Spec spec = DrawCollective(key, step, group.size(), /*most_bits=*/19);
    // A mismatched rank that only sends may finish the collective, and go on to the messages. Those
    // must not be mismatched too.
    const uint64_t length = spec.count;
    const bool strays = trial_.fault == Fault::kDesynchronize && recoveries_ == 0 &&
                        step == trial_.seed % 16 && rank_ == trial_.victim;
    if (strays) Stray(spec, key % 3);
    const Exercise exercise(group, spec);
    group.Run(Timed(exercise.op()));
    EXPECT_TRUE(exercise.Verify());
    if (NeedsDeadline()) return;  // Only a collective's timeout names every missing rank.
    EXPECT_TRUE(ExchangeWithNeighbors(group, length, step));
  }

  static void Stray(Spec& spec, uint64_t how) {
    if (how == 0) spec.type = PLAIT_FLOAT32;
    if (how == 1) spec.count = spec.count * 3 + 100;
    if (how == 2) spec.kind = spec.kind == PLAIT_ALLREDUCE ? PLAIT_ALLGATHER : PLAIT_ALLREDUCE;
  }

  ::testing::AssertionResult NamesTheFault(const Error& error) const {
    const std::string text = error.what();
    // The backend may notice a reset first, and reports it in its own words. The shrink that
    // follows checks which ranks were cut off.
    if (IsCut(trial_.fault) && error.status() != PLAIT_ERROR_MISMATCH) {
      return ::testing::AssertionSuccess();
    }
    for (size_t rank = 0; rank < members_.size(); ++rank) {
      const std::string name = "rank " + std::to_string(rank);
      const auto says = [&](plait_status status, const std::string& words) {
        return error.status() == status && text.find(words) != std::string::npos;
      };
      const bool right = trial_.fault == Fault::kDesynchronize
                             ? recoveries_ == 0 && says(PLAIT_ERROR_MISMATCH, "disagree")
                             : board_.struck[members_[rank]] &&
                                   (trial_.fault == Fault::kStop
                                        ? says(PLAIT_ERROR_TIMEOUT, name + " did not respond")
                                        : says(PLAIT_ERROR_PEER_LOST, name + " died"));
      if (right) return ::testing::AssertionSuccess();
    }
    return ::testing::AssertionFailure() << "the error names the wrong cause: " << text;
  }

  const Trial& trial_;
  int rank_;
  Scoreboard& board_;
  std::vector<int> members_;  // Of the current group, by their rank in the world.
  int recoveries_ = 0;
  int steps_since_ = 0;
  int broken_ = 0;
};

}  // namespace

void RunRank(const Trial& trial, int rank, Scoreboard& board) { Worker(trial, rank, board).Run(); }

}  // namespace plait::chaos

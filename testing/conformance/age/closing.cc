// A rank leaves while its completed sends are still unread, and with unread input of its own.
// Closing a TCP socket in that state drops what it has yet to send.
#include <deque>
#include <thread>

#include "testing/conformance/age/support.h"

namespace plait::conformance {
namespace {

// A send that takes longer than this is assumed to be waiting for its receive. A wrong guess only
// weakens the test.
constexpr auto kStall = 5ms;
constexpr int kMostStalls = 6;

struct Traffic {
  uint64_t messages;
  uint64_t bytes;
  uint64_t stray_bytes;  // Of the message that the leaver never receives, if it can be buffered.
};

// Each traffic pattern gets its own group, since a backend buffers only so much.
constexpr auto kTraffic = std::to_array<Traffic>({{1, 150'000, 8},
                                                  {30, 30'000, 20'000},
                                                  {3000, 40, 8},
                                                  {60, 4000, 100'000},
                                                  {400, 4000, 8},
                                                  {1, 1'100'000, 8},
                                                  {16, 150'000, 100'000}});

class Departure {
 public:
  Departure(Rank& rank, int leaver, size_t number)
      : rank_(rank),
        leaver_(leaver),
        traffic_(kTraffic[number]),
        name_("departure " + std::to_string(number) + " of " + Named(leaver) + ", step "),
        group_(rank.world().Subgroup({0, 1})),
        work_(rank, *group_, traffic_.messages * (traffic_.bytes + 32)) {
    EXPECT_TRUE(PassesAround(*group_, 8)) << "before any rank left";
    rank.number() == leaver ? Send() : Stay();
  }

  void Leave() { group_.reset(); }

  ::testing::AssertionResult ReceiveTheRest() {
    while (group_->LostRanks().empty()) std::this_thread::sleep_for(1ms);
    auto result = work_.Finish(Posting::kOneByOne);
    if (result) return result;
    return result << "\nEvery send had completed when " << Named(leaver_) << " left, with "
                  << unread_ << " of " << traffic_.messages << " yet to be received. It had "
                  << stray_bytes_ << " bytes of unread input.";
  }

 private:
  std::string NextStep() { return name_ + std::to_string(steps_++); }

  // When a send stalls, the other rank is told to receive the messages up to that one.
  void Send() {
    for (uint64_t number = 0; number < traffic_.messages; ++number) {
      rank_.NoteProgress();
      work_.Add({PLAIT_SEND, number, traffic_.bytes, 1 - leaver_});
      work_.Post(Posting::kOneByOne);
      if (stalls_ < kMostStalls && !work_.EndsWithin(kStall)) {
        // On a backend that buffers nothing, every later send would stall too.
        const bool hopeless = ++stalls_ == kMostStalls;
        rank_.SetKey(NextStep(), std::to_string(hopeless ? traffic_.messages : number + 1));
      }
      EXPECT_TRUE(work_.Finish()) << "before any rank left";
    }
    rank_.SetKey(NextStep(), "");
    // A stray message that stalls must be received, or leaving would fail the group.
    for (std::string bytes; !(bytes = rank_.WaitForKey(NextStep())).empty();) {
      group_->Run(Message::From(leaver_, 1 - leaver_, std::stoull(bytes)).op());
    }
  }

  void Stay() {
    for (uint64_t number = 0; number < traffic_.messages; ++number) {
      work_.Add({PLAIT_RECV, number, traffic_.bytes, leaver_});
    }
    unread_ = traffic_.messages;
    for (std::string wanted; !(wanted = rank_.WaitForKey(NextStep())).empty();) {
      const uint64_t more = std::stoull(wanted) - (traffic_.messages - unread_);
      work_.Post(Posting::kBlocking, more);
      unread_ -= more;
    }
    for (const uint64_t bytes : {traffic_.stray_bytes, uint64_t{1}}) {
      const Message stray = Message::To(1 - leaver_, leaver_, bytes);
      Request sent = group_->Post(stray.op());
      if (sent.WaitFor(kStall)) {
        stray_bytes_ = bytes;
        break;
      }
      rank_.SetKey(NextStep(), std::to_string(bytes));
      sent.Wait();
    }
    rank_.SetKey(NextStep(), "");
  }

  Rank& rank_;
  int leaver_;
  Traffic traffic_;
  std::string name_;
  std::optional<Group> group_;
  Workload work_;
  int steps_ = 0;
  int stalls_ = 0;
  uint64_t unread_ = 0;
  uint64_t stray_bytes_ = 0;
};

size_t Departures(const Rank& rank) { return ByLevel(rank, 2, kTraffic.size(), kTraffic.size()); }

CONFORMANCE_TEST(AGE_9, DestroyWithTrafficUnread, .fewest_ranks = 2, .most_ranks = 2,
                 .where = Where::kHost) {
  for (const int leaver : {0, 1}) {
    for (size_t number = 0; number < Departures(rank); ++number) {
      Departure departure(rank, leaver, number);
      if (rank.number() == leaver) {
        departure.Leave();
      } else {
        ASSERT_TRUE(departure.ReceiveTheRest())
            << "when " << Named(leaver) << " had destroyed the group";
      }
    }
  }
}

// In DTH-4 it is rank 0 that exits.
CONFORMANCE_TEST(AGE_9, ExitWithTrafficUnread, .fewest_ranks = 2, .most_ranks = 2,
                 .where = Where::kHost) {
  constexpr int kLeaver = 1;
  std::deque<Departure> departures;
  while (departures.size() < Departures(rank)) {
    departures.emplace_back(rank, kLeaver, departures.size());
  }
  if (rank.number() == kLeaver) rank.Exit();
  for (Departure& departure : departures) {
    ASSERT_TRUE(departure.ReceiveTheRest())
        << "when " << Named(kLeaver) << " had exited with the group open";
  }
}

}  // namespace
}  // namespace plait::conformance

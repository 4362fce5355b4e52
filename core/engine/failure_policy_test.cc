// The failure policy, from a table. This is rank 0 of 4, and times are in milliseconds.
#include "core/engine/failure_policy.h"

#include <ostream>
#include <string>
#include <vector>

#include <gtest/gtest.h>

namespace plait::core {
namespace {

using Kind = Event::Kind;

constexpr int kSize = 4;
constexpr int kAny = PLAIT_ANY_SOURCE;
constexpr int64_t kSequence = 5;  // The pending collective's.
constexpr int kCauseDeadline = 500;

constexpr Time At(int ms) { return Time(std::chrono::milliseconds(ms)); }

// All are heard at time 0.
Event Died(int rank) { return {.kind = Kind::kDead, .rank = rank}; }
Event Left(int rank, int64_t finished) {
  return {.kind = Kind::kLeft, .rank = rank, .sequence = finished, .reason = "exited"};
}
Event Failed(int rank, int64_t finished) {
  return {Kind::kFailed, rank, 0, finished, PLAIT_ERROR_MISMATCH, "ranks disagree"};
}
Event Disconnected(int rank, int from) {
  return {Kind::kDisconnected, rank, from, 0, PLAIT_ERROR_TIMEOUT, "gave up"};
}

struct Row {
  const char* name;
  std::vector<Event> events;
  plait_kind kind;
  int peer;
  // The request fails at this time and no sooner, or never if it is negative.
  int fails_at;
  const char* message = "";
  int lost_peer = -1;

  State state = State::kPosted;
  int posted = 0;
  int plugin_lost = -1;  // The peer that the plugin's fault blames.
  bool isolation = true;
  Form form = Form::kOnHost;
  bool device_plugin_open = true;
  bool data_arriving = false;
  int64_t last_finished = 0;
  int loss_reported = -1;
};

void PrintTo(const Row& row, std::ostream* out) { *out << row.name; }

std::vector<Row> Table() {
  const auto with = [](Row row, auto change) { return change(row), row; };
  const Row collective{"", {Died(2)}, PLAIT_ALLREDUCE, 0, 40, "rank 2 died"};
  const Row receive{"", {Died(2)}, PLAIT_RECV, 2, 40, "rank 2 died"};
  const Row bystander{"", {Died(2)}, PLAIT_SEND, 1, 40, "rank 2 died"};
  const auto like = [&](const Row& base, const char* name, int fails_at, auto change) {
    return with(base, [&](Row& row) {
      row.name = name;
      row.fails_at = fails_at;
      change(row);
    });
  };
  const auto as_it_is = [](Row&) {};
  return {
      {"NothingHasHappened", {}, PLAIT_ALLREDUCE, 0, -1},
      like(collective, "ADeathFailsACollectiveAfterItsGrace", 40, as_it_is),
      like(collective, "ANewCollectiveGetsNoGrace", 0, [](Row& r) { r.state = State::kNew; }),
      like(collective, "AFaultEndsTheGrace", 0, [](Row& r) { r.plugin_lost = 1; }),
      like(collective, "TheDeadRankHadFinishedIt", -1, [](Row& r) { r.last_finished = kSequence; }),
      like(collective, "TheDeadRankHadFinishedTheOneBefore", 40,
           [](Row& r) { r.last_finished = kSequence - 1; }),
      like(collective, "ShmSaysNothingOfADevicesPart", 40,
           [](Row& r) { r.last_finished = kSequence, r.form = Form::kOnDevice; }),
      like(collective, "TheFirstCauseIsNamedThoughAnotherDecides", 0,
           [](Row& r) { r.last_finished = kSequence, r.events.push_back(Failed(1, 4)); }),
      {"ARankLeftBeforeIt",
       {Left(1, 4)},
       PLAIT_ALLREDUCE,
       0,
       0,
       "rank 1 exited after collective #4"},
      {"ARankLeftAfterIt", {Left(1, 5)}, PLAIT_ALLREDUCE, 0, -1},
      {"ARankFailedInIt", {Failed(3, 4)}, PLAIT_ALLREDUCE, 0, 0, "ranks disagree"},
      {"ARankFailedInALaterOne", {Failed(3, 5)}, PLAIT_ALLREDUCE, 0, -1},
      with({"ALaterFailureExplainsAFault", {Failed(3, 5)}, PLAIT_ALLREDUCE, 0, 0, "ranks disagree"},
           [](Row& r) { r.plugin_lost = 3; }),
      with({"AnUnexplainedFaultIsReportedInTheEnd", {}, PLAIT_SEND, 1, kCauseDeadline, "reset"},
           [](Row& r) { r.plugin_lost = 1; }),
      with(
          {"ARankLeftBeforeTheDevicePluginOpened", {Left(1, 5)}, PLAIT_ALLREDUCE, 0, 500, "exited"},
          [](Row& r) { r.form = Form::kOnDevice, r.device_plugin_open = false; }),

      like(receive, "ADeathFailsAReceive", 40, as_it_is),
      like(receive, "ANewReceiveMayStillCollect", 40, [](Row& r) { r.state = State::kNew; }),
      like(receive, "ALateReceiveGetsItsOwnGrace", 240, [](Row& r) { r.posted = 200; }),
      like(receive, "AReceiveDrainsForALimitedTime", 140, [](Row& r) { r.data_arriving = true; }),
      like(receive, "ASendDoesNotDrain", 40,
           [](Row& r) { r.data_arriving = true, r.kind = PLAIT_SEND; }),
      {"ALeaversMessagesMayBeSlow", {Left(1, 5)}, PLAIT_RECV, 1, 500, "rank 1 exited"},
      {"ThePeerGaveUpOnThisRank", {Disconnected(1, 0)}, PLAIT_SEND, 1, 40, "gave up"},
      {"ThePeerGaveUpOnAnother", {Disconnected(1, 3)}, PLAIT_SEND, 1, -1},
      like(bystander, "PeerIsolationSparesTheOthers", -1, as_it_is),
      like(bystander, "WithoutPeerIsolationAllFail", 40, [](Row& r) { r.isolation = false; }),
      like(bystander, "ADevicePluginHasNoIsolation", 40, [](Row& r) { r.form = Form::kOnDevice; }),
      like(bystander, "AMessageToItselfNeedsNobody", -1, [](Row& r) { r.peer = 0; }),

      {"AnySourceHearsOfALoss", {Died(2)}, PLAIT_RECV, kAny, 40, "rank 2 died", 2},
      with({"AnySourceHearsOfItOnce", {Died(2)}, PLAIT_RECV, kAny, -1},
           [](Row& r) { r.loss_reported = 2; }),
      with({"AnySourceHearsOfTheNext", {Died(2), Died(1)}, PLAIT_RECV, kAny, 40, "rank 1 died", 1},
           [](Row& r) { r.loss_reported = 2; }),
      {"AGoodbyeIsNoLoss", {Left(1, 5)}, PLAIT_RECV, kAny, -1},
      {"NoSenderIsLeft",
       {Left(1, 5), Left(2, 5), Left(3, 5)},
       PLAIT_RECV,
       kAny,
       500,
       "no other rank"},
  };
}

class Policy : public ::testing::TestWithParam<Row> {};

// Asks at every millisecond, and also checks that `ask_again` would not have been too late.
TEST_P(Policy, GivesTheVerdictOfTheTable) {
  const Row& row = GetParam();
  EventLog log(kSize);
  for (const Event& event : row.events) log.Add(event);
  std::vector<bool> reported(kSize);
  if (row.loss_reported >= 0) reported[row.loss_reported] = true;
  Request request;
  request.view = {.kind = row.kind, .peer = row.peer};
  request.fingerprint = Fingerprint(request.view, kSequence, row.form);
  request.form = row.form;
  request.state = row.state;
  request.posted = At(row.posted);
  request.cause_deadline = At(kCauseDeadline);
  if (row.plugin_lost >= 0) request.fault = {PLAIT_ERROR_PEER_LOST, row.plugin_lost, "reset"};
  const GroupInfo group{0, kSize, row.isolation ? PLAIT_CAPABILITY_PEER_ISOLATION : 0};

  for (int now = row.posted; now <= 1000; ++now) {
    const Verdict verdict =
        FindFailure({log, group, At(now), row.data_arriving, row.device_plugin_open, reported,
                     [&](int) { return row.last_finished; }},
                    request);
    request.drain_deadline = verdict.drain_deadline;
    ASSERT_EQ(verdict.cause.has_value(), now == row.fails_at) << "at " << now;
    if (!verdict.cause) {
      ASSERT_TRUE(row.fails_at < 0 ? verdict.ask_again == kNever
                                   : verdict.ask_again <= At(row.fails_at));
      continue;
    }
    EXPECT_NE(verdict.cause->message.find(row.message), std::string::npos)
        << verdict.cause->message;
    EXPECT_EQ(verdict.lost_peer, row.lost_peer);
    return;
  }
}

INSTANTIATE_TEST_SUITE_P(, Policy, ::testing::ValuesIn(Table()),
                         ::testing::PrintToStringParamName());

TEST(Faults, OnlyAPossibleSymptomWaitsForACause) {
  const auto wait = [](plait_status status, Form form) {
    Request request;
    request.form = form;
    request.fault = {status, 1, ""};
    return TimeToFindCause(request);
  };
  EXPECT_FALSE(wait(PLAIT_ERROR_MISMATCH, Form::kOnDevice));
  EXPECT_FALSE(wait(PLAIT_ERROR_SYSTEM, Form::kOnHost));
  EXPECT_LT(wait(PLAIT_ERROR_SYSTEM, Form::kOnDevice).value(),
            wait(PLAIT_ERROR_PEER_LOST, Form::kOnDevice).value());
}

}  // namespace
}  // namespace plait::core

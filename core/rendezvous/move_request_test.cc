#include "core/rendezvous/move_request.h"

#include <cstdlib>

#include "testing/harness/ranks.h"

namespace plait::core {
namespace {

constexpr uint64_t kJob = 7;

class MoveRequests : public ::testing::Test {
 protected:
  MoveRequests() {
    setenv("PLAIT_JOB_SECRET", "ours", 1);
    request.secret = Secret();
  }

  MoveLookup LookAt(MoveRequest move, const std::string& secret) const {
    move.signature = Sign(secret, move.Signed());
    request.store->Set(MoveRequest::Key(request.name), move.Text());
    return LookForMoveRequest(request, kJob);
  }

  JoinRequest request{.name = "world",
                      .launch = {{1, 2}},
                      .secret = Secret(),
                      .host = Address::Parse("127.0.0.1:0"),
                      .store = OpenFileStore(testing::FreshPath(), 30000)};
};

TEST_F(MoveRequests, HeedsOnlyASignedRequestToThisServer) {
  EXPECT_TRUE(LookAt({kJob, {}, "remote", {}}, "ours").move);
  EXPECT_FALSE(LookAt({kJob + 1, {}, "remote", {}}, "ours").move);
  const MoveLookup strangers = LookAt({kJob, {}, "remote", {}}, "theirs");
  EXPECT_FALSE(strangers.move);
  EXPECT_TRUE(strangers.auth_failure);
  EXPECT_FALSE(request.store->Get(MoveRequest::Key(request.name))) << "it would block the next";
  request.store->Set(MoveRequest::Key(request.name), Encode(kJob, "junk"));
  EXPECT_FALSE(LookForMoveRequest(request, kJob).move);
}

TEST_F(MoveRequests, IgnoresARankOfThisHostThatAForgedRecordMisled) {
  AskToMove(request, {kJob, Address::Parse("127.0.0.1:1"), "remote"});
  ASSERT_TRUE(request.store->Get(MoveRequest::Key(request.name)));
  EXPECT_FALSE(LookForMoveRequest(request, kJob).move);
}

}  // namespace
}  // namespace plait::core

#include "rpc/transport.h"

#include "testing/harness/ranks.h"

namespace plait::rpc::detail {
namespace {

using namespace plait::testing;

// The core's thread may be in a callback when the destructor begins.
TEST(Transport, ACallbackFindsItsGroupDuringDestruction) {
  EXPECT_TRUE(RunRanks(1, [](const GroupConfig& config) {
    std::string refusal;
    {
      Transport transport(Group::Create(config), [&] {
        transport.Interrupt();
        refusal = plait_error_message();
      });
      transport.Start();
    }
    EXPECT_NE(refusal.find("the group is being destroyed"), std::string::npos) << refusal;
  }));
}

}  // namespace
}  // namespace plait::rpc::detail

#include "core/engine/abort_barrier.h"

#include <algorithm>
#include <vector>

#include "core/abi/guard.h"
#include "core/settings/settings.h"

namespace plait::core {

void AbortBarrier::Arm() {
  if (armed_) return;
  membership_.lock()->AllowAborts(AbortScope::kNothing);
  armed_ = true;
}

void AbortBarrier::Pass(plait_status status, const std::string& message, AbortScope scope) {
  const std::shared_ptr<Membership> membership = membership_.lock();
  if (!armed_ || passed_ || !membership) return;
  Guard([&] {
    const int index = static_cast<int>(scope);
    membership->Announce(Event::Kind::kFailed, status, message);
    membership->AllowAborts(AbortScope::kReplays);
    membership->Announce(Event::Kind::kReadyForAbort, status, {}, index);
    const Time now = Clock::now();
    const std::vector<int> lost =
        membership->Read([&](const EventLog& log) { return log.Lost(now); });
    int next = 0;
    membership->Await(now + kAbortBarrierTimeout, [&](const EventLog& log) {
      for (; next < membership->size(); ++next) {
        const bool ready = log.Find(Event::Kind::kReadyForAbort, next, index) != nullptr;
        if (!ready && !log.Gone(next) && !std::ranges::binary_search(lost, next)) return false;
      }
      return true;
    });
  });
  passed_ = true;
}

}  // namespace plait::core

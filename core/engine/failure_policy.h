// Which pending requests must fail, why, and when. These are pure functions of the membership's
// events, a request and the time. FailureHandler acts on their answers.
#pragma once

#include <cstdint>
#include <functional>
#include <optional>
#include <vector>

#include "core/membership/event_log.h"
#include "core/operation/validate.h"
#include "core/request/request.h"

namespace plait::core {

// All that the policy knows, apart from the request.
struct Situation {
  const EventLog& log;
  GroupInfo group;
  Time now;
  bool data_arriving;       // The last poll made progress.
  bool device_plugin_open;  // Opening one takes every member.
  // By rank: whether a receive from any source has already reported its loss.
  const std::vector<bool>& losses_reported;
  // The last collective that a rank is known, through shm, to have finished. Otherwise 0.
  std::function<int64_t(int rank)> last_finished;
};

struct Verdict {
  std::optional<Cause> cause{};  // If the request must fail now.
  int lost_peer = -1;            // For a receive from any source: the rank that `cause` is about.
  Time ask_again = kNever;       // When the verdict may change with no new event.
  Time drain_deadline = kNever;  // The request's, from now on.
};

Verdict FindFailure(const Situation& situation, const Request& request);

struct Loss {
  int peer;
  Cause cause;
};

// The peers that can send `rank` no more, and did not leave in good order.
std::vector<Loss> FindLosses(const EventLog& log, int rank);

// Work on a device that is making no progress, and that no request's deadline covers.
struct Stall {
  const char* what;
  int rank;
  Time since;
  uint64_t timeout_ms;
};

// Why the stalled work must be aborted now, if it must.
std::optional<Cause> FindStallCause(const EventLog& log, const Stall& stall, Time now);

// How long the request's fault waits for an event that explains it. Nothing if it needs none.
std::optional<Clock::duration> TimeToFindCause(const Request& request);

}  // namespace plait::core

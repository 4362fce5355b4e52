// The core's clock, which stands still while the process is suspended.
#pragma once

#include <chrono>

#include "plait/plait.hpp"

namespace plait::rpc::detail {

struct Clock {
  // NOLINTBEGIN(readability-identifier-naming): the names that <chrono> asks of a clock.
  using duration = std::chrono::nanoseconds;
  using rep = duration::rep;
  using period = duration::period;
  using time_point = std::chrono::time_point<Clock>;
  static constexpr bool is_steady = true;

  static time_point now() { return time_point(Deadline()); }
  // NOLINTEND(readability-identifier-naming)
};

using Time = Clock::time_point;
constexpr Time kNever = Time::max();

}  // namespace plait::rpc::detail

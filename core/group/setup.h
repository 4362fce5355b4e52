// A plugin's view of the ranks among which it opens.
#pragma once

#include <span>
#include <string>

#include "core/membership/membership.h"
#include "core/registry/options.h"
#include "plait/plugin.h"

namespace plait::core {

struct Setup : plait_setup {
  static const Setup& Of(const plait_setup* view) { return *static_cast<const Setup*>(view); }

  Setup(const Options& group_options, Membership& group_membership, std::span<const int> among,
        const Deadline& limit);

  const Options& options;
  Membership& membership;
  std::span<const int> ranks;
  Deadline deadline;
  std::string host;
};

}  // namespace plait::core

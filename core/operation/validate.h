// Turns a user's operation into a task that a plugin can trust.
#pragma once

#include <cstdint>
#include <vector>

#include "plait/plugin.h"

namespace plait::core {

struct GroupInfo {
  int rank;
  int size;
  uint64_t capabilities;
};

// Throws if the operation is refused. The task's counts and offsets point into `layout`, and a
// buffer that this rank does not use is null.
void Validate(const plait_op& op, const GroupInfo& group, plait_task& task,
              std::vector<uint64_t>& layout);

}  // namespace plait::core

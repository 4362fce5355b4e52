// From a call that fails to the smallest one that still does, and the requirement that it breaks.
#pragma once

#include <functional>
#include <string>

#include "testing/conformance/spec.h"

namespace plait::conformance {

struct Trial {
  bool operator==(const Trial&) const = default;

  Spec spec;
  int ranks;
};

// Drops each feature that the failure does not need, then ranks, then elements.
Trial Shrink(Trial failing, const std::function<bool(const Trial&)>& fails);

// For a shrunk call, whose every feature is part of the cause: "EDG-2".
std::string BrokenRequirement(const Spec& spec);

}  // namespace plait::conformance

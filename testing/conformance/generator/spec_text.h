// A call as text that can be typed.
#pragma once

#include <string>
#include <string_view>

#include "testing/conformance/spec.h"

namespace plait::conformance {

// As --case takes it: "allreduce,count=17,type=uint8,in_place". Defaults are left out.
std::string FormatSpec(const Spec& spec);
// Throws tools::CannotRun for text that is no legal call.
Spec ParseSpec(std::string_view text);

}  // namespace plait::conformance

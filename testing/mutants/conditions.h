// The conditions of which triggers are made. Each is drawn as a true statement about one call, so
// any conjunction of those about the same call can be satisfied.
#pragma once

#include <functional>
#include <optional>
#include <span>
#include <string>

#include "testing/mutants/call.h"
#include "testing/mutants/random.h"

namespace plait::mutants {

struct Condition {
  std::string words;  // To follow "when".
  std::function<bool(const Call&)> holds;
};

// What else the trigger has.
struct Context {
  bool names_operation = false;
  bool varies_by_call = false;  // It has a condition that some calls of one operation do not meet.
};

struct Dimension {
  enum Class : uint8_t { kOperation, kArgument, kGroup, kCounter };
  const char* name;
  int weight;
  Class of;
  // Nothing, if the dimension does not apply to the call. The caller checks that the result holds.
  std::optional<Condition> (*draw)(const Call& call, const Context& context, Random& random);
};

std::span<const Dimension> Dimensions();

}  // namespace plait::mutants

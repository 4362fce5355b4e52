// A group's settings: the core's options and its plugin's.
#pragma once

#include <cstdint>
#include <map>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "plait/plait.h"

namespace plait::core {

std::span<const plait_option> CoreOptions();
// An option's value in `given`, in PLAIT_OPTIONS, or its default, for callers that have no group.
uint64_t CoreOptionFromEnvironment(std::string_view name, std::string_view given = {});
// The third value of the switch `check`.
constexpr uint64_t kStrictCheck = 2;

class Options {
 public:
  // Starts from the defaults. The declarations must outlive this.
  Options(std::string backend, std::span<const plait_option> declared);

  // Applies "key=value,key=value". `origin` says where the text came from, in errors.
  void Apply(std::string_view text, std::string_view origin);

  // Takes the value of each option that `other` has too.
  void Inherit(const Options& other);

  // Null if there is no such option.
  const char* Text(std::string_view name) const;
  uint64_t Number(std::string_view name) const;
  // "key=value" for each option that all ranks must agree on.
  std::vector<std::string> Shared() const;

 private:
  struct Value {
    const plait_option* declaration;
    std::string text{};
    uint64_t number = 0;
  };

  static void Assign(Value& value, std::string_view text);

  std::string backend_;
  std::map<std::string, Value, std::less<>> values_;
};

}  // namespace plait::core

// Describing a backend in words.
#pragma once

#include <array>
#include <string>
#include <vector>

#include "core/text/text.h"
#include "plait/plait.hpp"

namespace plait::tools {

inline plait_backend_info DescribeBackend(const std::string& backend) {
  plait_backend_info info{sizeof(plait_backend_info)};
  Check(plait_backend_describe(backend.c_str(), &info));
  return info;
}

inline std::vector<std::string> CapabilityNames(uint64_t capabilities) {
  // By bit.
  constexpr std::array kNames{"tagged",        "any_source",    "peer_isolation", "nan_wins",
                              "reproducible",  "self_checking", "on_device",      "subnormals",
                              "close_on_exec", "capture",       "coalescing"};
  std::vector<std::string> names;
  for (size_t bit = 0; bit < kNames.size(); ++bit) {
    if ((capabilities >> bit & 1) != 0) names.emplace_back(kNames[bit]);
  }
  return names;
}

// The kinds whose bits are set.
inline std::vector<std::string> KindNames(uint64_t kinds) {
  std::vector<std::string> names;
  for (plait_kind kind = 0; kind < 64; ++kind) {
    const char* const name = plait_name_format(PLAIT_KINDS, kind);
    if ((kinds >> kind & 1) != 0 && name != nullptr) names.emplace_back(name);
  }
  return names;
}

inline std::string Listing(const std::vector<std::string>& items) {
  return items.empty() ? "none" : core::Join(items);
}

}  // namespace plait::tools

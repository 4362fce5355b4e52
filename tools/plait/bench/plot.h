// A figure against message size, as SVG.
#pragma once

#include <cstdint>
#include <map>
#include <string>
#include <vector>

namespace plait::tools {

struct Series {
  std::string name;
  std::map<uint64_t, double> by_bytes;
};

// "64 B", "4 KiB", or "1000 B".
std::string SizeText(uint64_t bytes);

// Both axes are logarithmic, so zeros are left out. Empty if nothing remains.
std::string Plot(const std::string& title, const std::vector<Series>& all);

}  // namespace plait::tools

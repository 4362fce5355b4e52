// Adds the reader of flight-recorder dumps to the fuzzer.
#include <stdexcept>
#include <string>
#include <string_view>
#include <vector>

#include "plait/error.hpp"
#include "testing/fuzz/parsers.h"
#include "tools/plait/trace/trace.h"

namespace plait::fuzz {
namespace {

void ParseTrace(std::string_view input) {
  std::vector<trace::Dump> dumps;
  try {
    dumps.push_back(trace::ParseDump(input));
  } catch (const std::runtime_error& error) {
    throw Error(PLAIT_ERROR_INVALID, error.what());
  }
  trace::Diagnose(dumps);
  trace::Timeline(dumps);
}

std::vector<std::string> TraceSeeds() {
  return {
      R"({"format":"plait-trace","version":1,"group":"g","group_id":"1","backend":"b","rank":0,)"
      R"("size":2,"dumped_ns":9,"last_called":1,"forgotten":0,"failure":"","operations":[)"
      "\n"
      R"({"kind":"barrier","sequence":1,"call":"c","status":"timeout","start_ns":1,"end_ns":2})"
      "\n]}"};
}

// NOLINTNEXTLINE(bugprone-throwing-static-initialization)
[[maybe_unused]] const Parser& added =
    Parsers().emplace_back(Parser{"trace", ParseTrace, TraceSeeds});

}  // namespace
}  // namespace plait::fuzz

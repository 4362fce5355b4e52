#include <algorithm>
#include <map>

#include <nlohmann/json.hpp>

#include "tools/plait/trace/trace.h"

namespace plait::trace {

// A group is a process. Slices on one track must not overlap, so a rank gets as many tracks as it
// had operations under way at once.
std::string Timeline(const std::vector<Dump>& dumps) {
  using Json = nlohmann::json;
  int64_t origin = INT64_MAX;
  for (const Dump& dump : dumps) {
    for (const Operation& each : dump.operations) origin = std::min(origin, each.start_ns);
  }
  const auto microseconds = [](int64_t ns) { return static_cast<double>(ns) / 1000; };

  Json events = Json::array();
  std::map<std::string, size_t> processes;
  int next_track = static_cast<int>(dumps.size()) + 1;
  const auto name = [&](const char* what, size_t process, int track, const std::string& text) {
    events.push_back({{"ph", "M"},
                      {"name", what},
                      {"pid", process},
                      {"tid", track},
                      {"args", {{"name", text}}}});
  };
  for (const Dump& dump : dumps) {
    const auto [entry, added] = processes.emplace(dump.group_id, processes.size() + 1);
    const size_t process = entry->second;
    if (added) name("process_name", process, 0, "group " + dump.group);

    std::vector<Operation> operations = dump.operations;
    std::ranges::stable_sort(operations, {}, &Operation::start_ns);
    std::map<int, int64_t> busy_until;
    for (const Operation& each : operations) {
      const int64_t end = std::max(each.start_ns, each.end_ns.value_or(dump.dumped_ns));
      auto track = std::ranges::find_if(
          busy_until, [&](const auto& candidate) { return candidate.second <= each.start_ns; });
      if (track == busy_until.end()) {
        track = busy_until.try_emplace(next_track++).first;
        name("thread_name", process, track->first, "rank " + std::to_string(dump.rank));
      }
      track->second = end;
      events.push_back({{"ph", "X"},
                        {"name", each.kind},
                        {"pid", process},
                        {"tid", track->first},
                        {"ts", microseconds(each.start_ns - origin)},
                        {"dur", microseconds(end - each.start_ns)},
                        {"args", {{"call", each.call}, {"status", each.status}}}});
    }
  }
  return Json{{"traceEvents", events}, {"displayTimeUnit", "ns"}}.dump();
}

}  // namespace plait::trace

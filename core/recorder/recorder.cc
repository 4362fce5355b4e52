#include "core/recorder/recorder.h"

#include <unistd.h>

#include <filesystem>
#include <fstream>

#include <nlohmann/json.hpp>

#include "core/os/descriptor.h"

namespace plait::core {
namespace {

using Json = nlohmann::ordered_json;

constexpr int kFormatVersion = 1;

std::string Text(const Json& json) {
  return json.dump(-1, ' ', false, Json::error_handler_t::replace);
}

Json Entry(const Record& record, std::chrono::nanoseconds to_wall_clock) {
  const auto wall = [&](Time time) {
    return std::chrono::nanoseconds(time.time_since_epoch() + to_wall_clock).count();
  };
  const Call call = Unpack(record.call);
  const KindTraits& kind = kKinds[call.kind];
  Json entry{{"kind", kind.name}};
  if (kind.point_to_point()) {
    entry["peer"] = call.peer;
    entry["tag"] = record.tag;
  } else {
    entry["sequence"] = call.sequence;
  }
  entry["call"] = Describe(call);
  entry["status"] = kStatuses[record.status].name;
  entry["start_ns"] = wall(record.start);
  if (record.status != PLAIT_PENDING) entry["end_ns"] = wall(record.end);
  return entry;
}

}  // namespace

void Recorder::Dump(const std::string& directory, const DumpHeader& header,
                    std::span<const Record> pending) const {
  const auto now = std::chrono::system_clock::now().time_since_epoch();
  const std::chrono::nanoseconds to_wall_clock = now - Clock::now().time_since_epoch();
  std::string text = Text({{"format", "plait-trace"},
                           {"version", kFormatVersion},
                           {"group", header.group},
                           {"group_id", Hex(header.group_id)},
                           {"backend", header.backend},
                           {"rank", header.rank},
                           {"size", header.size},
                           {"pid", getpid()},
                           {"dumped_ns", std::chrono::nanoseconds(now).count()},
                           {"last_called", header.last_called},
                           {"forgotten", added_ - std::min(added_, kCapacity)},
                           {"failure", header.failure}});
  // The newest first, so that a file which was cut short keeps what matters most.
  std::vector<std::string> entries;
  for (const Record& record : pending) entries.push_back(Text(Entry(record, to_wall_clock)));
  for (uint64_t age = 1; age <= std::min(added_, kCapacity); ++age) {
    entries.push_back(Text(Entry(ring_[(added_ - age) % kCapacity], to_wall_clock)));
  }
  text.pop_back();
  text += Cat(",\"operations\":[\n", Join(entries, ",\n"), "\n]}\n");

  const std::string path = Cat(directory, "/plait-", Hex(header.group_id), "-", header.rank);
  std::error_code error;
  std::filesystem::create_directories(directory, error);
  std::ofstream file(path + ".part");
  file << text;
  file.close();
  if (!file || rename((path + ".part").c_str(), (path + ".json").c_str()) != 0) {
    FailWithErrno("cannot write a trace into ", Quote(directory));
  }
}

}  // namespace plait::core

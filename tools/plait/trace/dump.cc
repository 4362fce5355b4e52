#include <stdexcept>

#include <nlohmann/json.hpp>

#include "tools/plait/trace/trace.h"

namespace plait::trace {
namespace {

using Json = nlohmann::json;

constexpr int kNewestVersion = 1;
constexpr int kMaxRanks = 65536;

Json Parse(std::string_view text) { return Json::parse(text, nullptr, false); }

// The header has the first line to itself, and each operation has one after it.
Json Salvage(std::string_view text) {
  const size_t last_break = text.rfind('\n');
  std::string whole_lines(text.substr(0, last_break));
  whole_lines.erase(whole_lines.find_last_not_of(",\r\n ") + 1);
  return Parse(whole_lines + "]}");
}

int64_t Whole(const Json& object, const char* key) {
  const Json& value = object.at(key);
  if (!value.is_number_integer() || value.get<int64_t>() < 0 || value.get<int64_t>() == INT64_MAX) {
    throw std::runtime_error(std::string("its ") + key + " is " + value.dump());
  }
  return value.get<int64_t>();
}

std::optional<int64_t> WholeIfThere(const Json& object, const char* key) {
  return object.contains(key) ? std::optional(Whole(object, key)) : std::nullopt;
}

Dump Read(const Json& json, bool truncated) {
  if (!json.is_object() || json.value("format", "") != "plait-trace") {
    throw std::runtime_error("it is not a Plait trace, or was cut short within its first line");
  }
  if (const int64_t version = Whole(json, "version"); version > kNewestVersion) {
    throw std::runtime_error("its format version is " + std::to_string(version) +
                             "; read it with the newer Plait that wrote it");
  }
  if (Whole(json, "size") > kMaxRanks || Whole(json, "rank") >= Whole(json, "size")) {
    throw std::runtime_error("its rank or size is out of range");
  }
  Dump dump{json.at("group"),
            json.at("group_id"),
            json.at("backend"),
            json.at("rank"),
            json.at("size"),
            Whole(json, "dumped_ns"),
            Whole(json, "last_called"),
            json.at("failure"),
            {},
            truncated,
            !truncated && Whole(json, "forgotten") == 0};
  for (const Json& entry : json.at("operations")) {
    dump.operations.push_back({entry.at("kind"), entry.at("call"), entry.at("status"),
                               WholeIfThere(entry, "sequence"),
                               WholeIfThere(entry, "tag").value_or(0), Whole(entry, "start_ns"),
                               WholeIfThere(entry, "end_ns")});
  }
  return dump;
}

}  // namespace

Dump ParseDump(std::string_view text) {
  try {
    const Json whole = Parse(text);
    return whole.is_discarded() ? Read(Salvage(text), true) : Read(whole, false);
  } catch (const Json::exception& error) {
    throw std::runtime_error(std::string("it is damaged: ") + error.what());
  }
}

}  // namespace plait::trace

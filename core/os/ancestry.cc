#include "core/os/ancestry.h"

#include <fstream>

#include "core/text/text.h"

namespace plait::core {
namespace {

// "0" if there is none.
std::string ParentProcess(const std::string& process) {
  constexpr std::string_view kField = "PPid:";
  std::ifstream status(Cat("/proc/", process, "/status"));
  for (std::string line; std::getline(status, line);) {
    if (line.starts_with(kField)) return std::string(Trim(line.substr(kField.size())));
  }
  return "0";
}

}  // namespace

std::vector<std::vector<std::string>> ReadAncestry(const char* file) {
  std::vector<std::vector<std::string>> ancestry;
  for (std::string process = "self"; process != "0"; process = ParentProcess(process)) {
    std::ifstream words(Cat("/proc/", process, "/", file));
    if (!words) break;
    std::vector<std::string>& read = ancestry.emplace_back();
    for (std::string word; std::getline(words, word, '\0');) read.push_back(std::move(word));
  }
  return ancestry;
}

}  // namespace plait::core

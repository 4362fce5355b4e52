#include "tools/support/report.h"

#include <sys/utsname.h>
#include <unistd.h>

#include <array>
#include <cmath>
#include <ctime>
#include <filesystem>
#include <fstream>

#include <nlohmann/json.hpp>

#include "tools/support/arguments.h"
#include "tools/support/job.h"

namespace plait::tools {
namespace {

constexpr std::string_view kHead = R"(<!doctype html>
<html lang="en">
<meta charset="utf-8">
<meta name="viewport" content="width=device-width, initial-scale=1">
<meta http-equiv="Content-Security-Policy" content="default-src 'none'; style-src 'unsafe-inline'">
<style>
body { font: 15px/1.45 system-ui, sans-serif; color: #1b1f23; background: #fff;
       margin: 2em auto; max-width: 72em; padding: 0 1em; overflow-wrap: anywhere }
table { border-collapse: collapse; margin: 1em 0; width: 100% }
th, td { border-top: 1px solid #ddd; padding: .3em .7em; text-align: left; vertical-align: top }
th, .word { overflow-wrap: normal; white-space: nowrap }
pre { background: #f6f8fa; padding: .8em; white-space: pre-wrap }
svg { width: 35em; max-width: 100% }
.facts th { width: 10em }
.numbers td, .numbers th { text-align: right; font-variant-numeric: tabular-nums }
.verdict { border: 2px solid; border-radius: .4em; padding: .2em 1em }
.passed { color: #176b2c }
.failed { color: #b3261e }
.skipped, .not_run, .partial { color: #7a5200 }
.not_chosen, small { color: #57606a }
</style>
)";

// Arm gives only a part's number.
std::string ProcessorName() {
  std::ifstream info("/proc/cpuinfo");
  for (std::string line; std::getline(info, line);) {
    const size_t colon = line.find(": ");
    if (colon == std::string::npos) continue;
    if (line.starts_with("model name")) return line.substr(colon + 2);
    if (line.starts_with("CPU part")) return "CPU part " + line.substr(colon + 2);
  }
  return "an unknown processor";
}

}  // namespace

std::string DescribeMachine() {
  utsname system{};
  uname(&system);
  const double bytes = 1.0 * sysconf(_SC_PHYS_PAGES) * sysconf(_SC_PAGESIZE);
  return ProcessorName() + ", " + std::to_string(UsableCpus().size()) + " of " +
         std::to_string(sysconf(_SC_NPROCESSORS_ONLN)) + " processors, " +
         std::to_string(std::lround(bytes / (1 << 30))) + " GiB, " + system.sysname + " " +
         system.release + " " + system.machine;
}

std::string TimeNow() {
  const std::time_t now = std::time(nullptr);
  std::tm parts{};
  std::array<char, 32> text{};
  std::strftime(text.data(), text.size(), "%FT%TZ", gmtime_r(&now, &parts));
  return text.data();
}

std::string Markup(std::string_view text) {
  using nlohmann::json;
  // The trip through JSON replaces bytes that are not UTF-8.
  const auto valid =
      json::parse(json(Printable(text)).dump(-1, ' ', false, json::error_handler_t::replace))
          .get<std::string>();
  std::string escaped;
  for (const char c : valid) {
    const bool special = std::string_view("<>&\"'").find(c) != std::string_view::npos;
    escaped += special ? "&#" + std::to_string(c) + ";" : std::string(1, c);
    // XML has no way to write these two.
    if (escaped.ends_with("\uFFFE") || escaped.ends_with("\uFFFF")) escaped.back() = '\xbd';
  }
  return escaped;
}

std::string Page(std::string_view title, std::string_view body) {
  return std::string(kHead) + "<title>" + Markup(title) + "</title>\n<h1>" + Markup(title) +
         "</h1>\n" + std::string(body) + "</html>\n";
}

std::string FactTable(const std::vector<std::pair<std::string, std::string>>& facts) {
  std::string table = "<table class='facts'>\n";
  for (const auto& [name, value] : facts) {
    if (!value.empty()) table += "<tr><th>" + Markup(name) + "<td>" + Markup(value) + "\n";
  }
  return table + "</table>\n";
}

std::string CheckReportPath(const std::string& path) {
  const std::filesystem::path file = std::filesystem::absolute(path);
  if (is_directory(file) || access((exists(file) ? file : file.parent_path()).c_str(), W_OK) != 0) {
    throw CannotRun("cannot write the report \"" + path + "\"; check its directory");
  }
  return Fold(file.extension().string());
}

void WriteReport(const std::string& path, std::string_view contents) {
  if (!(std::ofstream(path) << contents << std::flush)) {
    throw CannotRun("cannot write the report \"" + path + "\"");
  }
}

}  // namespace plait::tools

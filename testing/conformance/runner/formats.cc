#include "testing/conformance/runner/formats.h"

#include <array>
#include <sstream>

#include <nlohmann/json.hpp>

#include "testing/conformance/runner/explanation.h"
#include "tools/support/arguments.h"
#include "tools/support/backends.h"
#include "tools/support/report.h"

namespace plait::conformance {
namespace {

using Json = nlohmann::ordered_json;
using tools::Listing;
using tools::Markup;

constexpr int kFormatVersion = 1;
constexpr std::array kOutcomeNames{"passed", "failed", "skipped", "not_run", "not_chosen"};
constexpr std::array kOutcomeWords{"passed", "FAILED", "skipped", "not run", "not chosen"};

const char* Name(Outcome outcome) { return kOutcomeNames[static_cast<size_t>(outcome)]; }
const char* Word(Outcome outcome) { return kOutcomeWords[static_cast<size_t>(outcome)]; }

std::string Text(const Json& json, int indent = -1) {
  return json.dump(indent, ' ', false, Json::error_handler_t::replace);
}

Json HostsAsJson(const Report& report) {
  Json hosts = Json::array();
  for (size_t i = 0; i < report.hosts.size(); ++i) {
    const Host& host = report.hosts[i];
    Json libraries = Json::array();
    for (const auto& [path, library] : report.inventories[i].libraries) {
      libraries.push_back(
          {{"path", path}, {"build_id", library.build_id}, {"sha256", library.sha256}});
    }
    hosts.push_back({{"name", host.name},
                     {"hardware", host.hardware},
                     {"ranks", host.slots},
                     {"libraries", libraries},
                     {"variables", report.inventories[i].variables}});
  }
  return hosts;
}

Json Facts(const Report& report) {
  const Description& backend = report.backend;
  Json undeclared = Json::array();
  for (const UndeclaredCapability& each : report.Undeclared()) {
    undeclared.push_back(
        {{"name", each.name}, {"supplied_by_core", each.supplied_by_core}, {"skips", each.skips}});
  }
  return {{"format", "plait-conformance"},
          {"version", kFormatVersion},
          {"verdict", report.Verdict()},
          {"headline", report.Headline()},
          {"full", report.Omissions().empty()},
          {"omissions", report.Omissions()},
          {"date", report.date},
          {"plait", plait_version()},
          {"backend", backend.name},
          {"backend_version", backend.version},
          {"backend_abi", backend.abi},
          {"wire_version", backend.wire_version},
          {"path", backend.path},
          {"sha256", backend.sha256},
          {"capabilities", tools::CapabilityNames(backend.capabilities)},
          {"undeclared", undeclared},
          {"native", tools::KindNames(backend.native_kinds)},
          {"core_built", tools::KindNames(~backend.native_kinds)},
          {"devices", backend.devices},
          {"options", report.options},
          {"level", report.level},
          {"filter", report.filter},
          {"ranks", report.ranks},
          {"only_case", report.only_case},
          {"thresholds", report.thresholds},
          {"minutes", report.minutes},
          {"hosts", HostsAsJson(report)},
          {"seed", report.seed}};
}

std::string AsJson(const Report& report) {
  Json json = Facts(report);
  for (const Outcome outcome :
       {Outcome::kPassed, Outcome::kFailed, Outcome::kSkipped, Outcome::kNotRun}) {
    json[Name(outcome)] = report.Count(outcome);
  }
  for (const Requirement& each : report.Requirements()) {
    json["requirements"].push_back(
        {{"id", each.id}, {"text", each.text}, {"outcome", Name(each.outcome)}});
  }
  for (const Entry& entry : report.entries) {
    json["tests"].push_back(
        {{"requirement", entry.requirement},
         {"test", entry.test},
         {"ranks", entry.placement.slots.size()},
         {"placement", entry.placement.name},
         {"outcome", Name(entry.outcome)},
         {"rule", entry.outcome == Outcome::kFailed ? RequirementText(entry.requirement) : ""},
         {"message", entry.message},
         {"seconds", entry.seconds}});
  }
  return Text(json, 2) + "\n";
}

// A requirement that was not chosen is a skipped case, so that a viewer shows the gap.
std::string AsJunit(const Report& report) {
  std::ostringstream cases;
  int left_out = 0;
  for (const Requirement& requirement : report.Requirements()) {
    if (requirement.entries.empty()) {
      ++left_out;
      cases << "<testcase classname='" << requirement.id
            << "' name='all'><skipped message='this run did not choose it'/></testcase>\n";
    }
    for (const Entry* entry : requirement.entries) {
      cases << "<testcase classname='" << requirement.id << "' name='" << entry->test << "/"
            << entry->Group() << "' time='" << std::fixed << entry->seconds << "'>";
      if (entry->outcome == Outcome::kFailed) {
        cases << "<failure message='" << Markup(requirement.text) << "'>" << Markup(entry->message)
              << "</failure>";
      } else if (entry->outcome != Outcome::kPassed) {
        cases << "<skipped message='" << Markup(entry->message) << "'/>";
      }
      cases << "</testcase>\n";
    }
  }
  std::ostringstream out;
  out << "<?xml version='1.0' encoding='UTF-8'?>\n<testsuites>\n<testsuite name='"
      << Markup(report.backend.name) << (report.Omissions().empty() ? ", full" : ", PARTIAL")
      << " run: " << Markup(report.Scope()) << "' tests='" << report.entries.size() + left_out
      << "' failures='" << report.Count(Outcome::kFailed) << "' skipped='"
      << report.Count(Outcome::kSkipped) + report.Count(Outcome::kNotRun) + left_out
      << "'>\n<properties>\n";
  const Json facts = Facts(report);
  for (const auto& [name, value] : facts.items()) {
    out << "<property name='" << name << "' value='"
        << Markup(value.is_string() ? value.get<std::string>() : Text(value)) << "'/>\n";
  }
  return out.str() + "</properties>\n" + cases.str() + "</testsuite>\n</testsuites>\n";
}

std::string UndeclaredInWords(const Report& report) {
  std::string text;
  for (const UndeclaredCapability& each : report.Undeclared()) {
    text.append(text.empty() ? "" : "; ").append(each.name);
    if (each.supplied_by_core) text += ", which the core supplies";
    if (!each.skips.empty()) text += ", which skips tests of " + Listing(each.skips);
  }
  return text;
}

std::string InventoriesAsHtml(const Report& report) {
  std::string html;
  for (size_t i = 0; i < report.hosts.size(); ++i) {
    const std::string where = " on " + Markup(report.hosts[i].name) + "</h2>\n<pre>";
    html += "<h2>Libraries" + where;
    for (const auto& [path, library] : report.inventories[i].libraries) {
      html += Markup(path) + (library.build_id.empty() ? "\n    SHA-256 " + library.sha256
                                                       : "\n    build id " + library.build_id);
      html += "\n";
    }
    html += "</pre>\n<h2>Environment variables" + where;
    for (const auto& [name, value] : report.inventories[i].variables) {
      html += Markup(name) + "=" + Markup(value) + "\n";
    }
    html += report.inventories[i].variables.empty() ? "None.</pre>\n" : "</pre>\n";
  }
  return html;
}

std::string FactsAsHtml(const Report& report) {
  const Description& backend = report.backend;
  std::vector<std::pair<std::string, std::string>> facts{
      {"Backend", backend.name + " " + backend.version},
      {"Built for", backend.abi.empty() ? ""
                                        : "ABI " + backend.abi + ", wire version " +
                                              std::to_string(backend.wire_version)},
      {"File", backend.path},
      {"SHA-256", backend.sha256},
      {"Capabilities", Listing(tools::CapabilityNames(backend.capabilities))},
      {"Not declared", UndeclaredInWords(report)},
      {"Native", Listing(tools::KindNames(backend.native_kinds))},
      {"The core's", Listing(tools::KindNames(~backend.native_kinds))},
      {"Devices", backend.devices}};
  for (const Host& host : report.hosts) {
    facts.emplace_back("Host", host.name + ": " + host.hardware);
  }
  std::vector<std::string> thresholds;
  for (const uint64_t bytes : report.thresholds) thresholds.push_back(std::to_string(bytes));
  facts.insert(facts.end(),
               {{"Run", report.Scope()},
                {"Minutes", report.minutes == 0 ? "" : Text(report.minutes)},
                {"Thresholds", thresholds.empty() ? "" : Listing(thresholds) + " bytes"},
                {"Options", report.options},
                {"Seed", std::to_string(report.seed)},
                {"Date", report.date},
                {"Plait", plait_version()},
                {"Report format", std::to_string(kFormatVersion)}});
  return tools::FactTable(facts);
}

// A line for each test, with its group sizes and any reason.
void ListTests(const Requirement& requirement, std::ostream& out) {
  for (size_t at = 0; at < requirement.entries.size(); ++at) {
    const Entry& entry = *requirement.entries[at];
    const bool first = at == 0 || requirement.entries[at - 1]->test != entry.test;
    const bool last =
        at + 1 == requirement.entries.size() || requirement.entries[at + 1]->test != entry.test;
    if (first) out << "<div>" << entry.test << ":";
    out << " <span class='" << Name(entry.outcome) << "'>" << entry.Group()
        << (entry.outcome == Outcome::kFailed || entry.outcome == Outcome::kNotRun
                ? std::string("&nbsp;") + Word(entry.outcome)
                : "")
        << "</span>";
    if (last && (entry.outcome == Outcome::kSkipped || entry.outcome == Outcome::kNotRun)) {
      out << "<br><small>" << Word(entry.outcome) << ": " << Markup(entry.message) << "</small>";
    }
    if (last) out << "</div>";
  }
}

std::string AsHtml(const Report& report) {
  const std::string verdict = report.Verdict();
  std::ostringstream out;
  out << "<div class='verdict " << (verdict == "conforms" ? "passed" : verdict) << "'><h2>"
      << report.Headline() << "</h2><p>" << report.Totals() << ".</p>\n";
  for (const std::string& omission : report.Omissions()) {
    out << "<p>Not a full run: " << Markup(omission) << ".</p>\n";
  }
  out << "</div>\n" << FactsAsHtml(report);
  if (verdict == "failed") out << "<h2>Failures</h2>\n";
  for (const Finding& finding : Findings(report.entries)) {
    out << "<h3 class='failed'>" << Markup(finding.title)
        << "</h3><p>Broken rule: " << Markup(RequirementText(finding.first->requirement))
        << "</p><pre>" << Markup(finding.message) << "</pre>\n";
  }
  out << "<h2>Requirements</h2>\n<table><tr><th><th>Requirement<th>Result<th>Tests, and their "
         "group sizes\n";
  for (const Requirement& requirement : report.Requirements()) {
    out << "<tr><th>" << requirement.id << "<td>" << Markup(requirement.text) << "<td class='word "
        << Name(requirement.outcome) << "'>" << Word(requirement.outcome) << "<td>";
    ListTests(requirement, out);
    out << "\n";
  }
  return tools::Page("Plait conformance: " + report.backend.name,
                     out.str() + "</table>\n" + InventoriesAsHtml(report));
}

auto FormatFor(const std::string& path) {
  const std::string extension = tools::CheckReportPath(path);
  if (extension == ".json") return AsJson;
  if (extension == ".xml") return AsJunit;
  if (extension == ".html") return AsHtml;
  throw tools::CannotRun("--report is \"" + path + "\"; end its name in .json, .xml or .html");
}

}  // namespace

void CheckReportFile(const std::string& path) { FormatFor(path); }

void WriteReportFile(const Report& report, const std::string& path) {
  tools::WriteReport(path, FormatFor(path)(report));
}

}  // namespace plait::conformance

#include "testing/conformance/runner/explanation.h"

#include <algorithm>
#include <csignal>
#include <numeric>
#include <sstream>
#include <tuple>

#include "testing/conformance/generator/spec_text.h"
#include "tools/support/arguments.h"
#include "tools/support/backends.h"

namespace plait::conformance {
namespace {

constexpr const char* kIndent = "    ";
constexpr const char* kOwnRank = "R";
constexpr const char* kDigits = "0123456789";

// Sorts the likely cause first: a rank that crashed or hung, or else the first rank to fail.
auto OrderOfBlame(const Result& result) {
  const bool failed = result.failure.number != 0;
  const int kind = result.hung ? 1 : result.problem == kFailed ? 2 : result.bystander ? 3 : 0;
  return std::tuple(kind == 3 && failed ? 2 : kind, !failed, result.failure.lost_peer,
                    result.failure.number);
}

std::string ExplainFault(const Result& result) {
  if ((result.signal != SIGSEGV && result.signal != SIGBUS) || result.call.number == 0) return "";
  try {
    const Spec spec = ParseSpec(result.call.text);
    if (spec.guard == Guard::kNone) return "";
    return "The call was " + Describe(spec) + ".\nSo the backend probably " +
           (spec.read_only ? "wrote to the input, or " : "") +
           "read or wrote outside a buffer. Even one byte faults there.\n";
  } catch (const tools::CannotRun&) {
    return "";  // A faulty plugin has written over the rank's log.
  }
}

// What a rank's paragraph says after the rank's number.
std::string DescribeResult(const Result& result) {
  std::string description = result.problem + "\n";
  std::istringstream lines(ExplainFault(result) + result.output);
  std::string previous;
  for (std::string line; std::getline(lines, line); previous = line) {
    if (!line.empty() && line != previous) description.append(kIndent).append(line).append("\n");
  }
  return description;
}

// Splits text into alternating words and rank numbers: "from rank ", "2", " of 3".
std::vector<std::string> SplitAtRanks(const std::string& text) {
  constexpr std::string_view kWord = "rank ";
  std::vector<std::string> parts;
  size_t start = 0;
  for (size_t at = 0; (at = text.find(kWord, at)) != std::string::npos;) {
    at += kWord.size();
    const size_t end = std::min(text.find_first_not_of(kDigits, at), text.size());
    if (end == at) continue;
    parts.insert(parts.end(), {text.substr(start, at - start), text.substr(at, end - at)});
    start = end;
  }
  parts.push_back(text.substr(start));
  return parts;
}

// One paragraph for all the ranks whose descriptions differ only in their own rank number.
class Paragraph {
 public:
  Paragraph(int rank, const std::string& description)
      : ranks_{rank}, parts_(SplitAtRanks(description)) {}

  // Adds a rank. Returns false if its description differs in any other way.
  bool Join(int rank, const std::string& description) {
    std::vector<std::string> parts = SplitAtRanks(description);
    if (parts.size() != parts_.size()) return false;
    for (size_t i = 0; i < parts.size(); ++i) {
      if (parts[i] == parts_[i]) continue;
      const bool is_own_so_far =
          parts_[i] == kOwnRank || (ranks_.size() == 1 && parts_[i] == std::to_string(ranks_[0]));
      if (!is_own_so_far || parts[i] != std::to_string(rank)) return false;
      parts[i] = kOwnRank;
    }
    parts_ = std::move(parts);
    ranks_.insert(std::ranges::upper_bound(ranks_, rank), rank);
    return true;
  }

  std::string Text() const {
    std::vector<std::string> numbers;
    for (const int rank : ranks_) numbers.push_back(std::to_string(rank));
    const char* const subject = ranks_.size() == 1                          ? "rank "
                                : std::ranges::count(parts_, kOwnRank) != 0 ? "each rank R of "
                                                                            : "each rank of ";
    return std::accumulate(parts_.begin(), parts_.end(), subject + tools::Listing(numbers) + " ");
  }

 private:
  std::vector<int> ranks_;
  std::vector<std::string> parts_;
};

// Identifies a failure across group sizes: the text through the first rank's first finding, without
// numbers or the list of ranks.
std::string FailureSignature(const std::string& message) {
  std::string signature;
  std::istringstream lines(message);
  bool in_paragraph = false;
  for (std::string line; std::getline(lines, line);) {
    if (in_paragraph && !line.starts_with(kIndent)) break;
    std::istringstream words(line);
    for (std::string word; words >> word;) {
      const bool is_number = word.find_first_of(kDigits) <= 1 ||
                             word.substr(0, word.find_first_of(":,;.'")) == kOwnRank;
      const bool lists_ranks = word == "each" || word == "of" || word.starts_with("rank");
      if (!is_number && !lists_ranks) signature += word;
    }
    if (in_paragraph) break;
    in_paragraph = line.starts_with("rank ") || line.starts_with("each rank ");
  }
  return signature;
}

}  // namespace

std::string ExplainFailure(const std::vector<Result>& results) {
  std::vector<int> ranks(results.size());
  std::iota(ranks.begin(), ranks.end(), 0);
  std::ranges::stable_sort(ranks, {}, [&](int rank) { return OrderOfBlame(results[rank]); });
  std::vector<Paragraph> paragraphs;
  for (const int rank : ranks) {
    if (results[rank].problem.empty()) continue;
    const std::string description = DescribeResult(results[rank]);
    const auto joins = [&](Paragraph& paragraph) { return paragraph.Join(rank, description); };
    if (std::ranges::none_of(paragraphs, joins)) paragraphs.emplace_back(rank, description);
  }
  std::string explanation;
  for (const Paragraph& paragraph : paragraphs) explanation += paragraph.Text();
  return explanation;
}

std::vector<Finding> Findings(std::span<const Entry> entries) {
  std::vector<std::pair<std::string, std::vector<const Entry*>>> causes;
  for (const Entry& entry : entries) {
    if (entry.outcome != Outcome::kFailed) continue;
    const std::string cause = entry.requirement + entry.test + FailureSignature(entry.message);
    auto same = std::ranges::find(causes, cause, [](const auto& each) { return each.first; });
    if (same == causes.end()) same = causes.insert(same, {cause, {}});
    same->second.push_back(&entry);
  }
  std::vector<Finding> findings;
  for (const auto& [cause, alike] : causes) {
    std::vector<std::string> groups;
    for (const Entry* entry : alike) groups.push_back(entry->Group());
    const Entry& first = *alike.front();
    findings.push_back(
        {&first,
         first.requirement + " " + first.test + " with " + tools::Listing(groups) +
             (tools::Listing(groups) == "1" ? " rank" : " ranks"),
         (alike.size() == 1 ? "" : "All failed alike. With " + first.Group() + " ranks:\n") +
             first.message});
  }
  return findings;
}

}  // namespace plait::conformance

#include "testing/conformance/assertions.h"

#include <cctype>
#include <cmath>

namespace plait::conformance {

std::string StatusName(plait_status status) {
  const char* const known = plait_name_format(PLAIT_STATUSES, status);
  if (known == nullptr) return "a status that plait.h does not have";
  std::string name = known;
  for (char& letter : name) letter = static_cast<char>(std::toupper(letter));
  return (status > PLAIT_PENDING ? "PLAIT_ERROR_" : "PLAIT_") + name;
}

::testing::AssertionResult FailsWith(const std::function<void()>& call, plait_status status,
                                     const std::vector<std::string>& words) {
  try {
    call();
  } catch (const Error& error) {
    if (error.status() != status) {
      return ::testing::AssertionFailure()
             << "a call should have failed with " << StatusName(status) << ", but failed with "
             << StatusName(error.status()) << ": " << error.what();
    }
    for (const std::string& word : words) {
      if (std::string_view(error.what()).find(word) != std::string_view::npos) continue;
      return ::testing::AssertionFailure() << "a call rightly failed, but its error should say \""
                                           << word << "\": " << error.what();
    }
    return ::testing::AssertionSuccess() << error.what();
  }
  return ::testing::AssertionFailure()
         << "a call should have failed with " << StatusName(status) << ", but succeeded";
}

namespace assertions {

// NOLINTNEXTLINE(misc-unconventional-assign-operator)
void Reporter::operator=(const Failure& failure) const {
  const bool both = !failure.words.empty() && !failure.detail.empty();
  // A message that is a whole sentence stands by itself. Any other introduces the values.
  const std::string text = !both                          ? failure.words + failure.detail
                           : failure.words.ends_with('.') ? failure.detail + "\n" + failure.words
                                                          : failure.words + ": " + failure.detail;
  using Part = ::testing::TestPartResult;
  GTEST_MESSAGE_AT_(nullptr, -1, text.c_str(),
                    fatal ? Part::kFatalFailure : Part::kNonFatalFailure);
}

FailureWithoutWords Contrast(const std::string& found, const char* relation,
                             const std::string& expected) {
  if (found.empty() || expected.empty()) return {};
  return {"found " + found + ", expected " + relation + expected};
}

std::optional<FailureWithoutWords> Near(double found, double expected, double tolerance) {
  if (std::abs(found - expected) <= tolerance) return std::nullopt;
  return Contrast(Text(found), "", Text(expected) + " to within " + Text(tolerance));
}

std::optional<Failure> Holds(const ::testing::AssertionResult& result) {
  if (result) return std::nullopt;
  return Failure{result.message()};
}

}  // namespace assertions
}  // namespace plait::conformance

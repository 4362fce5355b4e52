// GoogleTest's assertions, redefined for readers who do not have the suite's source. A failure
// prints words and values, and never an expression, a file or a line:
//
//   EXPECT_EQ(result.source, 2) << "the receive reports the wrong source";
//   the receive reports the wrong source: found 1, expected 2
//
// An assertion without words does not compile, unless it is given an AssertionResult, which has its
// own. Nor does an assertion that is not redefined here.
#pragma once

#include <chrono>
#include <functional>
#include <optional>
#include <string>
#include <vector>

#include <gtest/gtest.h>

#include "plait/plait.hpp"

namespace plait::conformance {

// "PLAIT_ERROR_TIMEOUT".
std::string StatusName(plait_status status);

// That the call throws `status`, with all of `words` in its message.
::testing::AssertionResult FailsWith(const std::function<void()>& call, plait_status status,
                                     const std::vector<std::string>& words = {});

namespace assertions {

struct Failure {
  template <typename T>
  Failure& operator<<(const T& more) {
    words += (::testing::Message() << more).GetString();
    return *this;
  }

  std::string detail{};
  std::string words{};
};

struct FailureWithoutWords {
  template <typename T>
  Failure operator<<(const T& words) const {
    return Failure{detail} << words;
  }

  std::string detail{};
};

// Assignment binds less tightly than <<, so this sees the failure after its words were added.
// NOLINTBEGIN(misc-unconventional-assign-operator)
struct Reporter {
  void operator=(const Failure& failure) const;
  void operator=(const FailureWithoutWords&) const = delete;  // Add << "what went wrong".

  bool fatal;
};
// NOLINTEND(misc-unconventional-assign-operator)

// Empty for a value that would mean nothing to the reader.
template <typename T>
std::string Text(const T& value) {
  // NOLINTNEXTLINE(bugprone-branch-clone): the branches differ once they are instantiated.
  if constexpr (std::is_integral_v<T> && !std::is_same_v<T, bool>) {
    return std::to_string(value);
  } else if constexpr (std::is_floating_point_v<T> || std::is_convertible_v<T, std::string>) {
    return ::testing::PrintToString(value);
  } else if constexpr (requires { typename T::period; }) {
    return std::to_string(std::chrono::round<std::chrono::milliseconds>(value).count()) + " ms";
  } else if constexpr (requires { value.has_value(); }) {
    return value ? Text(*value) : "none";
  } else if constexpr (requires { value.begin(); }) {
    std::string list;
    for (const auto& each : value) list += (list.empty() ? "" : ", ") + Text(each);
    return "[" + list + "]";
  } else {
    return "";
  }
}

FailureWithoutWords Contrast(const std::string& found, const char* relation,
                             const std::string& expected);

template <typename Holds, typename Found, typename Expected>
std::optional<FailureWithoutWords> Compare(const Found& found, const char* relation,
                                           const Expected& expected) {
  if (Holds()(found, expected)) return std::nullopt;
  if constexpr (std::is_same_v<Expected, decltype(PLAIT_OK)>) {
    return Contrast(StatusName(found), relation, StatusName(expected));
  } else {
    return Contrast(Text(found), relation, Text(expected));
  }
}

std::optional<FailureWithoutWords> Near(double found, double expected, double tolerance);

std::optional<Failure> Holds(const ::testing::AssertionResult& result);

template <typename T>
std::optional<FailureWithoutWords> Holds(const T& condition) {
  if (condition) return std::nullopt;
  return FailureWithoutWords{};
}

}  // namespace assertions
}  // namespace plait::conformance

// GoogleTest's other assertions all end in the first two.
#undef GTEST_FATAL_FAILURE_
#undef GTEST_NONFATAL_FAILURE_
#undef SCOPED_TRACE
#undef ADD_FAILURE
#undef FAIL
#undef ASSERT_NO_FATAL_FAILURE
#undef EXPECT_TRUE
#undef ASSERT_TRUE
#undef EXPECT_FALSE
#undef ASSERT_FALSE
#undef EXPECT_EQ
#undef ASSERT_EQ
#undef EXPECT_NE
#undef ASSERT_NE
#undef EXPECT_LT
#undef ASSERT_LT
#undef EXPECT_LE
#undef ASSERT_LE
#undef EXPECT_GT
#undef ASSERT_GT
#undef EXPECT_GE
#undef ASSERT_GE
#undef EXPECT_NEAR
#undef ASSERT_NEAR

// NOLINTBEGIN(bugprone-macro-parentheses)
#define PLAIT_GO_ON \
  ::plait::conformance::assertions::Reporter { false }
#define PLAIT_RETURN \
  return ::plait::conformance::assertions::Reporter { true }
// The switch keeps a following `else` from joining this `if`.
#define PLAIT_CHECK(then, ...)                                                            \
  switch (0)                                                                              \
  default:                                                                                \
    if (auto failed_check = ::plait::conformance::assertions::__VA_ARGS__; !failed_check) \
      ;                                                                                   \
    else                                                                                  \
      then = *failed_check

#define ADD_FAILURE() PLAIT_GO_ON = ::plait::conformance::assertions::FailureWithoutWords()
#define FAIL() PLAIT_RETURN = ::plait::conformance::assertions::FailureWithoutWords()
#define ASSERT_NO_FATAL_FAILURE(...) \
  if ((__VA_ARGS__), ::testing::Test::HasFatalFailure()) return

#define EXPECT_TRUE(...) PLAIT_CHECK(PLAIT_GO_ON, Holds(__VA_ARGS__))
#define ASSERT_TRUE(...) PLAIT_CHECK(PLAIT_RETURN, Holds(__VA_ARGS__))
#define EXPECT_FALSE(...) PLAIT_CHECK(PLAIT_GO_ON, Holds(!static_cast<bool>(__VA_ARGS__)))
#define ASSERT_FALSE(...) PLAIT_CHECK(PLAIT_RETURN, Holds(!static_cast<bool>(__VA_ARGS__)))
// The value that was found comes first.
#define EXPECT_EQ(a, b) PLAIT_CHECK(PLAIT_GO_ON, Compare<std::equal_to<>>(a, "", b))
#define ASSERT_EQ(a, b) PLAIT_CHECK(PLAIT_RETURN, Compare<std::equal_to<>>(a, "", b))
#define EXPECT_NE(a, b) PLAIT_CHECK(PLAIT_GO_ON, Compare<std::not_equal_to<>>(a, "other than ", b))
#define ASSERT_NE(a, b) PLAIT_CHECK(PLAIT_RETURN, Compare<std::not_equal_to<>>(a, "other than ", b))
#define EXPECT_LT(a, b) PLAIT_CHECK(PLAIT_GO_ON, Compare<std::less<>>(a, "less than ", b))
#define ASSERT_LT(a, b) PLAIT_CHECK(PLAIT_RETURN, Compare<std::less<>>(a, "less than ", b))
#define EXPECT_LE(a, b) PLAIT_CHECK(PLAIT_GO_ON, Compare<std::less_equal<>>(a, "at most ", b))
#define ASSERT_LE(a, b) PLAIT_CHECK(PLAIT_RETURN, Compare<std::less_equal<>>(a, "at most ", b))
#define EXPECT_GT(a, b) PLAIT_CHECK(PLAIT_GO_ON, Compare<std::greater<>>(a, "more than ", b))
#define ASSERT_GT(a, b) PLAIT_CHECK(PLAIT_RETURN, Compare<std::greater<>>(a, "more than ", b))
#define EXPECT_GE(a, b) PLAIT_CHECK(PLAIT_GO_ON, Compare<std::greater_equal<>>(a, "at least ", b))
#define ASSERT_GE(a, b) PLAIT_CHECK(PLAIT_RETURN, Compare<std::greater_equal<>>(a, "at least ", b))
#define EXPECT_NEAR(a, b, tolerance) PLAIT_CHECK(PLAIT_GO_ON, Near(a, b, tolerance))
#define ASSERT_NEAR(a, b, tolerance) PLAIT_CHECK(PLAIT_RETURN, Near(a, b, tolerance))
// NOLINTEND(bugprone-macro-parentheses)

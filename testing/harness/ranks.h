// Runs a test's body in several real processes.
#pragma once

#include <sys/types.h>

#include <functional>
#include <string>

#include <gtest/gtest.h>

#include "plait/plait.hpp"

namespace plait::testing {

// Tests shorten their longest work under these.
#if defined(__SANITIZE_ADDRESS__) || defined(__SANITIZE_THREAD__)
constexpr bool kSanitized = true;
#else
constexpr bool kSanitized = false;
#endif

// Runs `body` in a forked child, which exits with 1 if it throws or an expectation fails. The
// caller must have no other threads.
pid_t Fork(const std::function<void()>& body);
// Waits for the child, and returns its status as waitpid gives it.
int Reap(pid_t child);

// A name for a file that does not exist yet.
std::string FreshPath();
// A loopback port that stays reserved for whoever listens on it first.
std::string FreshTcpUrl();

// Each rank gets a config that joins it to the others. Fails unless each exits with 0.
::testing::AssertionResult RunRanks(int size, const std::function<void(GroupConfig config)>& body);

}  // namespace plait::testing

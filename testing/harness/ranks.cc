#include "testing/harness/ranks.h"

#include <sys/prctl.h>
#include <sys/wait.h>
#include <unistd.h>

#include <csignal>
#include <cstdio>
#include <cstdlib>
#include <vector>

#include "tools/support/child.h"
#include "tools/support/job.h"

namespace plait::testing {

pid_t Fork(const std::function<void()>& body) {
  std::fflush(nullptr);
  const pid_t child = fork();
  if (child != 0) return child;
  prctl(PR_SET_PDEATHSIG, SIGKILL);
  try {
    body();
  } catch (const std::exception& error) {
    ADD_FAILURE() << error.what();
  }
  std::exit(::testing::Test::HasFailure() ? 1 : 0);
}

int Reap(pid_t child) {
  int status = -1;
  waitpid(child, &status, 0);
  return status;
}

std::string FreshPath() { return ::testing::TempDir() + "plait-" + tools::MakeSecret(); }

std::string FreshTcpUrl() { return "tcp://127.0.0.1:" + std::to_string(tools::ReservePort()); }

::testing::AssertionResult RunRanks(int size, const std::function<void(GroupConfig)>& body) {
  const std::string url = FreshTcpUrl();
  std::vector<pid_t> children(size);
  for (int rank = 0; rank < size; ++rank) {
    children[rank] = Fork([&] {
      body({.timeout = std::chrono::seconds(40), .rendezvous = url, .rank = rank, .size = size});
    });
  }
  std::string problems;
  for (int rank = 0; rank < size; ++rank) {
    const int status = Reap(children[rank]);
    if (status != 0) {
      problems += "rank " + std::to_string(rank) + " " + tools::DescribeStatus(status) + ". ";
    }
  }
  return problems.empty() ? ::testing::AssertionSuccess()
                          : ::testing::AssertionFailure() << problems;
}

}  // namespace plait::testing

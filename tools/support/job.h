// Runs the ranks of one job on this host.
#pragma once

#include <string>
#include <vector>

namespace plait::tools {

struct JobOptions {
  int ranks;
  std::vector<std::string> command;
  bool label_output = true;
  bool keep_going = false;
  bool pin = false;
  int restarts = 0;  // How many failed ranks may be replaced, in all.
};

// Returns 0, or the exit code of the first rank that failed and was not replaced. With
// `keep_going`, 0 if any rank succeeds.
int RunJob(const JobOptions& options);

// A loopback port that stays bound, with no listener, for the life of this process. So a rank can
// listen there, and nobody else is given the port in the meantime.
int ReservePort();
// The processors that this process may run on.
std::vector<int> UsableCpus();
// 32 random hexadecimal digits.
std::string MakeSecret();

}  // namespace plait::tools

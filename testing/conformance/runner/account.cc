#include "testing/conformance/runner/account.h"

namespace plait::conformance {

std::string Account(const std::vector<Result>& results) {
  std::string account;
  for (const bool bystanders : {false, true}) {
    for (size_t rank = 0; rank < results.size(); ++rank) {
      const Result& result = results[rank];
      if (result.problem.empty() || result.bystander != bystanders) continue;
      account += "rank " + std::to_string(rank) + " " + result.problem + "\n" + result.output;
      if (!account.ends_with('\n')) account += '\n';
    }
  }
  return account;
}

}  // namespace plait::conformance

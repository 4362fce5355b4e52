// Records which mutants' triggers fire in this process, and in which test of the suite.
//
// Each line of the log is the test's name, the size of the process's first group, and positions in
// the list of mutants. A mutant is listed at its 1st, 16th and 256th firing, and costs nothing
// after that. Lines are written at once, since a rank may be killed, and the file is never kept
// open, since the suite counts descriptors.
#pragma once

#include <atomic>
#include <string>
#include <vector>

#include "testing/mutants/mutant.h"

namespace plait::mutants {

// Thread-safe.
class Observer {
 public:
  // With no `log`, it records nothing.
  Observer(std::vector<Mutant> mutants, std::string log, std::string test);

  void OnOpen(int ranks);
  void OnPost(const Job& job) { Check(job, always_); }
  // An effect that depends on the data fires only if it would change the result.
  void OnSuccess(const Job& job) {
    if (job.call.reduces()) Check(job, by_data_);
  }

 private:
  void Check(const Job& job, const std::vector<size_t>& positions);

  const std::vector<Mutant> mutants_;
  const std::string log_;
  const std::string test_;
  std::vector<size_t> always_;
  std::vector<size_t> by_data_;
  std::vector<std::atomic<int>> firings_;
  std::atomic<int> first_ranks_ = 0;
};

}  // namespace plait::mutants

// What Slurm's variables mean.
#pragma once

#include <optional>
#include <string>

namespace plait::core {

// False in a batch script or an interactive shell, which has a task's variables but runs alone.
bool IsSlurmTask();

// "JOB.STEP", with either part empty if it is unset.
std::string SlurmJobId();
// Whether the tasks were placed by hand, so that Slurm's sorted lists need not begin with task 0's.
bool HasArbitrarySlurmLayout();
// The first host of this step, if there is one and `use_step` is set, or else of the job.
std::optional<std::string> FirstSlurmHost(bool use_step);

}  // namespace plait::core

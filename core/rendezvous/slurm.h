// What Slurm's variables mean.
#pragma once

#include <string>
#include <string_view>

namespace plait::core {

// False in a batch script or an interactive shell, which has a task's variables but runs alone.
bool IsSlurmTask();

// "gpu[07-09,12]-ib,login" begins with "gpu07-ib".
std::string FirstSlurmHost(std::string_view list);

}  // namespace plait::core

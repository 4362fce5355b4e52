// The subcommands of `plait`. Each takes the arguments after its name, and returns the exit code.
#pragma once

#include <span>

namespace plait::tools {

using Arguments = std::span<char* const>;

int Info(Arguments arguments);
int Run(Arguments arguments);
int Conform(Arguments arguments);
int Bench(Arguments arguments);
int New(Arguments arguments);
int Trace(Arguments arguments);

}  // namespace plait::tools

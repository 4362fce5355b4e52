// Checks a plugin's file before the dynamic loader opens it.
#pragma once

#include <filesystem>

namespace plait::core {

// Whether `path` is an ELF file that ends before its segments do. Loading one raises SIGBUS.
bool IsTruncatedElf(const std::filesystem::path& path);

}  // namespace plait::core

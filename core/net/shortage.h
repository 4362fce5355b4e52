// A lack of descriptors or ports for control connections. It may pass, so the connection is tried
// again. If it lasts, whoever waits for other ranks must fail, and name the limit.
#pragma once

#include <optional>
#include <string>

namespace plait::core {

// Records a failure to make or accept a connection. Nothing unless `error` means a shortage.
std::optional<std::string> NoteShortage(int error);

// Describes a shortage that has gone on for a while, and still does.
std::optional<std::string> LastingShortage();

}  // namespace plait::core

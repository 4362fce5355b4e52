// Opens a backend's plugins for a group that is being built. Every member calls each function.
#pragma once

#include <optional>
#include <span>

#include "core/device/device_queue.h"
#include "core/membership/bootstrap.h"
#include "core/registry/backend.h"
#include "core/topology/topology.h"
#include "core/transport/transports.h"
#include "plait/plugin.h"

namespace plait::core {

// The core's side of the plait_setup that a plugin's `open` gets.
struct Setup : plait_setup {
  static const Setup& Of(const plait_setup* view) { return *static_cast<const Setup*>(view); }

  const Options& options;
  Bootstrap& bootstrap;
  std::span<const int> ranks;  // Of the group, among which the plugin opens.
};

// Throws unless all have the same backend and options.
void CheckAgreement(const Backend& backend, const Options& options, Bootstrap& bootstrap);

// Adds each transport to `transports` as it opens, for the caller to close even if a later one
// fails. Only a two-level backend needs `hosts`.
void OpenTransports(const Backend& backend, const Options& options,
                    const std::optional<Topology>& hosts, Bootstrap& bootstrap,
                    Transports& transports);

DeviceTransport OpenDeviceTransport(const Backend& backend, const Options& options,
                                    const DeviceChoice& choice, Bootstrap& bootstrap);

}  // namespace plait::core

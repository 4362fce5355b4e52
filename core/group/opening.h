// The steps by which a group's plugins are chosen and opened. Every member takes each step.
#pragma once

#include <memory>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "core/device/device_queue.h"
#include "core/group/group_config.h"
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

// The backend that carries a group's host memory, or only its mismatch checks.
struct HostBackend {
  const Backend* backend;
  Options options;
  std::optional<Topology> hosts{};  // Only if the backend has two levels.
};

// All members choose alike. "auto" takes the first backend that connects. Each transport is added
// to `transports` as it opens, for the caller to close even after a failure.
HostBackend OpenHostBackend(const GroupConfig& config, Bootstrap& bootstrap,
                            Transports& transports);

Topology DiscoverTopology(Bootstrap& bootstrap);

// shm within each host, and the control mesh between them.
const Backend& ShmOverMesh();
// Why "auto" has neither UCX nor Gloo, for the warning if the mesh is given much data.
void ExplainMeshUse(std::string problems);

// What all ranks must have in common, in words.
std::vector<std::string> ComparedTerms(const Backend& backend, const Options& options);
// Throws unless all have the same backend and options.
void CheckAgreement(const Backend& backend, const Options& options, Bootstrap& bootstrap);

// Only a two-level backend needs `hosts`.
void OpenTransports(const Backend& backend, const Options& options,
                    const std::optional<Topology>& hosts, Bootstrap& bootstrap,
                    Transports& transports);

DeviceTransport OpenDeviceTransport(const Backend& backend, const Options& options,
                                    const DeviceChoice& choice, Bootstrap& bootstrap);
// The same for a group that is already running: among all its ranks, or with just one `peer`.
// Without `options`, it takes the plugin's defaults.
std::unique_ptr<Opening> OpenDeviceLate(const Membership& group, const std::string& backend,
                                        const std::optional<Options>& options,
                                        const DeviceChoice& choice, std::optional<int> peer);

}  // namespace plait::core

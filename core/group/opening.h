// Opens a backend's plugins for a group that is being built.
#pragma once

#include "core/device/lane.h"
#include "core/engine/transports.h"
#include "core/membership/membership.h"
#include "core/registry/backend.h"
#include "core/topology/topology.h"

namespace plait::core {

// Every member calls each of these.

// Throws unless all have the same backend and options.
void CheckAgreement(const Backend& backend, const Options& options, Membership& membership,
                    const Deadline& deadline);

// `transports` gets each one as it opens, for the caller to close even if a later one fails. Only a
// two-level backend needs `hosts`.
void OpenTransports(const Backend& backend, const Options& options,
                    const std::optional<Topology>& hosts, Membership& membership,
                    const Deadline& deadline, Transports& transports);

DeviceTransport OpenDeviceTransport(const Backend& backend, const Options& options,
                                    const DeviceChoice& choice, Membership& membership,
                                    const Deadline& deadline);

}  // namespace plait::core

// Unix sockets in Linux's abstract namespace, for processes of one host and user. The kernel
// vouches for the peer's user, so they need no secret, and no network can close their connection.
#pragma once

#include <string_view>

#include "core/net/address.h"
#include "core/os/descriptor.h"

namespace plait::core {

// The descriptors are empty, with errno set, on a failure. For a dial, ECONNREFUSED means that this
// user has no such listener here.
Descriptor ListenUnix(std::string_view name);
Descriptor DialUnix(std::string_view name);
bool PeerIsOwnUser(const Descriptor& socket);

// Every TCP listener has a twin Unix socket, which is named after its address.
Descriptor ListenLocally(const Address& address);
Descriptor DialLocally(const Address& address);

}  // namespace plait::core

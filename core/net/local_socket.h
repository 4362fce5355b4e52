// Every TCP listener has a twin: a Unix socket, in Linux's abstract namespace, that is named after
// its address. Processes of one host and user talk through that. The kernel vouches for the peer's
// user, so they need no secret, and no network can close their connection.
#pragma once

#include "core/net/address.h"

namespace plait::core {

Descriptor ListenLocally(const Address& address);

// Empty, with errno set, on a failure. ECONNREFUSED means that this user has no such listener here.
Descriptor DialLocally(const Address& address);

bool PeerIsOwnUser(const Descriptor& socket);

}  // namespace plait::core

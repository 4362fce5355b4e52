// The partners with which a rank exchanges hellos, to prove that a network works. Trying every peer
// would make connections that most jobs never need.
#pragma once

#include <span>
#include <string>
#include <vector>

namespace plait::ucx {

// `hosts` names each rank's host. If A is a partner of B, B is one of A. Every rank has a partner
// on the next host. Every two hosts have a pair of partners, unless that takes more than about
// eight for each of their ranks; hosts at power-of-two distances always do.
std::vector<int> PartnersOf(int rank, std::span<const std::string> hosts);

}  // namespace plait::ucx

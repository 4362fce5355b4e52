// plait_alloc's memory stays shared with a forked child, which could then change its parent's
// gradients. This gives the child a copy of its own, as it has of ordinary memory.
#pragma once

#include <cstdint>
#include <memory>

namespace plait::ddp {

// `memory` is a whole allocation. It is copied at every fork, for as long as the result lives.
std::shared_ptr<void> CopyOnFork(std::shared_ptr<void> memory, uint64_t bytes);

}  // namespace plait::ddp

// What the links of one transport share.
#pragma once

#include <memory>
#include <memory_resource>
#include <optional>
#include <string>
#include <vector>

#include "plugins/boundary/matcher.h"
#include "plugins/ucx/mailbox.h"
#include "plugins/ucx/p2p_op.h"
#include "plugins/ucx/worker.h"

namespace plait::ucx {

class Link;

// UCX's own matching searches lists, and cannot span workers.
using Matcher = plugin::Matcher<P2pOp, Record>;

// How to reach a rank.
struct Contact {
  uint64_t token = 0;
  std::string mailbox;  // Empty unless it is a local peer.
  std::string worker;   // Its main worker's address, if the group has remote peers.
};

struct SharedState {
  int rank;
  uint64_t token;
  uint64_t window;  // The credit that each sender starts with.
  plugin::File epoll;
  Worker::Handler on_packet;
  // It keeps what is freed, so a steady exchange allocates nothing.
  std::pmr::unsynchronized_pool_resource memory;
  Matcher matcher{&memory};
  size_t any_source_receives = 0;  // In the matcher.
  std::unique_ptr<Worker> main;    // Serves all remote peers, if there are any.
  bool on_fabric = false;          // Of the main worker.
  std::optional<Mailbox> mailbox;  // If there are local peers.
  int64_t local_workers_left = INT64_MAX;
  std::unique_ptr<Packet> packet;  // The next to be filled. A link keeps it while UCX has no room.
  std::vector<Link*> active;       // The links that have something to do, or to wait for.
  size_t tasks = 0;                // Held by links.
};

}  // namespace plait::ucx

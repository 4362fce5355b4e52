// A send or receive that the plugin holds, and the queues that it waits in.
#pragma once

#include <cstdint>

#include "plait/kit/matcher.h"
#include "plait/plugin.h"

namespace plait::ucx {

// A link in a Queue. It can be unlinked without knowing which queue that is.
struct Node {
  void Unlink() {
    previous->next = next;
    next->previous = previous;
    previous = next = this;
  }

  Node* previous = this;
  Node* next = this;
};

// It owns nothing and allocates nothing. `Item` derives from Node.
template <typename Item>
class Queue {
 public:
  Queue() = default;
  Queue(const Queue&) = delete;
  Queue& operator=(const Queue&) = delete;

  bool empty() const { return end_.next == &end_; }
  Item& front() const { return static_cast<Item&>(*end_.next); }
  // Takes the item out of any other queue.
  void Push(Item& item) {
    Node& node = item;
    node.Unlink();
    node.previous = end_.previous;
    node.next = &end_;
    end_.previous->next = &node;
    end_.previous = &node;
  }

 private:
  Node end_;
};

// Lives in its task's scratch.
struct P2pOp : Node, plait_posted {
  static P2pOp& Of(const plait_task& task) { return *static_cast<P2pOp*>(task.scratch); }

  explicit P2pOp(const plait_task& own_task) : task(&own_task) {}

  const plait_task* task;
  bool started = false;  // Sent, offered or matched, so too late to cancel.
  uint32_t id = 0;       // Of the offer.
  uint64_t bytes_sent = 0;
  uint64_t bytes_accepted = 0;
  uint64_t bytes_moved = 0;
  void* request = nullptr;  // UCX's, of a zero-copy message.
};
static_assert(sizeof(P2pOp) <= PLAIT_TASK_SCRATCH_BYTES);

}  // namespace plait::ucx

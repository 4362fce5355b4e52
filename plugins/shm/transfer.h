// The state of one send or receive. It lives in the task's scratch space, so none is allocated.
#pragma once

#include "plugins/shm/peer_memory.h"
#include "plugins/shm/queues.h"

namespace plait::shm {

struct Transfer {
  Transfer(const plait_task& posted, int member)
      : task(&posted), peer(member), bytes(posted.count * posted.element_bytes) {}

  const plait_task* task;
  Transfer* next = nullptr;
  Transfer* previous = nullptr;
  // Of an unmatched receive, its channel and tag. Later, and of a send, the number of its offer.
  uint64_t key = 0;
  uint64_t order = 0;  // Of a receive, among those posted.
  int peer;
  bool cancellable = true;  // The peer has not heard of it, or been matched with it.
  uint64_t bytes;           // To move. Once matched, no more than either side has.
  uint64_t moved = 0;
  // Of a matched receive.
  uint64_t sent_bytes = 0;
  uint64_t address = 0;
  MappedBuffer mapped;
};

static_assert(sizeof(Transfer) <= PLAIT_TASK_SCRATCH_BYTES);

}  // namespace plait::shm

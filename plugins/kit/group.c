/* The functions that the core calls on an open group. */
#ifndef _GNU_SOURCE
#define _GNU_SOURCE /* NOLINT: clock_gettime. */
#endif

#include "group.h"

#include <poll.h>
#include <stdlib.h>
#include <sys/epoll.h>
#include <sys/eventfd.h>
#include <time.h>
#include <unistd.h>

enum { DEFAULT_EAGER_BYTES = 512 << 10, DEFAULT_WINDOW_BYTES = 4 << 20, CLOSE_TIMEOUT_MS = 1000 };

static bool make_descriptors(Group* group) {
  struct epoll_event event = {.events = EPOLLIN};
  group->abort_event = -1;
  return (group->epoll = epoll_create1(EPOLL_CLOEXEC)) >= 0 &&
         (group->abort_event = eventfd(0, EFD_CLOEXEC | EFD_NONBLOCK)) >= 0 &&
         epoll_ctl(group->epoll, EPOLL_CTL_ADD, group->abort_event, &event) == 0;
}

plait_status plait_kit_adopt(const plait_host* host, const plait_kit_backend* backend, int32_t rank,
                             int32_t size, plait_kit_stream* streams, plait_transport** transport) {
  Group* group = calloc(1, sizeof(Group) + (size_t)size * sizeof(Peer));
  if (!group) {
    for (int32_t i = 0; i < size; ++i) kit_close_stream(backend, &streams[i]);
    return host->fail(PLAIT_ERROR_LIMIT, "out of memory");
  }
  group->host = host;
  group->backend = *backend;
  if (!backend->eager_bytes) group->backend.eager_bytes = DEFAULT_EAGER_BYTES;
  if (!backend->window_bytes) group->backend.window_bytes = DEFAULT_WINDOW_BYTES;
  group->rank = rank;
  group->size = size;
  for (int32_t i = 0; i < size; ++i) {
    group->peers[i] = (Peer){.rank = i, .stream = streams[i], .may_lose_output = backend->unsent};
  }
  group->peers[rank].status = PLAIT_ERROR_INVALID;
  if (!make_descriptors(group)) {
    const plait_status status = kit_fail_with_errno(host, PLAIT_ERROR_SYSTEM, "open a group");
    plait_kit_close((plait_transport*)group);
    return status;
  }
  *transport = (plait_transport*)group;
  return PLAIT_OK;
}

static int64_t now_ms(void) {
  struct timespec now;
  clock_gettime(CLOCK_MONOTONIC, &now);
  return (int64_t)now.tv_sec * 1000 + now.tv_nsec / 1000000;
}

static bool has_sends_in_flight(const Group* group, Peer* peer) {
  if (!group->backend.unacknowledged || peer->last_send_end == 0) return false;
  if (!is_open(&peer->stream)) return false;
  const int64_t after_sends = (int64_t)(peer->written - peer->last_send_end);
  return group->backend.unacknowledged(&peer->stream) > after_sends;
}

void plait_kit_close(plait_transport* transport) {
  Group* group = (Group*)transport;
  /* A completed send has left, so this waits for the network and not for the peer's process. */
  const int64_t deadline = now_ms() + CLOSE_TIMEOUT_MS;
  for (Peer* peer = group->peers; peer < group->peers + group->size; ++peer) {
    while (has_sends_in_flight(group, peer) && now_ms() < deadline) poll(NULL, 0, 1);
    kit_close_stream(&group->backend, &peer->stream);
  }
  kit_drop_messages(group, NULL, false);
  plait_matcher_clear(&group->matcher);
  plait_table_clear(&group->offers);
  if (group->epoll >= 0) close(group->epoll);
  if (group->abort_event >= 0) close(group->abort_event);
  free(group);
}

int32_t plait_kit_rank(const plait_transport* transport) { return ((const Group*)transport)->rank; }
int32_t plait_kit_size(const plait_transport* transport) { return ((const Group*)transport)->size; }

static uint64_t* pending_with(Group* group, int32_t peer) {
  return peer == PLAIT_ANY_SOURCE ? &group->any_source_receives : &group->peers[peer].pending;
}

void kit_finish(Group* group, P2pOp* op, plait_status status, const char* reason) {
  const plait_outcome outcome = {.struct_size = sizeof(outcome),
                                 .status = status,
                                 .peer = op->peer,
                                 .bytes = op->length,
                                 .message = reason};
  --*pending_with(group, op->peer);
  if (op->is_part) {
    kit_finish_part(group, op->task, &outcome);
  } else {
    group->host->complete(op->task, &outcome);
  }
}

void kit_post_p2p(Group* group, const plait_task* task, bool is_part) {
  P2pOp* op = task->scratch;
  *op = (P2pOp){.task = task, .peer = task->peer, .is_part = is_part};
  ++*pending_with(group, task->peer);
  if (group->aborted) {
    kit_finish(group, op, PLAIT_ERROR_ABORTED, "the group was aborted");
  } else if (task->kind == PLAIT_SEND) {
    kit_post_send(group, op);
  } else {
    kit_post_receive(group, op);
  }
}

/* This may run during any other call, so it leaves the work to the next post or progress. */
void plait_kit_abort(plait_transport* transport) {
  Group* group = (Group*)transport;
  __atomic_store_n(&group->abort_requested, true, __ATOMIC_RELEASE);
  eventfd_write(group->abort_event, 1);
}

static bool carry_out_abort(Group* group) {
  if (group->aborted || !__atomic_load_n(&group->abort_requested, __ATOMIC_ACQUIRE)) return false;
  group->aborted = true;
  kit_fail_everything(group);
  return true;
}

static bool is_p2p(const plait_task* task) {
  return task->kind == PLAIT_SEND || task->kind == PLAIT_RECV;
}

void plait_kit_post(plait_transport* transport, const plait_task* const* tasks, uint64_t count) {
  Group* group = (Group*)transport;
  carry_out_abort(group);
  for (uint64_t i = 0; i < count; ++i) {
    if (is_p2p(tasks[i])) {
      kit_post_p2p(group, tasks[i], false);
    } else {
      kit_post_collective(group, tasks[i]);
    }
  }
  kit_advance_collective(group);
}

/* Input that no task waits for stays in the stream, from where it may need no extra copy. */
static bool awaits_input(const Group* group, const Peer* peer) {
  return peer->status == PLAIT_OK && (peer->pending > 0 || group->any_source_receives > 0);
}

int32_t plait_kit_progress(plait_transport* transport) {
  Group* group = (Group*)transport;
  bool moved = carry_out_abort(group);
  for (Peer* peer = group->peers; peer < group->peers + group->size; ++peer) {
    if (awaits_input(group, peer)) moved |= kit_read(group, peer);
    moved |= kit_write(group, peer);
  }
  kit_advance_collective(group);
  return moved;
}

static bool watch(Group* group, Peer* peer, uint32_t events) {
  if (events == peer->watched) return true;
  struct epoll_event event = {.events = events};
  const int change = !events ? EPOLL_CTL_DEL : peer->watched ? EPOLL_CTL_MOD : EPOLL_CTL_ADD;
  if (epoll_ctl(group->epoll, change, peer->stream.descriptor, &event) != 0) return false;
  peer->watched = events;
  return true;
}

int32_t plait_kit_arm(plait_transport* transport) {
  Group* group = (Group*)transport;
  eventfd_t aborts;
  if (group->aborted) eventfd_read(group->abort_event, &aborts);
  for (Peer* peer = group->peers; peer < group->peers + group->size; ++peer) {
    const bool reads = awaits_input(group, peer);
    const bool writes = kit_has_output(group, peer) || peer->finishing.first;
    if (reads && peer->write_error) return -1;
    if (!watch(group, peer, (reads ? EPOLLIN : 0U) | (writes ? EPOLLOUT : 0U))) return -1;
  }
  return group->epoll;
}

void plait_kit_cancel(plait_transport* transport, const plait_task* task) {
  Group* group = (Group*)transport;
  P2pOp* op = task->scratch;
  if (!is_p2p(task) || op->state == UNDER_WAY) return;
  if (op->state == SEND_QUEUED) {
    plait_list_remove(&group->peers[op->peer].outbox, &op->posted.link);
  } else {
    plait_matcher_remove_receive(&group->matcher, &op->posted);
  }
  kit_finish(group, op, PLAIT_ERROR_ABORTED, "cancelled");
}

void plait_kit_fail_peer(plait_transport* transport, int32_t peer) {
  Group* group = (Group*)transport;
  kit_fail_peer(group, &group->peers[peer]);
  kit_advance_collective(group);
}

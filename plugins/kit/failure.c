/* Ending the sends and receives with a peer, or with all of them. */
#ifndef _GNU_SOURCE
#define _GNU_SOURCE /* NOLINT: the strerror_r that returns its text. */
#endif

#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/epoll.h>

#include "group.h"

static bool is_out_of_memory(int error) { return error == ENOMEM || error == ENOBUFS; }

plait_status kit_fail_with_errno(const plait_host* host, plait_status status, const char* action) {
  const int error = errno;
  if (error == EMFILE || error == ENFILE) {
    return host->fail(PLAIT_ERROR_LIMIT, "too many open files; raise `ulimit -n` or fs.file-max");
  }
  char text[64];
  char message[160];
  snprintf(message, sizeof(message), "cannot %s: %s", action,
           strerror_r(error, text, sizeof(text)));
  return host->fail(is_out_of_memory(error) ? PLAIT_ERROR_LIMIT : status, message);
}

void kit_close_stream(const plait_kit_backend* backend, plait_kit_stream* stream) {
  const int error = errno;
  if (is_open(stream)) backend->close(stream);
  *stream = NO_STREAM;
  errno = error;
}

/* A null peer means all. */
void kit_drop_messages(Group* group, const Peer* peer, bool keeps_whole_ones) {
  for (plait_link *link = group->matcher.messages.first, *next; link; link = next) {
    next = link->next;
    Message* message = PLAIT_OWNER(link, Message, unexpected.link);
    if (peer && message->unexpected.entry.key.peer != peer->rank) continue;
    if (keeps_whole_ones && !message->is_lost) continue;
    plait_unexpected* behind = plait_matcher_message_behind(&group->matcher, &message->unexpected);
    if (behind) PLAIT_OWNER(behind, Message, unexpected)->is_lost = true;
    plait_matcher_remove_message(&group->matcher, &message->unexpected);
    free(message);
  }
}

static void fail_unmatched(Group* group, int32_t source, plait_status status, const char* reason) {
  for (plait_link *link = group->matcher.receives.first, *next; link; link = next) {
    next = link->next;
    P2pOp* receive = op_at(link);
    if (receive->peer != source) continue;
    plait_matcher_remove_receive(&group->matcher, &receive->posted);
    kit_finish(group, receive, status, reason);
  }
}

/* Fails the peer's sends and receives, pending and new. */
static void end_peer(Group* group, Peer* peer, plait_status status, const char* reason) {
  peer->status = status;
  snprintf(peer->reason, sizeof(peer->reason), "%s", reason);
  /* Closing would not take it out of the epoll while a forked child has the descriptor. */
  if (peer->watched) epoll_ctl(group->epoll, EPOLL_CTL_DEL, peer->stream.descriptor, NULL);
  peer->watched = 0;

  if (peer->input.message) peer->input.message->is_lost = true;
  if (peer->input.receive) kit_finish(group, peer->input.receive, status, peer->reason);
  peer->input = (Input){0};
  for (plait_link* link = peer->offered.first; link; link = link->next) {
    plait_table_remove(&group->offers, &op_at(link)->posted.entry);
  }
  plait_list* const lists[] = {&peer->finishing, &peer->streaming, &peer->offered, &peer->accepted,
                               &peer->outbox};
  for (size_t i = 0; i < sizeof(lists) / sizeof(lists[0]); ++i) {
    while (lists[i]->first) kit_finish(group, take_first(lists[i]), status, peer->reason);
  }
  if (peer->pending > 0) fail_unmatched(group, peer->rank, status, peer->reason);
}

/* Messages that arrived whole can still be received. */
static void disconnect(Group* group, Peer* peer, plait_status status, const char* reason) {
  kit_finish_sent(group, peer);
  end_peer(group, peer, status, reason);
  kit_drop_messages(group, peer, true);
  kit_close_stream(&group->backend, &peer->stream);
}

void kit_lose_peer(Group* group, Peer* peer, int error) {
  char text[64];
  disconnect(group, peer, is_out_of_memory(error) ? PLAIT_ERROR_LIMIT : PLAIT_ERROR_PEER_LOST,
             error ? strerror_r(error, text, sizeof(text)) : "the connection is closed");
}

void kit_reject_peer(Group* group, Peer* peer, plait_status status, const char* reason) {
  disconnect(group, peer, status, reason);
  /* The core fails receives from any source when a rank is lost, but cannot know of this. */
  fail_unmatched(group, PLAIT_ANY_SOURCE, status, peer->reason);
}

void kit_fail_peer(Group* group, Peer* peer) {
  end_peer(group, peer, PLAIT_ERROR_ABORTED, "the sends and receives with this peer were aborted");
  kit_drop_messages(group, peer, false);
  kit_close_stream(&group->backend, &peer->stream);
}

/* The streams stay open until `close`, which sees that completed sends arrive. */
void kit_fail_everything(Group* group) {
  const char* const reason = "the group was aborted";
  for (Peer* peer = group->peers; peer < group->peers + group->size; ++peer) {
    end_peer(group, peer, PLAIT_ERROR_ABORTED, reason);
  }
  fail_unmatched(group, PLAIT_ANY_SOURCE, PLAIT_ERROR_ABORTED, reason);
  kit_drop_messages(group, NULL, false);
}

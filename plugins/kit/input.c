/* Receives, and the frames that a peer writes. Nothing in a frame is trusted. */
#include <stdlib.h>
#include <string.h>

#include "group.h"

/* ---- Matching -------------------------------------------------------------------------------- */

static void bind_receive(Group* group, P2pOp* receive, Peer* peer, uint64_t length) {
  if (receive->peer == PLAIT_ANY_SOURCE) {
    --group->any_source_receives;
    ++peer->pending;
  }
  receive->peer = peer->rank;
  receive->state = UNDER_WAY;
  receive->length = length;
  receive->wanted = smaller_of(length, bytes_of(receive->task));
}

static void accept_offer(Peer* peer, P2pOp* receive, uint64_t id) {
  receive->id = id;
  plait_list_append(&peer->outbox, &receive->posted.link);
}

/* Sends the rest of the frame's payload to the receive's buffer, from `offset` on. */
static void read_into(Input* input, const P2pOp* receive, uint64_t offset) {
  input->room = offset < receive->wanted ? receive->wanted - offset : 0;
  input->to = input->room ? (char*)receive->task->output + offset : NULL;
}

/* The message may still be arriving. */
static void claim_eager(Group* group, Peer* peer, P2pOp* receive, const Message* message) {
  Input* input = &peer->input;
  const bool is_whole = message != input->message;
  const uint64_t arrived = is_whole ? message->length : message->length - input->left;
  const uint64_t bytes = smaller_of(arrived, receive->wanted);
  if (bytes > 0) memcpy(receive->task->output, message->data, bytes);
  peer->credit_owed += credit_for(message->length);
  if (is_whole) {
    kit_finish(group, receive, PLAIT_OK, NULL);
  } else {
    input->message = NULL;
    input->receive = receive;
    read_into(input, receive, arrived);
  }
}

void kit_post_receive(Group* group, P2pOp* receive) {
  const plait_key key = {receive->peer, receive->task->channel, receive->task->tag};
  Message* message =
      PLAIT_OWNER(plait_matcher_take_message(&group->matcher, key), Message, unexpected);
  if (message) {
    Peer* peer = &group->peers[message->unexpected.entry.key.peer];
    const bool was_idle = !kit_has_output(group, peer);
    bind_receive(group, receive, peer, message->length);
    if (message->is_offer) {
      accept_offer(peer, receive, message->id);
    } else {
      claim_eager(group, peer, receive, message);
    }
    free(message);
    /* Credit must go now: with no task pending, the core may not call progress. */
    if (was_idle) kit_write(group, peer);
  } else if (key.peer != PLAIT_ANY_SOURCE && group->peers[key.peer].status != PLAIT_OK) {
    kit_finish(group, receive, group->peers[key.peer].status, group->peers[key.peer].reason);
  } else {
    receive->state = RECEIVE_UNMATCHED;
    plait_matcher_add_receive(&group->matcher, &receive->posted, key);
  }
}

/* ---- Frames. Each function returns false if its header is malformed. ------------------------- */

static void keep_unexpected(Group* group, Peer* peer, const FrameHeader* header, plait_key key) {
  Input* input = &peer->input;
  Message* message = malloc(sizeof(Message) + input->left);
  if (!message) {
    kit_reject_peer(group, peer, PLAIT_ERROR_LIMIT, "out of memory for an unexpected message");
    return;
  }
  message->length = header->bytes;
  message->id = header->id;
  message->is_offer = header->kind == FRAME_OFFER;
  message->is_lost = message->is_offer;
  plait_matcher_add_message(&group->matcher, &message->unexpected, key);
  input->message = message;
  input->to = message->data;
  input->room = input->left;
}

static bool on_message(Group* group, Peer* peer, const FrameHeader* header) {
  if (header->kind == FRAME_EAGER) {
    if (header->bytes > group->backend.eager_bytes) return false;
    peer->credit_lent += credit_for(header->bytes);
    if (peer->credit_lent > group->backend.window_bytes) return false;
    peer->input.left = header->bytes;
  }
  const plait_key key = {peer->rank, header->channel, header->tag};
  P2pOp* receive = PLAIT_OWNER(plait_matcher_take_receive(&group->matcher, key), P2pOp, posted);
  if (!receive) {
    keep_unexpected(group, peer, header, key);
    return true;
  }
  bind_receive(group, receive, peer, header->bytes);
  if (header->kind == FRAME_OFFER) {
    accept_offer(peer, receive, header->id);
  } else {
    peer->credit_owed += credit_for(header->bytes);
    peer->input.receive = receive;
    read_into(&peer->input, receive, 0);
  }
  return true;
}

static bool on_accept(Group* group, Peer* peer, const FrameHeader* header) {
  plait_entry* entry = plait_table_find(&group->offers, offer_key(peer, header->id));
  P2pOp* send = PLAIT_OWNER(entry, P2pOp, posted.entry);
  if (!send || header->bytes > send->length) return false;
  plait_table_remove(&group->offers, entry);
  plait_list_remove(&peer->offered, &send->posted.link);
  send->wanted = header->bytes;
  plait_list_append(&peer->streaming, &send->posted.link);
  return true;
}

static bool on_data(Peer* peer, const FrameHeader* header) {
  P2pOp* receive = op_at(peer->accepted.first);
  if (!receive || header->bytes > receive->wanted - receive->framed) return false;
  peer->input.left = header->bytes;
  read_into(&peer->input, receive, receive->framed);
  receive->framed += header->bytes;
  if (receive->framed == receive->wanted) peer->input.receive = take_first(&peer->accepted);
  return true;
}

static bool on_header(Group* group, Peer* peer, const FrameHeader* header) {
  if (header->credit > peer->credit_spent) return false;
  peer->credit_spent -= header->credit;
  switch (header->kind) {
    case FRAME_EAGER:
    case FRAME_OFFER:
      return on_message(group, peer, header);
    case FRAME_ACCEPT:
      return on_accept(group, peer, header);
    case FRAME_DATA:
      return on_data(peer, header);
    default:
      return header->kind == FRAME_CREDIT;
  }
}

/* ---- Reading --------------------------------------------------------------------------------- */

/* Notes that `bytes` of the payload are in their place, or have been dropped. */
static void pass_payload(Group* group, Input* input, uint64_t bytes) {
  const uint64_t kept = smaller_of(bytes, input->room);
  if (kept > 0) input->to += kept;
  input->room -= kept;
  input->left -= bytes;
  if (input->left > 0) return;
  P2pOp* receive = input->receive;
  *input = (Input){0};
  if (receive) kit_finish(group, receive, PLAIT_OK, NULL);
}

/* Takes what belongs to the current header or payload, and returns how much that is. */
static size_t consume(Group* group, Peer* peer, const char* data, size_t bytes) {
  Input* input = &peer->input;
  if (input->left > 0) {
    bytes = smaller_of(bytes, input->left);
    if (input->room > 0) memcpy(input->to, data, smaller_of(bytes, input->room));
    pass_payload(group, input, bytes);
    return bytes;
  }
  bytes = smaller_of(bytes, sizeof(FrameHeader) - input->header_bytes);
  memcpy((char*)&input->header + input->header_bytes, data, bytes);
  input->header_bytes += bytes;
  if (input->header_bytes < sizeof(FrameHeader)) return bytes;
  if (!on_header(group, peer, &input->header)) {
    kit_reject_peer(group, peer, PLAIT_ERROR_SYSTEM, "the peer sent a malformed frame");
  }
  pass_payload(group, input, 0);
  return bytes;
}

bool kit_read(Group* group, Peer* peer) {
  Input* input = &peer->input;
  const size_t direct = smaller_of(input->left, input->room);
  struct iovec parts[2] = {{input->to, direct}, {group->inbox, sizeof(group->inbox)}};
  const ssize_t got = direct ? group->backend.read(&peer->stream, parts, 2)
                             : group->backend.read(&peer->stream, parts + 1, 1);
  if (got <= 0) {
    const int error = got == 0 ? 0 : errno;
    if (should_retry(error) && !peer->write_error) return false;
    kit_lose_peer(group, peer, peer->write_error ? peer->write_error : error);
    return true;
  }
  const size_t placed = smaller_of((size_t)got, direct);
  if (placed > 0) pass_payload(group, input, placed);
  for (size_t at = 0, end = (size_t)got - placed; at < end && peer->status == PLAIT_OK;) {
    at += consume(group, peer, group->inbox + at, end - at);
  }
  return true;
}

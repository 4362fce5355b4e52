/* Sends, and the frames that this rank writes. */
#include "group.h"

/* Other frames go between those of a long message, and so need not wait for all of it. */
enum { MAX_DATA_BYTES = 1 << 20 };
/* Bounds the work of one call. */
enum { MAX_FRAMES_AT_ONCE = 16 };

static bool lacks_credit(const Group* group, const Peer* peer, const P2pOp* send) {
  return peer->credit_spent + credit_for(send->length) > group->backend.window_bytes;
}

static bool is_small(const Group* group, const P2pOp* send) {
  return send->length <= group->backend.eager_bytes;
}

bool kit_has_output(const Group* group, const Peer* peer) {
  return peer->status == PLAIT_OK && !peer->write_error &&
         (peer->output.written < peer->output.bytes || peer->outbox.first ||
          peer->streaming.first || peer->credit_owed > group->backend.window_bytes / 4);
}

void kit_post_send(Group* group, P2pOp* send) {
  Peer* peer = &group->peers[send->peer];
  send->length = bytes_of(send->task);
  if (peer->status != PLAIT_OK) {
    kit_finish(group, send, peer->status, peer->reason);
    return;
  }
  /* Progress reads before it writes, and may find the credit. */
  const bool waits =
      kit_has_output(group, peer) || (is_small(group, send) && lacks_credit(group, peer, send));
  send->state = SEND_QUEUED;
  plait_list_append(&peer->outbox, &send->posted.link);
  if (!waits) kit_write(group, peer);
}

/* ---- Choosing the next frame ----------------------------------------------------------------- */

static void attach_payload(Peer* peer, P2pOp* send, uint64_t bytes) {
  Output* output = &peer->output;
  output->header.bytes = bytes;
  output->bytes += bytes;
  if (bytes > 0) output->payload = (const char*)send->task->input + send->framed;
  send->framed += bytes;
  send->ends_at = peer->written + output->bytes;
}

static void frame_send(Group* group, Peer* peer, P2pOp* send) {
  FrameHeader* header = &peer->output.header;
  header->channel = send->task->channel;
  header->tag = send->task->tag;
  send->state = UNDER_WAY;
  if (is_small(group, send) && !lacks_credit(group, peer, send)) {
    header->kind = FRAME_EAGER;
    peer->credit_spent += credit_for(send->length);
    attach_payload(peer, send, send->length);
    plait_list_append(&peer->finishing, &send->posted.link);
  } else {
    header->kind = FRAME_OFFER;
    header->id = peer->next_id++;
    header->bytes = send->length;
    plait_table_add(&group->offers, &send->posted.entry, offer_key(peer, header->id));
    plait_list_append(&peer->offered, &send->posted.link);
  }
}

static void frame_accept(Peer* peer, P2pOp* receive) {
  FrameHeader* header = &peer->output.header;
  header->kind = FRAME_ACCEPT;
  header->id = receive->id;
  header->bytes = receive->wanted;
  plait_list_append(&peer->accepted, &receive->posted.link);
}

static void frame_data(Peer* peer, P2pOp* send) {
  peer->output.header.kind = FRAME_DATA;
  attach_payload(peer, send, smaller_of(send->wanted - send->framed, MAX_DATA_BYTES));
  if (send->framed < send->wanted) return;
  plait_list_remove(&peer->streaming, &send->posted.link);
  plait_list_append(&peer->finishing, &send->posted.link);
}

static void begin_frame(Group* group, Peer* peer) {
  const FrameHeader header = {.kind = FRAME_CREDIT, .credit = (uint32_t)peer->credit_owed};
  peer->output = (Output){.header = header, .bytes = sizeof(header)};
  peer->credit_lent -= peer->credit_owed;
  peer->credit_owed = 0;

  const bool streams = peer->streaming.first && (peer->streams_next || !peer->outbox.first);
  peer->streams_next = !streams;
  if (streams) {
    frame_data(peer, op_at(peer->streaming.first));
  } else if (peer->outbox.first) {
    P2pOp* op = take_first(&peer->outbox);
    if (op->state == SEND_QUEUED) {
      frame_send(group, peer, op);
    } else {
      frame_accept(peer, op);
    }
  }
}

/* ---- Writing --------------------------------------------------------------------------------- */

static bool write_frame(Group* group, Peer* peer) {
  Output* output = &peer->output;
  struct iovec parts[2];
  int count = 0;
  const uint64_t of_header = smaller_of(output->written, sizeof(FrameHeader));
  if (of_header < sizeof(FrameHeader)) {
    parts[count++] =
        (struct iovec){(char*)&output->header + of_header, sizeof(FrameHeader) - of_header};
  }
  if (output->payload) {
    const uint64_t of_payload = output->written - of_header;
    parts[count++] =
        (struct iovec){(char*)output->payload + of_payload, output->header.bytes - of_payload};
  }
  const ssize_t written = group->backend.write(&peer->stream, parts, count);
  if (written < 0 && !should_retry(errno)) peer->write_error = errno;
  if (written <= 0) return peer->write_error != 0;
  output->written += (uint64_t)written;
  peer->written += (uint64_t)written;
  return true;
}

/* Completes the sends that would arrive even if this rank closed the group now. */
bool kit_finish_sent(Group* group, Peer* peer) {
  const P2pOp* oldest = op_at(peer->finishing.first);
  if (!oldest || oldest->ends_at > peer->written) return false;
  const int64_t unsent = peer->may_lose_output ? group->backend.unsent(&peer->stream) : -1;
  peer->may_lose_output = unsent >= 0;
  const uint64_t sent =
      peer->written - smaller_of(unsent > 0 ? (uint64_t)unsent : 0, peer->written);
  bool any = false;
  while ((oldest = op_at(peer->finishing.first)) != NULL && oldest->ends_at <= sent) {
    peer->last_send_end = oldest->ends_at;
    kit_finish(group, take_first(&peer->finishing), PLAIT_OK, NULL);
    any = true;
  }
  return any;
}

bool kit_write(Group* group, Peer* peer) {
  Output* output = &peer->output;
  bool moved = false;
  for (int frames = 0; frames < MAX_FRAMES_AT_ONCE && kit_has_output(group, peer); ++frames) {
    if (output->written == output->bytes) begin_frame(group, peer);
    moved |= write_frame(group, peer);
    if (output->written < output->bytes) break;
  }
  return kit_finish_sent(group, peer) || moved;
}

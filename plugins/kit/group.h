/* The kit's state for one group, and what its sources call in each other. */
#ifndef PLAIT_KIT_GROUP_H_
#define PLAIT_KIT_GROUP_H_

#include <errno.h>
#include <stdbool.h>

#include "frame.h"
#include "plait/kit.h"
#include "plait/kit/matcher.h"

#pragma GCC visibility push(hidden)

typedef enum {
  SEND_QUEUED,       /* In the peer's outbox. */
  RECEIVE_UNMATCHED, /* In the matcher. */
  UNDER_WAY          /* The peer knows of it, or it has matched. It cannot be cancelled. */
} P2pState;

/* A send or a receive. It lies in its task's scratch space. */
typedef struct P2pOp {
  /* A send, and a receive that has matched, use its link for the lists of their Peer. An offered
   * send uses its entry for Group.offers. */
  plait_posted posted;
  const plait_task* task;
  uint64_t length;  /* Of the whole message. */
  uint64_t wanted;  /* In a rendezvous: as much of that as the receive has room for... */
  uint64_t framed;  /* ...and how much of it has been put in frames. */
  uint64_t id;      /* Of its offer. */
  uint64_t ends_at; /* Where a send's last frame ends in the stream. */
  int32_t peer;     /* PLAIT_ANY_SOURCE until such a receive has matched. */
  P2pState state;
  bool is_part; /* Of the plugin's own collective. */
} P2pOp;

typedef char P2pOpFitsInScratch[sizeof(P2pOp) <= PLAIT_TASK_SCRATCH_BYTES ? 1 : -1];

/* An eager message or an offer that no receive has matched yet. */
typedef struct Message {
  plait_unexpected unexpected;
  uint64_t length;
  uint64_t id;
  bool is_offer;
  bool is_lost; /* It cannot be received once the connection ends. */
  char data[];
} Message;

/* The frame that is being read. */
typedef struct Input {
  FrameHeader header;
  size_t header_bytes; /* Read so far. */
  uint64_t left;       /* Of the payload. */
  char* to;
  uint64_t room;    /* At `to`. The payload past this is dropped. */
  P2pOp* receive;   /* Complete at the end of this frame. */
  Message* message; /* Set if the payload is unexpected. */
} Input;

/* The frame that is being written. */
typedef struct Output {
  FrameHeader header;
  const char* payload;
  uint64_t bytes; /* With the header. */
  uint64_t written;
} Output;

typedef struct Peer {
  int32_t rank;
  plait_kit_stream stream;
  plait_status status; /* Once this is a failure, the stream is neither read nor written. */
  char reason[96];
  int write_error;  /* What the peer had sent is still read, before this fails it. */
  uint64_t pending; /* Sends and receives with this peer. */
  uint32_t watched; /* The events that the group's epoll has for the stream. */

  Input input;
  Output output;

  plait_list outbox;    /* Sends to start, and receives whose acceptance is to be written. */
  plait_list offered;   /* Sends that wait for acceptance. */
  plait_list streaming; /* Accepted sends. The first one's data is being written. */
  plait_list finishing; /* Sends that wait for their last frame to be written and sent. */
  plait_list accepted;  /* Receives that wait for data. */
  bool streams_next;    /* `outbox` and `streaming` take turns. */
  uint64_t next_id;

  bool may_lose_output;   /* The backend's `unsent` applies to this stream. */
  uint64_t written;       /* Bytes, since the stream began... */
  uint64_t last_send_end; /* ...and where the last successful send ended among them. */

  uint64_t credit_spent; /* By this rank, and not yet returned. */
  uint64_t credit_lent;  /* Spent by the peer, and not yet returned. */
  uint64_t credit_owed;  /* The part of that whose messages have been received. */
} Peer;

/* The plugin's own collective. The core gives it one at a time. */
typedef struct Collective {
  const plait_task* task;
  int round;
  uint64_t parts; /* Pending sends and receives of this round. */
  bool is_last_round;
  plait_outcome outcome;
  void* workspace;
} Collective;

/* What a plait_transport points to. The kit leaves that struct for a plugin to define. */
typedef struct Group {
  const plait_host* host;
  plait_kit_backend backend;
  int32_t rank;
  int32_t size;
  int epoll;
  int abort_event;
  bool abort_requested; /* Atomic. Nothing else is touched by another thread. */
  bool aborted;
  uint64_t any_source_receives;
  plait_matcher matcher;
  plait_table offers;
  Collective collective;
  char inbox[8192]; /* One read takes a header with a small payload, or many of them. */
  Peer peers[];
} Group;

static inline uint64_t smaller_of(uint64_t a, uint64_t b) { return a < b ? a : b; }
static inline uint64_t bytes_of(const plait_task* task) {
  return task->count * task->element_bytes;
}
static inline bool should_retry(int error) { return error == EAGAIN || error == EINTR; }

#define NO_STREAM ((plait_kit_stream){-1, NULL})

static inline bool is_open(const plait_kit_stream* stream) {
  return stream->descriptor >= 0 || stream->context;
}

static inline P2pOp* op_at(plait_link* link) { return PLAIT_OWNER(link, P2pOp, posted.link); }

static inline P2pOp* take_first(plait_list* list) {
  P2pOp* op = op_at(list->first);
  if (op) plait_list_remove(list, list->first);
  return op;
}

static inline plait_key offer_key(const Peer* peer, uint64_t id) {
  return (plait_key){peer->rank, (uint32_t)(id >> 32), (uint32_t)id};
}

/* group.c */
void kit_post_p2p(Group* group, const plait_task* task, bool is_part);
/* Hands the task back. The op must be in no list, and is gone afterwards. */
void kit_finish(Group* group, P2pOp* op, plait_status status, const char* reason);

/* input.c. Reading and writing return whether anything happened. */
void kit_post_receive(Group* group, P2pOp* receive);
bool kit_read(Group* group, Peer* peer);

/* output.c */
void kit_post_send(Group* group, P2pOp* send);
bool kit_has_output(const Group* group, const Peer* peer);
bool kit_write(Group* group, Peer* peer);
bool kit_finish_sent(Group* group, Peer* peer);

/* failure.c */
void kit_close_stream(const plait_kit_backend* backend, plait_kit_stream* stream);
/* The connection has ended: with `error`, or in good order if that is 0. */
void kit_lose_peer(Group* group, Peer* peer, int error);
/* This rank cannot go on reading the peer's frames. */
void kit_reject_peer(Group* group, Peer* peer, plait_status status, const char* reason);
void kit_fail_peer(Group* group, Peer* peer);
void kit_fail_everything(Group* group);
void kit_drop_messages(Group* group, const Peer* peer, bool keeps_whole_ones);
/* Gives errno to host->fail. Running out of something overrides `status`. */
plait_status kit_fail_with_errno(const plait_host* host, plait_status status, const char* action);

/* collective.c */
void kit_post_collective(Group* group, const plait_task* task);
void kit_finish_part(Group* group, const plait_task* part, const plait_outcome* outcome);
void kit_advance_collective(Group* group);

#pragma GCC visibility pop

#endif /* PLAIT_KIT_GROUP_H_ */

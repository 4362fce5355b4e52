/* What two ranks write to each other: frames, each a header and perhaps a payload.
 *
 * Eager: a small message goes at once, in one frame, if the sender has credit for it. The receiver
 * returns that credit once the message has been received, so unexpected messages take bounded
 * memory.
 *
 * Rendezvous: any other message is offered. The receiver accepts it when a receive matches, and the
 * data follows in the order of acceptance. Offers need no credit, so a message that nobody receives
 * never blocks those behind it.
 */
#ifndef PLAIT_KIT_FRAME_H_
#define PLAIT_KIT_FRAME_H_

#include <stdint.h>

enum {
  FRAME_EAGER = 1, /* A whole message of `bytes` follows. */
  FRAME_OFFER,     /* Send `id` has a message of `bytes`. */
  FRAME_ACCEPT,    /* A receive waits for the first `bytes` of send `id`. */
  FRAME_DATA,      /* The next `bytes` of the oldest accepted send follow. */
  FRAME_CREDIT     /* Only returns credit. */
};

typedef struct FrameHeader {
  uint32_t kind;
  uint32_t credit; /* Any frame may return some. */
  uint32_t channel;
  uint32_t tag;
  uint64_t id;
  uint64_t bytes;
} FrameHeader;

/* Covers the receiver's record of the message too. */
static inline uint64_t credit_for(uint64_t bytes) { return bytes + 256; }

#endif /* PLAIT_KIT_FRAME_H_ */

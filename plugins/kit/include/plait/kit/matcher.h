/* Tag matching, as plugin.h asks it of a tagged plugin. It needs nothing else of the kit but
 * table.c, and no transport.
 *
 * A message takes the oldest receive that has its channel and tag, and names its source or
 * PLAIT_ANY_SOURCE. A receive takes the oldest such message. Whichever finds no partner is added,
 * and waits. Embed the structs below in your own, and get back to those with PLAIT_OWNER.
 *
 * Every operation takes constant time on average, and none fails. A zeroed matcher is empty. */
#ifndef PLAIT_KIT_MATCHER_H_
#define PLAIT_KIT_MATCHER_H_

#include "plait/kit/list.h"
#include "plait/kit/table.h"

#ifdef __cplusplus
extern "C" {
#endif
#pragma GCC visibility push(hidden)

/* A receive that waits for a message. It fits in a task's scratch space, with 64 bytes to spare. */
typedef struct plait_posted {
  plait_link link;
  plait_entry entry;
  uint64_t order;
} plait_posted;

/* A message that waits for a receive. */
typedef struct plait_unexpected {
  plait_link link;
  plait_entry entry;
  plait_entry any_source_entry;
} plait_unexpected;

typedef struct plait_matcher {
  /* All that wait, oldest first, by their `link`. Walk these to fail a peer. */
  plait_list receives;
  plait_list messages;

  plait_table receive_table;
  plait_table message_table;
  uint64_t next_order;
} plait_matcher;

/* For a new receive: removes and returns its message, or returns null. */
plait_unexpected* plait_matcher_take_message(plait_matcher* matcher, plait_key receive);
/* As plait_matcher_take_message, but leaves the message in the matcher. */
plait_unexpected* plait_matcher_find_message(plait_matcher* matcher, plait_key receive);
void plait_matcher_add_receive(plait_matcher* matcher, plait_posted* receive, plait_key key);
void plait_matcher_remove_receive(plait_matcher* matcher, plait_posted* receive);

/* For a new message: removes and returns its receive, or returns null. */
plait_posted* plait_matcher_take_receive(plait_matcher* matcher, plait_key message);
void plait_matcher_add_message(plait_matcher* matcher, plait_unexpected* message, plait_key key);
void plait_matcher_remove_message(plait_matcher* matcher, plait_unexpected* message);

/* The next message with the same source, channel and tag, or null. If a message is lost, those
 * behind it must not be received in its place. */
plait_unexpected* plait_matcher_message_behind(plait_matcher* matcher, plait_unexpected* message);

/* Frees the matcher's own memory, and leaves it empty. */
void plait_matcher_clear(plait_matcher* matcher);

#pragma GCC visibility pop
#ifdef __cplusplus
}
#endif

#endif /* PLAIT_KIT_MATCHER_H_ */

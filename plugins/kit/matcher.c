/* A message is in its table twice: under its source, and under PLAIT_ANY_SOURCE. A receive is in
 * its table once, so a message looks under both keys and takes the older.
 *
 * Usually only one waits at a time. So whichever is added to an empty list stays out of the table,
 * with a null `entry.newer`, and a search tries the first of the list before the table. */
#include "plait/kit/matcher.h"

#include "plait/plait.h"

static plait_key from_any_source(plait_key key) {
  key.peer = PLAIT_ANY_SOURCE;
  return key;
}

static int keys_match(plait_key receive, plait_key message) {
  return receive.tag == message.tag && receive.channel == message.channel &&
         (receive.peer == message.peer || receive.peer == PLAIT_ANY_SOURCE);
}

plait_unexpected* plait_matcher_find_message(plait_matcher* matcher, plait_key receive) {
  plait_unexpected* first = PLAIT_OWNER(matcher->messages.first, plait_unexpected, link);
  if (!first || keys_match(receive, first->entry.key)) return first;
  plait_entry* entry = plait_table_find(&matcher->message_table, receive);
  return receive.peer == PLAIT_ANY_SOURCE ? PLAIT_OWNER(entry, plait_unexpected, any_source_entry)
                                          : PLAIT_OWNER(entry, plait_unexpected, entry);
}

plait_unexpected* plait_matcher_take_message(plait_matcher* matcher, plait_key receive) {
  plait_unexpected* message = plait_matcher_find_message(matcher, receive);
  if (message) plait_matcher_remove_message(matcher, message);
  return message;
}

void plait_matcher_add_receive(plait_matcher* matcher, plait_posted* receive, plait_key key) {
  receive->entry.newer = NULL;
  receive->entry.key = key;
  plait_list_append(&matcher->receives, &receive->link);
  if (!receive->link.previous) return;
  receive->order = matcher->next_order++;
  plait_table_add(&matcher->receive_table, &receive->entry, key);
}

void plait_matcher_remove_receive(plait_matcher* matcher, plait_posted* receive) {
  plait_list_remove(&matcher->receives, &receive->link);
  if (receive->entry.newer) plait_table_remove(&matcher->receive_table, &receive->entry);
}

static plait_posted* oldest_receive(plait_matcher* matcher, plait_key key) {
  return PLAIT_OWNER(plait_table_find(&matcher->receive_table, key), plait_posted, entry);
}

plait_posted* plait_matcher_take_receive(plait_matcher* matcher, plait_key message) {
  plait_posted* receive = PLAIT_OWNER(matcher->receives.first, plait_posted, link);
  if (receive && !keys_match(receive->entry.key, message)) {
    plait_posted* named = oldest_receive(matcher, message);
    plait_posted* any = oldest_receive(matcher, from_any_source(message));
    receive = any && (!named || any->order < named->order) ? any : named;
  }
  if (receive) plait_matcher_remove_receive(matcher, receive);
  return receive;
}

void plait_matcher_add_message(plait_matcher* matcher, plait_unexpected* message, plait_key key) {
  message->entry.newer = NULL;
  message->entry.key = key;
  plait_list_append(&matcher->messages, &message->link);
  if (!message->link.previous) return;
  plait_table_add(&matcher->message_table, &message->entry, key);
  plait_table_add(&matcher->message_table, &message->any_source_entry, from_any_source(key));
}

void plait_matcher_remove_message(plait_matcher* matcher, plait_unexpected* message) {
  plait_list_remove(&matcher->messages, &message->link);
  if (!message->entry.newer) return;
  plait_table_remove(&matcher->message_table, &message->entry);
  plait_table_remove(&matcher->message_table, &message->any_source_entry);
}

plait_unexpected* plait_matcher_message_behind(plait_matcher* matcher, plait_unexpected* message) {
  plait_entry* oldest = plait_table_find(&matcher->message_table, message->entry.key);
  plait_entry* newer = message->entry.newer;
  if (newer == oldest) return NULL;
  return PLAIT_OWNER(newer ? newer : oldest, plait_unexpected, entry);
}

void plait_matcher_clear(plait_matcher* matcher) {
  plait_table_clear(&matcher->receive_table);
  plait_table_clear(&matcher->message_table);
  *matcher = (plait_matcher){0};
}

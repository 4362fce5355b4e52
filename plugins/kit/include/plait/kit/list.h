/* A doubly linked list whose links lie in its elements. A zeroed list is empty. */
#ifndef PLAIT_KIT_LIST_H_
#define PLAIT_KIT_LIST_H_

#include <stddef.h>

typedef struct plait_link {
  struct plait_link* next;
  struct plait_link* previous;
} plait_link;

typedef struct plait_list {
  plait_link* first;
  plait_link* last;
} plait_list;

static inline void* plait_owner_at(void* member, size_t offset) {
  return member ? (char*)member - offset : member;
}

/* The `type` whose `member` lies at `pointer`, or null if that is null. */
#define PLAIT_OWNER(pointer, type, member) ((type*)plait_owner_at(pointer, offsetof(type, member)))

static inline void plait_list_append(plait_list* list, plait_link* link) {
  link->next = NULL; /* NOLINT(modernize-use-nullptr): this is C. */
  link->previous = list->last;
  *(list->last ? &list->last->next : &list->first) = link;
  list->last = link;
}

static inline void plait_list_remove(plait_list* list, plait_link* link) {
  *(link->previous ? &link->previous->next : &list->first) = link->next;
  *(link->next ? &link->next->previous : &list->last) = link->previous;
}

#endif /* PLAIT_KIT_LIST_H_ */

/* A hash table with a first-in, first-out queue for each key. Every operation takes constant time
 * on average, however many entries share a key. Entries lie in the caller's memory, so nothing
 * fails: a table that cannot grow only gets slower. A zeroed table is empty. */
#ifndef PLAIT_KIT_TABLE_H_
#define PLAIT_KIT_TABLE_H_

#include <stddef.h>
#include <stdint.h>

#ifdef __cplusplus
extern "C" {
#endif
#pragma GCC visibility push(hidden)

typedef struct plait_key {
  int32_t peer;
  uint32_t channel;
  uint32_t tag;
} plait_key;

typedef struct plait_entry {
  struct plait_entry* newer; /* The entries of one key form a ring. */
  struct plait_entry* older;
  struct plait_entry* next_key; /* In the bucket. Only a key's oldest entry uses this. */
  plait_key key;
} plait_entry;

typedef struct plait_table {
  plait_entry* only_bucket; /* Until there are `buckets`. */
  plait_entry** buckets;
  size_t bucket_count;
  size_t key_count;
} plait_table;

void plait_table_add(plait_table* table, plait_entry* entry, plait_key key);
void plait_table_remove(plait_table* table, plait_entry* entry);
/* The oldest entry with this key, or null. */
plait_entry* plait_table_find(plait_table* table, plait_key key);
/* Frees the table's own memory, and leaves it empty. */
void plait_table_clear(plait_table* table);

#pragma GCC visibility pop
#ifdef __cplusplus
}
#endif

#endif /* PLAIT_KIT_TABLE_H_ */

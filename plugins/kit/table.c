#include "plait/kit/table.h"

#include <stdlib.h>

enum { KEYS_WITHOUT_BUCKETS = 4 };

static plait_entry** bucket_of(plait_table* table, plait_key key) {
  if (!table->buckets) return &table->only_bucket;
  const uint64_t odd = UINT64_C(0x9e3779b97f4a7c15);
  uint64_t hash = (((uint64_t)key.channel << 32 | key.tag) + (uint32_t)key.peer * odd) * odd;
  hash = (hash ^ hash >> 32) * odd;
  return &table->buckets[hash >> 32 & (table->bucket_count - 1)];
}

/* The pointer to the key's oldest entry, or else the null one that ends its bucket. */
static plait_entry** slot_of(plait_table* table, plait_key key) {
  plait_entry** slot = bucket_of(table, key);
  for (; *slot; slot = &(*slot)->next_key) {
    const plait_key other = (*slot)->key;
    if (other.tag == key.tag && other.peer == key.peer && other.channel == key.channel) break;
  }
  return slot;
}

static void move_bucket(plait_table* table, plait_entry* oldest) {
  for (plait_entry* next; oldest; oldest = next) {
    plait_entry** bucket = bucket_of(table, oldest->key);
    next = oldest->next_key;
    oldest->next_key = *bucket;
    *bucket = oldest;
  }
}

static void grow_table(plait_table* table) {
  const plait_table old = *table;
  const size_t count = old.buckets ? 2 * old.bucket_count : 16;
  plait_entry** buckets = (plait_entry**)calloc(count, sizeof(plait_entry*));
  if (!buckets) return;
  *table = (plait_table){.buckets = buckets, .bucket_count = count, .key_count = old.key_count};
  move_bucket(table, old.only_bucket);
  for (size_t i = 0; i < old.bucket_count; ++i) move_bucket(table, old.buckets[i]);
  free((void*)old.buckets);
}

void plait_table_add(plait_table* table, plait_entry* entry, plait_key key) {
  plait_entry** slot = slot_of(table, key);
  plait_entry* oldest = *slot;
  if (oldest) {
    *entry = (plait_entry){.newer = oldest, .older = oldest->older, .key = key};
    entry->older->newer = oldest->older = entry;
    return;
  }
  *entry = (plait_entry){.newer = entry, .older = entry, .key = key};
  *slot = entry;
  if (++table->key_count > table->bucket_count + KEYS_WITHOUT_BUCKETS) grow_table(table);
}

void plait_table_remove(plait_table* table, plait_entry* entry) {
  plait_entry** slot = slot_of(table, entry->key);
  if (entry->newer == entry) {
    *slot = entry->next_key;
    --table->key_count;
    return;
  }
  entry->older->newer = entry->newer;
  entry->newer->older = entry->older;
  if (*slot == entry) {
    entry->newer->next_key = entry->next_key;
    *slot = entry->newer;
  }
}

plait_entry* plait_table_find(plait_table* table, plait_key key) { return *slot_of(table, key); }

void plait_table_clear(plait_table* table) {
  free((void*)table->buckets);
  *table = (plait_table){0};
}

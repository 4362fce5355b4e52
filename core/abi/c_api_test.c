/* The C API from C99: its conventions, and what it does with bad handles and struct sizes. */
#include <stddef.h>
#include <stdio.h>
#include <string.h>

#include "plait/plugin.h"

static int failures = 0;

static void check(int holds, int line) {
  if (holds) return;
  ++failures;
  fprintf(stderr, "line %d failed. The last error was: %s\n", line, plait_error_message());
}

static int fails(plait_status actual, plait_status expected, const char* words) {
  return actual == expected && strstr(plait_error_message(), words) != NULL;
}

#define CHECK(condition) check((condition), __LINE__)

static void test_names(void) {
  int32_t value = 0;
  uint64_t bytes = 0;
  CHECK(plait_name_parse(PLAIT_TYPES, " BFloat16 ", &value) == PLAIT_OK && value == PLAIT_BFLOAT16);
  CHECK(
      fails(plait_name_parse(PLAIT_REDUCTIONS, "mean", &value), PLAIT_ERROR_NOT_FOUND, "average"));
  CHECK(strcmp(plait_name_format(PLAIT_KINDS, PLAIT_RECV), "recv") == 0);
  CHECK(strcmp(plait_name_format(PLAIT_STATUSES, PLAIT_ERROR_SYSTEM), "system") == 0);
  CHECK(plait_name_format(PLAIT_KINDS, 0) == NULL && plait_name_format(99, 1) == NULL);
  CHECK(plait_type_size(PLAIT_FLOAT64) == 8 && plait_type_size(-1) == 0);
  CHECK(plait_size_parse("64KiB", &bytes) == PLAIT_OK && bytes == 65536);
}

static void test_memory(void) {
  void* memory = &failures;
  CHECK(plait_alloc(0, &memory) == PLAIT_OK && memory == NULL && plait_free(NULL) == PLAIT_OK);
  CHECK(fails(plait_alloc(UINT64_MAX, &memory), PLAIT_ERROR_LIMIT, "18446744073709551615"));
  CHECK(plait_alloc(5000, &memory) == PLAIT_OK && ((char*)memory)[4999] == 0);
  CHECK(fails(plait_free((char*)memory + 1), PLAIT_ERROR_INVALID, "did not come from plait_alloc"));
  CHECK(plait_free(memory) == PLAIT_OK);
  CHECK(fails(plait_free(memory), PLAIT_ERROR_INVALID, "already freed"));
}

static void test_null_handles(plait_group* group) {
  const plait_op barrier = {sizeof(plait_op), PLAIT_BARRIER};
  CHECK(fails(plait_group_run(NULL, &barrier, NULL), PLAIT_ERROR_INVALID, "the group is null"));
  CHECK(fails(plait_group_run(group, NULL, NULL), PLAIT_ERROR_INVALID, "plait_op is null"));
  CHECK(fails(plait_group_post(group, &barrier, NULL), PLAIT_ERROR_INVALID, "null"));
  CHECK(fails(plait_request_wait(NULL, NULL), PLAIT_ERROR_INVALID, "the request is null"));
  CHECK(fails(plait_store_remove(NULL, "key"), PLAIT_ERROR_INVALID, "the store is null"));
  CHECK(fails(plait_group_create(NULL, NULL), PLAIT_ERROR_INVALID, "null"));
  CHECK(plait_group_rank(NULL) == -1 && plait_group_size(NULL) == -1);
  plait_group_destroy(NULL);
  plait_request_destroy(NULL);
  plait_store_destroy(NULL);
}

static void test_struct_sizes(plait_group* group) {
  const int32_t input = 7;
  int32_t output = 0;
  struct {
    plait_op op;
    uint64_t room[16]; /* For the fields that are newer than the headers of this build. */
    uint64_t later_field;
  } newer = {{sizeof(newer), PLAIT_ALLREDUCE, &input, &output, 1, PLAIT_INT32}, {0}, 0};
  struct {
    plait_result result;
    uint64_t later_field;
  } outcome = {{sizeof(outcome)}, 99};
  CHECK(plait_group_run(group, &newer.op, &outcome.result) == PLAIT_OK && output == 7);
  CHECK(outcome.result.state == PLAIT_COMPLETE && outcome.later_field == 0);

  newer.later_field = 1;
  CHECK(fails(plait_group_run(group, &newer.op, NULL), PLAIT_ERROR_UNSUPPORTED, "does not know"));

  /* Nothing past an older struct's size is read or written. */
  newer.op.struct_size = offsetof(plait_op, peer);
  newer.op.peer = 1234;
  outcome.result.struct_size = offsetof(plait_result, bytes);
  outcome.result.bytes = 99;
  CHECK(plait_group_run(group, &newer.op, &outcome.result) == PLAIT_OK &&
        outcome.result.bytes == 99);

  newer.op.struct_size = 0;
  CHECK(fails(plait_group_run(group, &newer.op, NULL), PLAIT_ERROR_INVALID, "sizeof(plait_op)"));
}

static void test_bad_groups(plait_group* group, plait_group_config config) {
  const int32_t ranks[] = {0, 0, 1};
  plait_group* made = NULL;
  int32_t rank = 0;
  CHECK(fails(plait_group_subgroup(group, ranks, 2, NULL, &made), PLAIT_ERROR_INVALID, "twice"));
  CHECK(fails(plait_group_subgroup(group, ranks + 1, 2, NULL, &made), PLAIT_ERROR_INVALID,
              "member 1"));
  CHECK(
      fails(plait_group_subgroup(group, ranks, 0, NULL, &made), PLAIT_ERROR_INVALID, "size is 0"));
  CHECK(fails(plait_group_subgroup(group, ranks, 1, &config, &made), PLAIT_ERROR_INVALID,
              "rendezvous"));
  CHECK(fails(plait_group_split(group, -2, 0, NULL, &made), PLAIT_ERROR_INVALID, "PLAIT_NO_COLOR"));
  const plait_group_config from_environment = {sizeof(config), .backend = config.backend};
  CHECK(
      fails(plait_group_create(&from_environment, &made), PLAIT_ERROR_INVALID, "RANK is not set"));
  CHECK(made == NULL && plait_group_create(&config, &made) == PLAIT_OK);
  CHECK(fails(plait_group_translate(group, 0, made, &rank), PLAIT_ERROR_INVALID, "same world"));
  CHECK(fails(plait_group_translate(group, 1, group, &rank), PLAIT_ERROR_INVALID, "rank 1 is out"));
  plait_group_destroy(made);
  config.size = 2;
  CHECK(fails(plait_group_create(&config, &made), PLAIT_ERROR_INVALID, "port 0"));
  config.rank = 2;
  CHECK(fails(plait_group_create(&config, &made), PLAIT_ERROR_INVALID, "rank is 2 but size is 2"));
}

static void test_batch_limit(plait_group* group) {
  const plait_op* op = NULL;
  plait_request* request = NULL;
  CHECK(fails(plait_group_post_batch(group, &op, UINT64_MAX, &request), PLAIT_ERROR_LIMIT,
              "1048576"));
}

int main(void) {
  const plait_group_config config = {.struct_size = sizeof(config),
                                     .backend = "plugins/example/libplait_example.so",
                                     .rendezvous = "tcp://127.0.0.1:0",
                                     .size = 1};
  plait_group* group = NULL;
  CHECK(plait_group_create(&config, &group) == PLAIT_OK);
  test_names();
  test_memory();
  test_null_handles(group);
  test_struct_sizes(group);
  test_bad_groups(group, config);
  test_batch_limit(group);
  plait_group_destroy(group);
  return failures != 0;
}

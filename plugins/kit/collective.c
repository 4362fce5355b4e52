/* Runs the plugin's own collectives, as rounds of sends and receives. */
#include <stdlib.h>

#include "group.h"

/* The core's channels are below 128. */
#define PART_CHANNEL UINT32_MAX

typedef struct Part {
  plait_task task;
  P2pOp op;
} Part;

/* The first failure is the one that is reported. */
static void fail_collective(Group* group, plait_status status, int32_t peer, const char* reason) {
  plait_outcome* outcome = &group->collective.outcome;
  if (outcome->status != PLAIT_OK) return;
  outcome->status = status;
  outcome->peer = peer;
  outcome->message = reason;
}

void kit_post_collective(Group* group, const plait_task* task) {
  group->collective = (Collective){.task = task, .outcome = {.struct_size = sizeof(plait_outcome)}};
  if (!group->backend.collective) {
    fail_collective(group, PLAIT_ERROR_UNSUPPORTED, -1,
                    "the plugin's `supports` claims a collective, but it has no `collective`");
  }
}

void kit_finish_part(Group* group, const plait_task* part, const plait_outcome* outcome) {
  if (outcome->status != PLAIT_OK) {
    fail_collective(group, outcome->status, outcome->peer, outcome->message);
  } else if (outcome->bytes != bytes_of(part)) {
    fail_collective(group, PLAIT_ERROR_SYSTEM, outcome->peer,
                    "a send and its receive differ in length, within the plugin's collective");
  }
  --group->collective.parts;
  free((Part*)part);
}

static void run_round(Group* group) {
  Collective* collective = &group->collective;
  const plait_status status =
      group->backend.collective((plait_transport*)group, collective->task, collective->round++);
  collective->is_last_round = status != PLAIT_PENDING;
  if (status == PLAIT_OK || status == PLAIT_PENDING) return;
  fail_collective(group, status, -1, "the plugin's collective failed");
}

void kit_advance_collective(Group* group) {
  Collective* collective = &group->collective;
  while (collective->task && collective->parts == 0) {
    if (group->aborted) fail_collective(group, PLAIT_ERROR_ABORTED, -1, "the group was aborted");
    if (collective->outcome.status == PLAIT_OK && !collective->is_last_round) {
      run_round(group);
      continue;
    }
    const Collective ended = *collective;
    *collective = (Collective){0};
    free(ended.workspace);
    group->host->complete(ended.task, &ended.outcome);
  }
}

static void start_part(Group* group, plait_task task) {
  Part* part = malloc(sizeof(Part));
  if (!part) {
    fail_collective(group, PLAIT_ERROR_LIMIT, -1, "out of memory");
    return;
  }
  part->task = task;
  part->task.channel = PART_CHANNEL;
  part->task.element_bytes = 1;
  part->task.scratch = &part->op;
  ++group->collective.parts;
  kit_post_p2p(group, &part->task, true);
}

void plait_kit_send(plait_transport* transport, int32_t peer, const void* data, uint64_t bytes) {
  start_part((Group*)transport,
             (plait_task){.kind = PLAIT_SEND, .input = data, .count = bytes, .peer = peer});
}

void plait_kit_receive(plait_transport* transport, int32_t peer, void* data, uint64_t bytes) {
  start_part((Group*)transport,
             (plait_task){.kind = PLAIT_RECV, .output = data, .count = bytes, .peer = peer});
}

void* plait_kit_workspace(plait_transport* transport, uint64_t bytes) {
  Group* group = (Group*)transport;
  Collective* collective = &group->collective;
  if (!collective->workspace) collective->workspace = malloc(bytes ? bytes : 1);
  if (!collective->workspace) fail_collective(group, PLAIT_ERROR_LIMIT, -1, "out of memory");
  return collective->workspace;
}

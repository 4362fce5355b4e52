// The functions that run operations and wait for them.
#include <vector>

#include "core/abi/handles.h"
#include "core/engine/background.h"
#include "core/engine/wait.h"

using namespace plait::core;

namespace {

plait_status WaitFor(plait_request* request, plait_state goal, uint64_t patience_ms,
                     plait_result* result) {
  return Guard([&] {
    const plait_request& handle = Use(request, "the request");
    CheckResult(result);
    if (!handle.request->reached(goal)) {
      const Time now = Clock::now();
      Await(*handle.engine, {*handle.request, goal}, now, After(now, patience_ms));
    }
    return Report(*handle.request, result, goal);
  });
}

}  // namespace

plait_status plait_group_run(plait_group* group, const plait_op* op, plait_result* result) {
  return Guard([&] { return Use(group, "the group").group->engine()->Run(op, result); });
}

plait_status plait_group_post(plait_group* group, const plait_op* op, plait_request** request) {
  return plait_group_post_batch(group, &op, 1, request);
}

plait_status plait_group_post_batch(plait_group* group, const plait_op* const* ops, uint64_t count,
                                    plait_request** requests) {
  return Guard([&] {
    // A copy: a callback that runs during this call may be another thread's cue to destroy the
    // group.
    const std::shared_ptr<Engine> engine =
        Use(group, "the group").group->engine()->shared_from_this();
    if (count == 0) return;
    NotNull(ops, "ops");
    std::vector<std::unique_ptr<plait_request>> handles;
    std::vector<Request*> pointers;
    // A count beyond any batch is no guide to how much of `ops` can be read.
    engine->Validate({ops, count <= Engine::kMaxPending ? count : 0}, [&] {
      engine->CheckRoom(count);
      NotNull(requests, "the request's out-parameter");
      Background::Require();
      handles.resize(count);
      pointers.resize(count);
      for (uint64_t i = 0; i < count; ++i) {
        handles[i].reset(
            new plait_request{.engine = engine, .request = std::make_shared<Request>()});
        pointers[i] = handles[i]->request.get();
      }
    });
    engine->Submit({ops, count}, pointers);
    uint64_t callbacks = 0;
    for (uint64_t i = 0; i < count; ++i) {
      callbacks += pointers[i]->callback != nullptr && !pointers[i]->complete() ? 1 : 0;
      requests[i] = handles[i].release();
    }
    // If an earlier callback is pending, the thread has been woken for that.
    const bool urgent = callbacks != 0 && engine->pending_callbacks() <= callbacks;
    if (engine->has_work()) Background::Attend(*engine, urgent);
  });
}

plait_status plait_request_wait_for(plait_request* request, uint64_t patience_ms,
                                    plait_result* result) {
  return WaitFor(request, PLAIT_COMPLETE, patience_ms, result);
}

plait_status plait_request_wait_enqueued(plait_request* request, uint64_t patience_ms,
                                         plait_result* result) {
  return WaitFor(request, PLAIT_ENQUEUED, patience_ms, result);
}

plait_status plait_request_test(plait_request* request, plait_result* result) {
  return plait_request_wait_for(request, 0, result);
}

plait_status plait_request_wait(plait_request* request, plait_result* result) {
  return plait_request_wait_for(request, PLAIT_NO_TIMEOUT, result);
}

plait_status plait_request_set_timeout(plait_request* request, uint64_t timeout_ms) {
  return Guard([&] {
    const plait_request& handle = Use(request, "the request");
    handle.engine->SetTimeout(*handle.request, timeout_ms);
  });
}

void plait_request_destroy(plait_request* request) { Destroy(request); }

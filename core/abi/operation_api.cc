// The functions that run operations and wait for them.
#include <vector>

#include "core/abi/handles.h"
#include "core/progress/background.h"
#include "core/progress/wait.h"

using namespace plait::core;

namespace {

plait_status WaitFor(plait_request* request, plait_state wanted, uint64_t timeout_ms,
                     plait_result* result) {
  return Guard([&] {
    const plait_request& handle = Use(request, "the request");
    CheckResult(result);
    if (Goal goal{handle.request->visible_state, wanted}; !goal.reached()) {
      goal.needs_peer = !handle.engine->IsToSelf(*handle.request);
      const Time now = Clock::now();
      Await(*handle.engine, goal, now, After(now, timeout_ms));
    }
    return handle.request->Report(result, wanted);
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
    // A copy, since a callback that runs during this call may lead another thread to destroy the
    // group.
    // NOLINTNEXTLINE(performance-unnecessary-copy-initialization)
    const std::shared_ptr<Engine> engine = Use(group, "the group").group->engine();
    if (count == 0) return;
    NotNull(ops, "ops");
    std::vector<std::unique_ptr<plait_request>> handles;
    std::vector<Request*> pointers;
    // A count above the limit is probably garbage, so `ops` is not read that far.
    engine->Validate({ops, count <= kMaxPendingRequests ? count : 0}, [&] {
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
    if (engine->has_work()) Background::Notify(*engine, urgent);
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

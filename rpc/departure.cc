#include "rpc/departure.h"

#include <algorithm>

#include "rpc/responder.h"
#include "rpc/worker.h"

namespace plait::rpc::detail {

void Departure::Run(Time deadline) {
  const auto are_earlier_done = std::make_shared<std::atomic<bool>>(false);
  worker_.calls.HoldUntilDone(std::nullopt,
                              worker_.OnLastRelease([are_earlier_done](Worker& worker) {
                                *are_earlier_done = true;
                                worker.scheduler.Wake();
                              }));
  AwaitOwnWork([&] { return are_earlier_done->load(); }, deadline);
  RunRound(deadline);
  is_refusing_ = true;
  const auto is_idle = [&] { return worker_.calls.are_all_done() && worker_.scheduler.is_idle(); };
  for (bool was_quiet = false; !was_quiet;) {
    const uint64_t served = served_;
    AwaitOwnWork(is_idle, deadline);
    RunRound(deadline);
    AwaitOwnWork(is_idle, deadline);
    was_quiet = served == served_;
  }
}

void Departure::AwaitOwnWork(const Scheduler::Condition& is_done, Time deadline) {
  if (worker_.scheduler.Await(is_done, deadline, true)) return;
  throw Error(PLAIT_ERROR_TIMEOUT, "the shutdown timed out, since this worker still had work");
}

void Departure::RunRound(Time deadline) {
  std::vector<std::shared_ptr<Call>> calls;
  for (const int32_t peer : worker_.directory.live()) {
    const auto call = worker_.NewCall(peer, "leaving", std::chrono::milliseconds(0));
    call->is_farewell = true;
    worker_.SendRequest(calls.emplace_back(call), {Kind::kLeave});
  }
  // One that failed is done too: its worker is lost.
  for (const std::shared_ptr<Call>& call : calls) {
    if (worker_.scheduler.Await([&] { return call->is_done.load(); }, deadline, true)) continue;
    throw Error(PLAIT_ERROR_TIMEOUT, "the shutdown timed out, since " + worker_.NameOf(call->peer) +
                                         " still had calls to this worker, or did not respond");
  }
}

void Departure::CheckRequest(int32_t sender, const Frame& request) {
  if (!is_refusing_ || request.kind == Kind::kLeave || request.kind == Kind::kHold) return;
  const bool is_backward = request.kind == Kind::kDiscover || request.kind == Kind::kGradient;
  if (!is_backward && sender != worker_.self && !worker_.calls.MayHaveCaused(request.depth)) {
    throw Error(PLAIT_ERROR_PEER_LOST, "it is shutting down, and did not run the call");
  }
  ++served_;
}

void Departure::OnLeave(int32_t sender, const std::shared_ptr<Responder>& responder) {
  if (sender != worker_.self) worker_.directory.MarkLeaving(sender);
  worker_.calls.HoldUntilDone(sender, worker_.OnLastRelease([responder](Worker& /*worker*/) {
    responder->Send(Message{});
  }));
}

}  // namespace plait::rpc::detail

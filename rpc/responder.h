// Sends the one response to a request.
#pragma once

#include <atomic>

#include "rpc/references.h"

namespace plait::rpc::detail {

class Responder {
 public:
  // If `owned` is set, the result is stored there, and the response is empty.
  Responder(Worker& worker, int32_t caller, const Frame& request,
            std::shared_ptr<OwnedValue> owned = {});
  ~Responder();

  void Send(Message result);
  void Send(std::shared_ptr<const Value> result);
  void Fail(const Failure& failure);
  // As Fail, for a failure whose text already names its worker.
  void Forward(const Failure& failure);

 private:
  // Takes the right to respond. Null if that is taken, or the worker is gone.
  std::shared_ptr<Worker> Claim();
  void SendFailure(Worker& worker, const Failure& failure);

  const std::weak_ptr<Worker> worker_;
  const int32_t caller_;
  const uint64_t call_;
  const uint64_t context_;  // 0 if no gradient passes through the reply.
  std::shared_ptr<OwnedValue> owned_;
  std::atomic<bool> is_answered_ = false;
};

}  // namespace plait::rpc::detail

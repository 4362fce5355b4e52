// The answer to one request.
#pragma once

#include <atomic>

#include "rpc/references.h"

namespace plait::rpc::detail {

class Replier {
 public:
  // If `owned` is set, the result goes there, and the caller only hears that it is done.
  Replier(Worker& worker, int32_t caller, const Frame& request, std::shared_ptr<Owned> owned = {});
  Replier(const Replier&) = delete;
  Replier& operator=(const Replier&) = delete;
  ~Replier();

  void Send(Message result);
  void Send(std::shared_ptr<const Value> result);
  void Fail(const Failure& failure);
  // As Fail, for one whose text names its worker already.
  void Forward(const Failure& failure);

 private:
  // Null if it has been answered, or the worker is gone.
  std::shared_ptr<Worker> Claim();
  void Refuse(Worker& worker, const Failure& failure);

  const std::weak_ptr<Worker> worker_;
  const int32_t caller_;
  const uint64_t call_;
  const uint64_t context_;  // 0 if no gradient passes through the reply.
  std::shared_ptr<Owned> owned_;
  std::atomic<bool> is_answered_ = false;
};

}  // namespace plait::rpc::detail

// One worker's state of one backward pass. backward.h has the protocol.
#pragma once

#include <atomic>
#include <deque>
#include <map>
#include <mutex>

#include "plait/autograd.hpp"
#include "rpc/calls.h"

namespace plait::rpc::detail {

using MessageName = std::pair<int32_t, uint64_t>;  // Its sender, and its number there.
using SentVariables = std::map<uint64_t, std::map<uint64_t, Variable>>;  // By message and index.

// What discovery has marked.
struct Marks {
  std::unique_ptr<LocalPass> local;
  SentVariables sent;
  std::map<MessageName, size_t> received;  // How many tensors of each.
};

// Thread-safe. Once it has failed, Mark, Start and TakeGradients throw the failure.
class Pass {
 public:
  Pass(uint64_t pass_id, uint64_t context_id) : id(pass_id), context(context_id) {}

  // Marks what `losses` and `sent` depend on. Returns the received tensors that are new among that,
  // by their senders.
  std::map<int32_t, std::vector<Port>> Mark(Engine& engine, std::span<const Variable> losses,
                                            const SentVariables& sent);
  // Ends discovery. Only the first call gets the marks, and its caller must run the engine.
  std::unique_ptr<Marks> Start();

  void PutGradients(Frame frame);
  // The oldest kGradient frame, if there is any.
  std::optional<Frame> TakeGradients();
  // TakeGradients would return a frame, or throw.
  bool has_news() const { return has_news_; }

  // Only the first failure counts. For that one, returns what the pass held, for the caller to
  // free.
  std::shared_ptr<void> Fail(const Failure& failure);
  std::optional<Failure> failure() const;

  const uint64_t id;
  const uint64_t context;

 private:
  void ThrowIfFailed() const;

  std::atomic<bool> has_news_ = false;

  // Guards the rest.
  mutable std::mutex mutex_;
  std::unique_ptr<Marks> marks_ = std::make_unique<Marks>();  // Null once started or failed.
  std::deque<Frame> gradients_;
  std::optional<Failure> failure_;
};

}  // namespace plait::rpc::detail

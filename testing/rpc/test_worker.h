// An agent with one thread, and the functions that tests call.
#pragma once

#include <future>
#include <mutex>
#include <thread>
#include <utility>

#include <gtest/gtest.h>

#include "testing/rpc/scalars.h"

namespace plait::testing {

class TestWorker {
 public:
  explicit TestWorker(Group group, rpc::Options options = {.threads = 1}) {
    const std::string name = "w" + std::to_string(group.rank());
    agent_.emplace(name, std::move(group), WithFunctions(std::move(options)));
    started_.set_value();
  }
  // In a job whose workers come and go.
  TestWorker(int32_t id, const GroupConfig& config, rpc::Options options = {.threads = 1}) {
    agent_.emplace("w" + std::to_string(id), id, config, WithFunctions(std::move(options)));
    started_.set_value();
  }

  rpc::Agent& operator*() {
    has_started_.wait();
    return *agent_;
  }
  rpc::Agent* operator->() { return &**this; }

  std::vector<std::pair<rpc::Message, rpc::Reply>> TakeHeld() {
    const std::lock_guard lock(mutex_);
    return std::exchange(held_, {});
  }
  size_t held() {
    const std::lock_guard lock(mutex_);
    return held_.size();
  }

  const std::shared_ptr<ScalarEngine> engine = std::make_shared<ScalarEngine>();

 private:
  rpc::Options WithFunctions(rpc::Options options) {
    options.engine = engine;
    options.functions["echo"] = [](rpc::Message given, const rpc::Reply& reply) {
      reply.Send(std::move(given));
    };
    options.functions["fail"] = [](const rpc::Message& /*given*/, const rpc::Reply& /*reply*/) {
      throw std::runtime_error("on purpose");
    };
    // Squares its first tensor. Each byte is a further worker to pass the call on to.
    options.functions["relay"] = [this](rpc::Message given, const rpc::Reply& reply) {
      if (!given.tensors.empty()) {
        given.tensors[0] = Pack(Times(Unpack(given.tensors[0]), Unpack(given.tensors[0])));
      }
      if (given.bytes.empty()) return reply.Send(std::move(given));
      const int next = static_cast<uint8_t>(given.bytes[0]);
      given.bytes.erase(0, 1);
      reply.Send((*this)->Call(next, "relay", std::move(given)).Wait());
    };
    // Keeps its arguments, and its reply, for the test to take.
    options.functions["hold"] = [this](rpc::Message given, const rpc::Reply& reply) {
      const std::lock_guard lock(mutex_);
      held_.emplace_back(std::move(given), reply);
    };
    return options;
  }

  std::mutex mutex_;
  std::vector<std::pair<rpc::Message, rpc::Reply>> held_;
  std::promise<void> started_;
  std::shared_future<void> has_started_ = started_.get_future();
  std::optional<rpc::Agent> agent_;
};

// For what another worker's message will bring about.
inline ::testing::AssertionResult Eventually(const std::function<bool()>& holds) {
  using namespace std::chrono_literals;
  for (const auto deadline = std::chrono::steady_clock::now() + 20s; !holds();
       std::this_thread::sleep_for(500us)) {
    if (std::chrono::steady_clock::now() > deadline) {
      return ::testing::AssertionFailure() << "it never came true";
    }
  }
  return ::testing::AssertionSuccess();
}

inline ::testing::AssertionResult ComesToHoldNothing(TestWorker& worker) {
  rpc::Counts counts;
  return Eventually([&] {
           counts = worker->counts();
           return counts.calls + counts.values + counts.references + counts.contexts == 0;
         })
         << ": it has " << counts.calls << " calls, " << counts.values << " values, "
         << counts.references << " references and " << counts.contexts << " contexts";
}

}  // namespace plait::testing

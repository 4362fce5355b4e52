// A context in which Gloo's collectives can be stopped. They ignore a wait that was aborted, so
// this stands between them and the transport, keeps track of their buffers, and throws instead.
#pragma once

#include <gloo/context.h>

#include <set>
#include <stdexcept>
#include <string>

#include "plait/mutex.hpp"
#include "plugins/gloo/pairs.h"

namespace plait::gloo_plugin {

// What a collective throws in this context when a connection fails or it is aborted.
struct Interruption {
  int peer;
  std::string why;
};

class AbortableContext final : public gloo::Context {
 public:
  explicit AbortableContext(Pairs& pairs)
      : Context(pairs.context().rank, pairs.context().size), pairs_(pairs) {
    transportContext_ = std::make_shared<Transport>(*this);
    setTimeout(kForever);
  }

  // Thread-safe. Every later collective throws too.
  void Abort() {
    const MutexLock lock(mutex_);
    aborted_ = true;
    for (gloo::transport::UnboundBuffer* buffer : buffers_) {
      buffer->abortWaitSend();
      buffer->abortWaitRecv();
    }
  }

 private:
  class WatchedBuffer final : public gloo::transport::UnboundBuffer {
   public:
    WatchedBuffer(AbortableContext& context, void* memory, size_t bytes)
        : UnboundBuffer(memory, bytes),
          context_(context),
          real_(context.pairs_.Wrap(memory, bytes)) {
      const MutexLock lock(context_.mutex_);
      if (context_.aborted_) throw Interruption{-1, "aborted"};
      context_.buffers_.insert(real_.get());
    }
    ~WatchedBuffer() override {
      const MutexLock lock(context_.mutex_);
      context_.buffers_.erase(real_.get());
    }

    void send(int rank, uint64_t slot, size_t offset, size_t bytes) override {
      Call(destination_ = rank, [&] { real_->send(rank, slot, offset, bytes); });
    }
    void recv(int rank, uint64_t slot, size_t offset, size_t bytes) override {
      Call(source_ = rank, [&] { real_->recv(rank, slot, offset, bytes); });
    }
    void recv(std::vector<int> /*ranks*/, uint64_t /*slot*/, size_t /*offset*/,
              size_t /*bytes*/) override {
      throw std::logic_error("no collective receives from any rank");
    }
    bool waitSend(int* rank, std::chrono::milliseconds /*timeout*/) override {
      return Wait(destination_, [&] { return real_->waitSend(rank, kForever); });
    }
    bool waitRecv(int* rank, std::chrono::milliseconds /*timeout*/) override {
      return Wait(source_, [&] { return real_->waitRecv(rank, kForever); });
    }
    void abortWaitSend() override { real_->abortWaitSend(); }
    void abortWaitRecv() override { real_->abortWaitRecv(); }

   private:
    template <typename Function>
    std::invoke_result_t<Function> Call(int peer, Function function) const {
      context_.RequirePair(peer);
      try {
        return function();
      } catch (const std::exception& error) {
        throw Interruption{peer, error.what()};
      }
    }
    template <typename Function>
    bool Wait(int peer, Function wait) const {
      if (!Call(peer, wait)) throw Interruption{-1, "aborted"};
      return true;
    }

    AbortableContext& context_;
    Buffer real_;
    int destination_ = -1;
    int source_ = -1;
  };

  class Transport final : public gloo::transport::Context {
   public:
    explicit Transport(AbortableContext& owner) : Context(owner.rank, owner.size), owner_(owner) {}

    std::unique_ptr<gloo::transport::Pair>& getPair(int peer) override {
      return owner_.RequirePair(peer);
    }
    std::unique_ptr<gloo::transport::Pair>& createPair(int peer) override { return getPair(peer); }
    Buffer createUnboundBuffer(void* memory, size_t bytes) override {
      return std::make_unique<WatchedBuffer>(owner_, memory, bytes);
    }

   private:
    AbortableContext& owner_;
  };

  std::unique_ptr<gloo::transport::Pair>& RequirePair(int peer) const {
    std::unique_ptr<gloo::transport::Pair>& pair = pairs_.context().getPair(peer);
    if (!pair) throw Interruption{peer, "the connection is closed"};
    return pair;
  }

  Pairs& pairs_;
  Mutex mutex_;
  std::set<gloo::transport::UnboundBuffer*> buffers_ PLAIT_GUARDED_BY(mutex_);
  bool aborted_ PLAIT_GUARDED_BY(mutex_) = false;
};

}  // namespace plait::gloo_plugin

#include "plugins/gloo/abortable.h"

#include <stdexcept>

namespace plait::gloo_plugin {

namespace {

constexpr const char* kClosed = "the connection is closed";

}  // namespace

class AbortableContext::WatchedBuffer final : public gloo::transport::UnboundBuffer {
 public:
  WatchedBuffer(AbortableContext& context, Pairs& pairs, void* memory, size_t bytes)
      : UnboundBuffer(memory, bytes),
        context_(context),
        pairs_(pairs),
        real_(pairs.Wrap(memory, bytes)) {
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
    if (!pairs_.context().getPair(peer)) throw Interruption{peer, kClosed};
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
  Pairs& pairs_;
  Buffer real_;
  int destination_ = -1;
  int source_ = -1;
};

class AbortableContext::Transport final : public gloo::transport::Context {
 public:
  Transport(AbortableContext& owner, Pairs& pairs)
      : Context(owner.rank, owner.size), owner_(owner), real_(pairs) {}

  std::unique_ptr<gloo::transport::Pair>& getPair(int peer) override {
    std::unique_ptr<gloo::transport::Pair>& pair = real_.context().getPair(peer);
    if (!pair) throw Interruption{peer, kClosed};
    return pair;
  }
  std::unique_ptr<gloo::transport::Pair>& createPair(int peer) override { return getPair(peer); }
  Buffer createUnboundBuffer(void* memory, size_t bytes) override {
    return std::make_unique<WatchedBuffer>(owner_, real_, memory, bytes);
  }

 private:
  AbortableContext& owner_;
  Pairs& real_;
};

AbortableContext::AbortableContext(Pairs& pairs)
    : Context(pairs.context().rank, pairs.context().size) {
  transportContext_ = std::make_shared<Transport>(*this, pairs);
  setTimeout(kForever);
}

void AbortableContext::Abort() {
  const MutexLock lock(mutex_);
  aborted_ = true;
  for (gloo::transport::UnboundBuffer* buffer : buffers_) {
    buffer->abortWaitSend();
    buffer->abortWaitRecv();
  }
}

}  // namespace plait::gloo_plugin

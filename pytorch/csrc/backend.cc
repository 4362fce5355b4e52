#include "pytorch/csrc/backend.h"

#include <ATen/EmptyTensor.h>
#include <ATen/record_function.h>

#include <torch/csrc/distributed/c10d/ProcessGroup.hpp>

#include "ddp/fork_copies.h"
#include "ddp/libtorch/tensors.h"

namespace plait::pytorch {
namespace {

// How long shutdown waits for collectives that the program never waited for.
constexpr auto kShutdownTimeout = 5s;
constexpr int kShrinkAborts = 1;

class Work final : public c10d::Work {
 public:
  Work(int rank, c10d::OpType type, const char* title, const Tensors& inputs,
       std::shared_ptr<Operation> operation, std::shared_ptr<CompletionThread> thread,
       uint64_t sequence)
      : c10d::Work(rank, type, at::hasCallbacks() ? title : nullptr,
                   at::hasCallbacks() ? std::optional(inputs) : std::nullopt),
        operation_(std::move(operation)),
        completion_thread_(std::move(thread)),
        sequence_(sequence) {
    if (recordFunctionEndCallback_) operation_->OnDelivery(std::move(recordFunctionEndCallback_));
  }
  // NOLINTNEXTLINE(bugprone-exception-escape): its tensors must not be freed while they are in use.
  ~Work() override {
    if (!operation_->is_finished() && operation_.use_count() == 1)
      operation_->ReleaseTensorsIfFollowed();
    WatchInBackground();
  }

  bool isCompleted() override { return operation_->posted() && operation_->AwaitCompletion(0ms); }
  bool isSuccess() const override { return !operation_->error(); }
  std::exception_ptr exception() const override { return operation_->error(); }
  uint64_t getSequencenumber() const override { return sequence_; }
  std::vector<at::Tensor> result() override { return operation_->results(); }
  void synchronize() override { operation_->Wait(); }
  void blockCurrentStream() override { operation_->Wait(); }

  int sourceRank() const override {
    operation_->StartTimeouts();
    WithoutGil([&] {
      while (!operation_->AwaitCompletion(kSignalInterval)) CheckSignals();
    });
    return operation_->source();
  }

  bool wait(std::chrono::milliseconds timeout) override {
    operation_->Wait(timeout > kNoTimeout ? std::optional(timeout) : std::nullopt);
    if (c10d::allow_inflight_collective_as_graph_input()) {
      c10d::unregister_work(c10::intrusive_ptr<c10d::Work>::unsafe_reclaim_from_nonowning(this));
    }
    return true;
  }

  c10::intrusive_ptr<c10::ivalue::Future> getFuture() override {
    c10::intrusive_ptr<c10::ivalue::Future> future = operation_->Future();
    // Plait is not told of a wait for the future.
    operation_->StartTimeouts();
    // A callback may go on to wait for this future, and so block the completion thread.
    if (CompletionThread::IsCurrentThread() && operation_->posted()) {
      operation_->in_order() ? DeliverHere() : WatchOnNewThread();
    }
    WatchInBackground();
    return future;
  }

 private:
  void DeliverHere() {
    WithoutGil([&] {
      while (!operation_->AwaitDelivery(kSignalInterval)) CheckSignals();
    });
  }

  // A send or receive cannot be awaited here: it may depend on one that is yet to be posted.
  void WatchOnNewThread() {
    watched_ = true;
    const auto another = std::make_shared<CompletionThread>();
    another->Watch(operation_);
    another->StopWhenIdle();
  }

  void WatchInBackground() {
    if (!operation_->is_finished() && !watched_.exchange(true))
      completion_thread_->Watch(operation_);
  }

  const std::shared_ptr<Operation> operation_;
  const std::shared_ptr<CompletionThread> completion_thread_;
  const uint64_t sequence_;
  std::atomic<bool> watched_ = false;
};

GroupConfig ConfigOf(const Settings& settings) {
  return {settings.name, settings.backend, settings.options, std::max(settings.timeout, 1ms)};
}

}  // namespace

Group CreateOn(const c10::intrusive_ptr<c10d::Store>& store, int rank, int size,
               const Settings& settings) {
  return MakeInterruptibly([=] {
    const Store wrapped = WrapStore(store);
    GroupConfig config = ConfigOf(settings);
    config.store = &wrapped;
    config.rank = rank;
    config.size = size;
    return Group::Create(config);
  });
}

Backend::Backend(Group group, Settings settings)
    : c10d::Backend(group.rank(), group.size()),
      settings_(std::move(settings)),
      plugin_(group.backend()),
      tagged_((CapabilitiesOf(settings_.backend) & PLAIT_CAPABILITY_TAGGED) != 0),
      timeout_(settings_.timeout),
      policy_(settings_.has_accelerator ? FailurePolicy::FromEnvironment() : FailurePolicy()),
      devices_(std::make_shared<Devices>(settings_.backend)) {
  Adopt(std::move(group));
  init();
}

void Backend::Adopt(Group group) {
  auto [shared, failures] =
      Translated([&] { return DeviceFailures::Watch(std::move(group), policy_, devices_); });
  const MutexLock lock(mutex_);
  failures_ = std::move(failures);
  group_.swap(shared);
}

std::shared_ptr<DeviceFailures> Backend::failures() const {
  const MutexLock lock(mutex_);
  return failures_;
}

// NOLINTNEXTLINE(bugprone-exception-escape): pybind11 throws only if Python is broken.
Backend::~Backend() {
  std::shared_ptr<const Group> group = std::move(group_);
  WithoutGil([&] {
    failures()->AwaitReportedDone([] {});
    group.reset();
  });
  completion_thread_->StopWhenIdle();
}

std::shared_ptr<const Group> Backend::group() const {
  const MutexLock lock(mutex_);
  if (group_) return group_;
  std::rethrow_exception(DistributedError(PLAIT_ERROR_ABORTED, "the process group was destroyed"));
}

c10::intrusive_ptr<Backend> Backend::Subgroup(const std::vector<int>& ranks, Settings settings) {
  const std::shared_ptr<const Group> parent = group();
  Group made = MakeInterruptibly(
      [parent, ranks, config = ConfigOf(settings)] { return parent->Subgroup(ranks, config); },
      parent.get());
  if (settings.backend.empty()) settings.backend = settings_.backend;
  return c10::make_intrusive<Backend>(std::move(made), std::move(settings));
}

c10::intrusive_ptr<c10d::Backend::Options> Backend::getBackendOptions() {
  return c10::make_intrusive<Options>(getBackendName(), timeout_);
}

c10::intrusive_ptr<c10d::Backend> Backend::split(const c10::intrusive_ptr<c10d::Store>& /*store*/,
                                                 const std::vector<int>& ranks,
                                                 const c10::intrusive_ptr<Options>& options) {
  if (std::ranges::count(ranks, rank_) == 0) return nullptr;
  return Subgroup(ranks,
                  {.timeout = options->timeout, .has_accelerator = settings_.has_accelerator});
}

std::vector<int64_t> Backend::FindLost() {
  const std::shared_ptr<const Group> parent = group();
  Translated([&] { failures()->BeforeAbort(); });
  Group survivors = MakeInterruptibly([parent] { return parent->Shrink(); });
  std::vector<int64_t> lost;
  for (int rank = 0; rank < size_; ++rank) {
    if (!parent->Translate(rank, survivors)) lost.push_back(rank);
  }
  if (lost.empty()) {
    Adopt(std::move(survivors));
  } else {
    const MutexLock lock(mutex_);
    shrunk_ = {lost, std::move(survivors)};
  }
  return lost;
}

// PyTorch names the ranks to leave out, so the rest need not agree on who survives.
c10::intrusive_ptr<c10d::Backend> Backend::shrink(const std::vector<int64_t>& excluded, int flags,
                                                  const c10::intrusive_ptr<Options>& options) {
  MutexLock lock(mutex_);
  auto [lost, survivors] = std::exchange(shrunk_, {});
  lock.unlock();
  if (survivors && lost == excluded) {
    Settings settings = settings_;
    settings.timeout = timeout_;
    return c10::make_intrusive<Backend>(std::move(*survivors), settings);
  }
  if ((flags & kShrinkAborts) != 0) abort();
  std::vector<int> ranks;
  for (int rank = 0; rank < size_; ++rank) {
    if (std::ranges::count(excluded, rank) == 0) ranks.push_back(rank);
  }
  return Subgroup(ranks, {.name = settings_.name,
                          .timeout = options ? options->timeout : timeout_.load(),
                          .has_accelerator = settings_.has_accelerator});
}

void Backend::abort() {
  Translated([&] { failures()->BeforeAbort(); });
  const MutexLock lock(mutex_);
  if (const Group* group = group_.get()) Translated([&] { group->Abort(); });
}

ddp::BeforeFollowing Backend::GuardForFollowing(c10::Device device) {
  if (device.is_cpu() || !policy_.ends_process) return nullptr;
  const std::shared_ptr<Device> place = Translated([&] { return devices_->Of(device); });
  if (!place->blocks_streams()) return nullptr;
  return [place, failures = failures()](const Request& request) -> std::shared_ptr<void> {
    place->IsCaptured(place->current_stream());  // So that its replays are drained.
    const auto entry = std::make_shared<DeviceFailures::Entry>(failures);
    entry->SetRequests({&request, 1});
    entry->MarkEnqueued();
    if (const std::optional<Error> failure = entry->ReportDone()) throw Error(*failure);
    return entry;
  };
}

void Backend::shutdown() {
  MutexLock lock(mutex_);
  std::shared_ptr<const Group> group = std::move(group_);
  const std::shared_ptr<Operation> last = last_collective_.lock();
  lock.unlock();
  WithoutGil([&] {
    failures()->Drain(CheckSignals);
    if (last) last->AwaitCompletion(kShutdownTimeout);
    group.reset();
  });
  completion_thread_->StopWhenIdle();
}

at::Tensor Backend::allocateTensor(long size, at::TensorOptions options) {
  if (!options.device().is_cpu() || size <= 0) return at::empty({size}, options);
  const size_t bytes = at::detail::computeStorageNbytesContiguous(size, options.dtype().itemsize());
  std::shared_ptr<void> memory = Translated([&] { return Allocate<std::byte>(bytes); });
  // Stock DDP may make its gradients views of this, which a forked child must not share.
  return libtorch::detail::Wrap(ddp::CopyOnFork(std::move(memory), bytes), size, 1,
                                options.dtype());
}

void Backend::startCoalescing() {
  const MutexLock lock(mutex_);
  coalesced_ = std::make_shared<Operation>();
}

WorkPointer Backend::endCoalescing() {
  MutexLock lock(mutex_);
  const std::shared_ptr<Operation> operation = std::move(coalesced_);
  lock.unlock();
  TORCH_CHECK(operation, "coalescing ended without having started");
  auto work = c10::make_intrusive<Work>(rank_, c10d::OpType::COALESCED, "plait:coalesced",
                                        Tensors(), operation, completion_thread_, collectives_);
  Post(operation, true);
  return work;
}

WorkPointer Backend::Start(const std::shared_ptr<Operation>& operation, const Call& call) {
  operation->SetTimeout(call.timeout >= 0ms ? call.timeout : timeout_.load());
  if (c10d::isP2POp(call.type)) operation->DeferTimeouts();
  MutexLock lock(mutex_);
  const std::shared_ptr<Operation> batch = coalesced_;
  if (batch) batch->Merge(*operation);
  lock.unlock();
  const uint64_t sequence = c10d::isP2POp(call.type) ? collectives_.load() : ++collectives_;
  // Python would wait for a synchronous call's Work at once, before the batch is posted.
  if (batch && !call.async) return nullptr;
  auto work = c10::make_intrusive<Work>(rank_, call.type, call.title, call.inputs,
                                        batch ? batch : operation, completion_thread_, sequence);
  if (!batch) Post(operation, call.async);
  return work;
}

void Backend::Track(const std::shared_ptr<Operation>& operation) {
  if (!operation->in_order()) return;
  MutexLock lock(mutex_);
  last_collective_ = operation;
  const std::weak_ptr<Operation> earlier = last_with_epilogue_;
  if (operation->has_epilogue()) last_with_epilogue_ = operation;
  lock.unlock();
  operation->DeliverAfter(earlier);
}

void Backend::Post(const std::shared_ptr<Operation>& operation, bool async) {
  try {
    Translated([&] {
      const std::optional<c10::Device> device = operation->device();
      std::optional<Placement> placement;
      if (device && !device->is_cpu())
        placement = {devices_->Of(*device), failures(), async, rank_};
      operation->Post(group(), placement);
    });
  } catch (...) {
    operation->Fail(std::current_exception());
    throw;
  }
  Track(operation);
  operation->EndPosting();
}

}  // namespace plait::pytorch

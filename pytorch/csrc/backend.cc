#include "pytorch/csrc/backend.h"

#include <ATen/record_function.h>

#include <torch/csrc/distributed/c10d/ProcessGroup.hpp>

#include "pytorch/csrc/store.h"
#include "pytorch/csrc/tensors.h"

namespace plait::pytorch {
namespace {

// For collectives that nobody waited for.
constexpr auto kShutdownPatience = 5s;
constexpr int kShrinkAborts = 1;

class Work final : public c10d::Work {
 public:
  Work(int rank, c10d::OpType type, const char* title, const Tensors& inputs,
       std::shared_ptr<Operation> operation, std::shared_ptr<Completer> completer,
       uint64_t sequence)
      : c10d::Work(rank, type, at::hasCallbacks() ? title : nullptr,
                   at::hasCallbacks() ? std::optional(inputs) : std::nullopt),
        operation_(std::move(operation)),
        completer_(std::move(completer)),
        sequence_(sequence) {
    if (recordFunctionEndCallback_) operation_->OnDelivery(std::move(recordFunctionEndCallback_));
  }
  Work(const Work&) = delete;
  Work& operator=(const Work&) = delete;
  // NOLINTNEXTLINE(bugprone-exception-escape): its tensors must not be freed while they are in use.
  ~Work() override {
    if (!operation_->over() && operation_.use_count() == 1) operation_->ReleaseTensorsIfFollowed();
    LeaveToCompleter();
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
      while (!operation_->AwaitCompletion(kSignalPause)) CheckSignals();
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
    // A callback may go on to wait for it, and so keep the completer from it.
    if (Completer::IsCaller() && operation_->posted()) {
      operation_->in_order() ? DeliverHere() : LeaveToAnotherThread();
    }
    LeaveToCompleter();
    return future;
  }

 private:
  void DeliverHere() {
    WithoutGil([&] {
      while (!operation_->AwaitDelivery(kSignalPause)) CheckSignals();
    });
  }

  // A transfer may end only after one that the caller has yet to post.
  void LeaveToAnotherThread() {
    watched_ = true;
    const auto another = std::make_shared<Completer>();
    another->Watch(operation_);
    another->Drain();
  }

  void LeaveToCompleter() {
    if (!operation_->over() && !watched_.exchange(true)) completer_->Watch(operation_);
  }

  const std::shared_ptr<Operation> operation_;
  const std::shared_ptr<Completer> completer_;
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

c10::intrusive_ptr<Backend> Backend::Create(const c10::intrusive_ptr<c10d::Store>& store, int rank,
                                            int size, const Settings& settings) {
  return c10::make_intrusive<Backend>(CreateOn(store, rank, size, settings), settings);
}

Backend::Backend(Group group, Settings settings)
    : c10d::Backend(group.rank(), group.size()),
      settings_(std::move(settings)),
      plugin_(group.backend()),
      tagged_((CapabilitiesOf(settings_.backend) & PLAIT_CAPABILITY_TAGGED) != 0),
      timeout_(settings_.timeout),
      devices_(settings_.backend),
      group_(std::make_shared<Group>(std::move(group))) {
  init();
}

// NOLINTNEXTLINE(bugprone-exception-escape): pybind11 throws only if Python is broken.
Backend::~Backend() {
  WithoutGil([&] {
    KeepPromises([] {});
    group_.reset();
  });
  completer_->Drain();
}

std::shared_ptr<const Group> Backend::group() const {
  const std::lock_guard lock(mutex_);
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
  Group survivors = MakeInterruptibly([parent] { return parent->Shrink(); });
  std::vector<int64_t> lost;
  for (int rank = 0; rank < size_; ++rank) {
    if (!parent->Translate(rank, survivors)) lost.push_back(rank);
  }
  const std::lock_guard lock(mutex_);
  if (lost.empty()) {
    group_ = std::make_shared<Group>(std::move(survivors));
  } else {
    without_lost_ = {lost, std::move(survivors)};
  }
  return lost;
}

// PyTorch names those to leave out, so the rest need not agree on who is left.
c10::intrusive_ptr<c10d::Backend> Backend::shrink(const std::vector<int64_t>& excluded, int flags,
                                                  const c10::intrusive_ptr<Options>& options) {
  std::unique_lock lock(mutex_);
  auto [lost, survivors] = std::exchange(without_lost_, {});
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
  const std::lock_guard lock(mutex_);
  if (group_) Translated([&] { group_->Abort(); });
}

// Closing the group would abort them. Each has its deadline.
void Backend::KeepPromises(void (*now_and_then)()) {
  std::unique_lock lock(mutex_);
  const std::vector<std::weak_ptr<Operation>> operations = std::exchange(on_device_, {});
  lock.unlock();
  for (const std::weak_ptr<Operation>& each : operations) {
    const std::shared_ptr<Operation> operation = each.lock();
    if (!operation || !operation->promised()) continue;
    while (!operation->AwaitCompletion(kSignalPause)) now_and_then();
  }
}

void Backend::shutdown() {
  std::unique_lock lock(mutex_);
  std::shared_ptr<const Group> group = std::move(group_);
  const std::shared_ptr<Operation> last = last_collective_.lock();
  lock.unlock();
  WithoutGil([&] {
    KeepPromises(CheckSignals);
    if (last) last->AwaitCompletion(kShutdownPatience);
    group.reset();
  });
  completer_->Drain();
}

at::Tensor Backend::allocateTensor(long size, at::TensorOptions options) {
  if (!options.device().is_cpu()) return at::empty({size}, options);
  // Stock DDP may make its gradients views of this.
  return SharedTensor({size}, c10::typeMetaToScalarType(options.dtype()), /*copy_on_fork=*/true);
}

void Backend::startCoalescing() {
  const std::lock_guard lock(mutex_);
  coalesced_ = std::make_shared<Operation>();
}

WorkPointer Backend::endCoalescing() {
  std::unique_lock lock(mutex_);
  const std::shared_ptr<Operation> operation = std::move(coalesced_);
  lock.unlock();
  TORCH_CHECK(operation, "coalescing ended without having started");
  auto work = c10::make_intrusive<Work>(rank_, c10d::OpType::COALESCED, "plait:coalesced",
                                        Tensors(), operation, completer_, collectives_);
  Post(operation, true);
  return work;
}

WorkPointer Backend::Start(const Call& call, c10::function_ref<void(Operation&)> build) {
  auto operation = std::make_shared<Operation>();
  build(*operation);
  operation->SetTimeout(call.timeout >= 0ms ? call.timeout : timeout_.load());
  if (c10d::isP2POp(call.type)) operation->DeferTimeouts();
  std::unique_lock lock(mutex_);
  const std::shared_ptr<Operation> batch = coalesced_;
  if (batch) batch->Absorb(*operation);
  lock.unlock();
  const uint64_t sequence = c10d::isP2POp(call.type) ? collectives_.load() : ++collectives_;
  // Python would wait for it at once, before it has started.
  if (batch && !call.async) return nullptr;
  auto work = c10::make_intrusive<Work>(rank_, call.type, call.title, call.inputs,
                                        batch ? batch : operation, completer_, sequence);
  if (!batch) Post(operation, call.async);
  return work;
}

void Backend::Remember(const std::shared_ptr<Operation>& operation, bool is_on_device) {
  std::unique_lock lock(mutex_);
  if (is_on_device) {
    if (on_device_.size() == on_device_.capacity()) {
      std::erase_if(on_device_, [](const auto& each) { return each.expired(); });
      on_device_.reserve(2 * on_device_.size());
    }
    on_device_.push_back(operation);
  }
  if (!operation->in_order()) return;
  last_collective_ = operation;
  const std::weak_ptr<Operation> earlier = last_with_steps_;
  if (operation->has_steps()) last_with_steps_ = operation;
  lock.unlock();
  operation->Follow(earlier);
}

void Backend::Post(const std::shared_ptr<Operation>& operation, bool async) {
  std::optional<Placement> placement;
  try {
    Translated([&] {
      const std::optional<c10::Device> device = operation->device();
      if (device && !device->is_cpu()) placement = devices_.Place(*device, async);
      operation->Post(group(), placement);
    });
  } catch (...) {
    operation->Refuse(std::current_exception());
    throw;
  }
  Remember(operation, placement.has_value());
  // Or waiting for it would also wait for whatever is launched on that stream in the meantime.
  if (!placement || !placement->launches) return;
  while (!operation->AwaitDelivery(kSignalPause)) CheckSignals();
}

}  // namespace plait::pytorch

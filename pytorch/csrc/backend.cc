#include "pytorch/csrc/backend.h"

#include <ATen/EmptyTensor.h>

#include "ddp/fork_copies.h"
#include "ddp/libtorch/tensors.h"
#include "pytorch/csrc/work.h"

namespace plait::pytorch {
namespace {

// How long shutdown waits for collectives that the program never waited for.
constexpr auto kShutdownTimeout = 5s;
constexpr int kShrinkAborts = 1;

GroupConfig ConfigOf(const Settings& settings) {
  return {settings.name, settings.backend, settings.options, std::max(settings.timeout, 1ms)};
}

FailurePolicy PolicyOf(const Settings& settings) {
  FailurePolicy policy =
      settings.has_accelerator ? FailurePolicy::FromEnvironment() : FailurePolicy();
  if (settings.reconfigurable) policy.ends_process = false;
  return policy;
}

[[noreturn]] void ThrowDestroyed() {
  std::rethrow_exception(DistributedError(PLAIT_ERROR_ABORTED, "the process group was destroyed"));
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

Backend::Backend(int rank, int size, Settings settings, c10::intrusive_ptr<c10d::Store> store)
    : c10d::Backend(rank, size),
      settings_(std::move(settings)),
      handle_(NewHandle(rank)),
      tagged_((Translated([&] { return CapabilitiesOf(settings_.backend); }) &
               PLAIT_CAPABILITY_TAGGED) != 0),
      timeout_(settings_.timeout),
      policy_(PolicyOf(settings_)),
      devices_(std::make_shared<Devices>(settings_.backend)),
      store_(std::move(store)),
      plugin_(settings_.backend),
      error_state_(std::make_shared<ErrorState>(abort_hooks_, settings_.reconfigurable)),
      failures_(std::make_shared<DeviceFailures>(policy_, devices_)) {
  init();
}

Backend::Backend(Group group, Settings settings, c10::intrusive_ptr<c10d::Store> store)
    : Backend(group.rank(), group.size(), std::move(settings), std::move(store)) {
  Adopt(std::move(group));
}

void Backend::Adopt(Group group) {
  auto [shared, failures] =
      Translated([&] { return DeviceFailures::Watch(std::move(group), policy_, devices_); });
  const MutexLock lock(mutex_);
  if (is_shut_down_) ThrowDestroyed();
#ifdef C10D_BACKEND_HAS_RECONFIGURE
  rank_ = shared->rank();
  size_ = shared->size();
#endif
  plugin_ = shared->backend();
  // A newcomer counts from 0.
  collectives_ = 0;
  monitored_barriers_ = 0;
  last_collective_.reset();
  last_with_epilogue_.reset();
  error_state_ = std::make_shared<ErrorState>(abort_hooks_, settings_.reconfigurable);
  failures_ = std::move(failures);
  group_.swap(shared);
}

std::shared_ptr<const Group> Backend::Leave() {
  const bool has_failed = error_state()->OnLeave();
  Translated([&] { failures()->BeforeAbort(); });
  MutexLock lock(mutex_);
  std::shared_ptr<const Group> group = std::move(group_);
  lock.unlock();
  if (!group || !has_failed) return nullptr;
  Translated([&] { group->Abort("it is reconfiguring after a failure"); });
  return group;
}

std::shared_ptr<ErrorState> Backend::error_state() const {
  const MutexLock lock(mutex_);
  return error_state_;
}

// A collective that fails takes all later ones with it, so the last one tells.
std::optional<Error> Backend::PollFailure() {
  MutexLock lock(mutex_);
  const std::shared_ptr<Operation> last = last_collective_.lock();
  lock.unlock();
  if (last) last->AwaitCompletion(0ms);
  return error_state()->failure();
}

c10d::ErrorType Backend::getError() {
  const std::optional<Error> failure = PollFailure();
  if (!failure) return c10d::ErrorType::SUCCESS;
  if (failure->status() == PLAIT_ERROR_TIMEOUT) return c10d::ErrorType::TIMEOUT;
  return failure->status() == PLAIT_ERROR_ABORTED ? c10d::ErrorType::REMOTE_ERROR
                                                  : c10d::ErrorType::COMM_ERROR;
}

std::optional<std::string> Backend::AwaitFailure() {
  failures()->AwaitReportedDone(CheckSignals);
  const std::optional<Error> failure = PollFailure();
  return failure ? std::optional<std::string>(failure->what()) : std::nullopt;
}

std::shared_ptr<DeviceFailures> Backend::failures() const {
  const MutexLock lock(mutex_);
  return failures_;
}

// NOLINTNEXTLINE(bugprone-exception-escape): pybind11 throws only if Python is broken.
Backend::~Backend() {
  std::shared_ptr<const Group> group = std::move(group_);
  abort_hooks_->Clear();
  WithoutGil([&] {
    failures()->AwaitReportedDone([] {});
    group.reset();
  });
  completion_thread_->StopWhenIdle();
}

std::shared_ptr<const Group> Backend::group() const {
  const MutexLock lock(mutex_);
  if (group_) return group_;
  if (is_shut_down_) ThrowDestroyed();
  std::rethrow_exception(DistributedError(
      PLAIT_ERROR_INVALID,
      settings_.stands_in
          ? "this process replaces a rank, and has no peers until the loop of plait.ddp.heal "
            "begins; before it, only barriers work"
          : "the process group has no members until a call to reconfigure succeeds"));
}

bool Backend::has_group() const {
  const MutexLock lock(mutex_);
  return group_ != nullptr;
}

std::string Backend::plugin() const {
  const MutexLock lock(mutex_);
  return plugin_;
}

c10::intrusive_ptr<c10d::Store> Backend::store() const {
  const MutexLock lock(mutex_);
  if (is_shut_down_) ThrowDestroyed();
  return store_;
}

c10::intrusive_ptr<Backend> Backend::Subgroup(const std::vector<int>& ranks, Settings settings,
                                              c10::intrusive_ptr<c10d::Store> store) {
  const std::shared_ptr<const Group> parent = group();
  Group made = MakeInterruptibly(
      [parent, ranks, config = ConfigOf(settings)] { return parent->Subgroup(ranks, config); },
      parent.get());
  if (settings.backend.empty()) settings.backend = settings_.backend;
  return c10::make_intrusive<Backend>(std::move(made), std::move(settings), std::move(store));
}

c10::intrusive_ptr<c10d::Backend::Options> Backend::getBackendOptions() {
  return c10::make_intrusive<Options>(getBackendName(), timeout_);
}

c10::intrusive_ptr<c10d::Backend> Backend::split(const c10::intrusive_ptr<c10d::Store>& store,
                                                 const std::vector<int>& ranks,
                                                 const c10::intrusive_ptr<Options>& options) {
  if (std::ranges::count(ranks, rank_) == 0) return nullptr;
  return Subgroup(
      ranks, {.timeout = options->timeout, .has_accelerator = settings_.has_accelerator}, store);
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
    return c10::make_intrusive<Backend>(std::move(*survivors), settings, store());
  }
  if ((flags & kShrinkAborts) != 0) abort();
  std::vector<int> ranks;
  for (int rank = 0; rank < size_; ++rank) {
    if (std::ranges::count(excluded, rank) == 0) ranks.push_back(rank);
  }
  return Subgroup(ranks,
                  {.name = settings_.name,
                   .timeout = options ? options->timeout : timeout_.load(),
                   .has_accelerator = settings_.has_accelerator,
                   .reconfigurable = settings_.reconfigurable},
                  store());
}

void Backend::abort() {
  error_state()->OnAbort();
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
  is_shut_down_ = true;
  const c10::intrusive_ptr<c10d::Store> store = std::move(store_);
  std::shared_ptr<const Group> group = std::move(group_);
  const std::shared_ptr<Operation> last = last_collective_.lock();
  lock.unlock();
  abort_hooks_->Clear();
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
  if (NeedsWatching(*operation)) work->WatchInBackground();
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
  if (batch) return work;
  Post(operation, call.async);
  if (call.async && NeedsWatching(*operation)) work->WatchInBackground();
  return work;
}

// A program that reconfigures may rely on an abort hook to hear of a failure, and never wait.
bool Backend::NeedsWatching(const Operation& operation) const {
  return settings_.reconfigurable && operation.in_order() && !abort_hooks_->empty();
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
      operation->Post(group(), error_state(), placement);
    });
  } catch (...) {
    operation->Fail(std::current_exception());
    throw;
  }
  Track(operation);
  operation->EndPosting();
}

}  // namespace plait::pytorch

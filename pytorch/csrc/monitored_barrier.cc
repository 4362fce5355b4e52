// Rank 0 hears from every rank, and tells them who was missing. Unlike a collective's timeout, that
// leaves the group usable. PyTorch's tests and users' scripts match the wording.
#include "pytorch/csrc/backend.h"
#include "pytorch/csrc/tensors.h"

namespace plait::pytorch {
namespace {

// Above PyTorch's tags.
constexpr uint32_t kMonitorTags = uint32_t{1} << 31;

// Empty if it succeeded.
std::string FailureOf(Operation& operation) {
  try {
    operation.Wait();
    return "";
  } catch (const c10::DistBackendError& error) {
    return error.what_without_backtrace();
  }
}

}  // namespace

void Backend::monitoredBarrier(const c10d::BarrierOptions& options, bool names_all) {
  if (IsStandIn()) return;
  const std::chrono::milliseconds timeout =
      options.timeout >= 0ms ? options.timeout : timeout_.load();
  if ((CapabilitiesOf(settings_.backend) &
       (PLAIT_CAPABILITY_TAGGED | PLAIT_CAPABILITY_ON_DEVICE)) != PLAIT_CAPABILITY_TAGGED) {
    barrier(options)->wait();
    return;
  }
  const uint32_t tag = kMonitorTags | monitored_barriers_++;
  const auto start = [&](plait_kind kind, int peer, const at::Tensor& text,
                         std::chrono::milliseconds limit) {
    auto operation = std::make_shared<Operation>();
    const at::Tensor data = operation->Input(text);
    operation->Add(OpOn(kind, kind == PLAIT_SEND ? data : at::Tensor(),
                        kind == PLAIT_RECV ? data : at::Tensor(), data.numel())
                       .Peer(peer)
                       .Tag(tag)
                       .Timeout(limit));
    Post(operation, true);
    completion_thread_->Watch(operation);
    return operation;
  };
  const auto fail = [&](const std::string& message) {
    std::rethrow_exception(DistributedError(PLAIT_ERROR_TIMEOUT, message, group().get()));
  };
  const at::Tensor nothing = at::empty({0}, at::kByte);
  const at::Tensor report = at::zeros({1024}, at::kByte);
  auto* const text = static_cast<char*>(report.mutable_data_ptr());

  if (rank_ != 0) {
    const auto answer = start(PLAIT_RECV, 0, report, std::max(timeout, timeout_.load()));
    start(PLAIT_SEND, 0, nothing, timeout_);
    std::string failure = FailureOf(*answer);
    if (failure.empty()) failure = text;
    if (failure.empty()) return;
    fail(c10::str("Rank ", rank_, " successfully reached monitoredBarrier, but received errors ",
                  "while waiting for send/recv from rank 0: ", failure));
  }

  std::vector<std::shared_ptr<Operation>> operations;
  for (int rank = 1; rank < size_; ++rank)
    operations.push_back(start(PLAIT_RECV, rank, nothing, timeout));
  std::vector<int> present;
  std::vector<int> missing;
  std::string failure;
  for (int rank = 1; rank < size_; ++rank) {
    const std::string own = FailureOf(*operations[rank - 1]);
    (own.empty() ? present : missing).push_back(rank);
    if (failure.empty()) failure = own;
  }
  if (!missing.empty()) {
    failure =
        c10::str(names_all ? "Ranks " + c10::Join(", ", missing) : c10::str("Rank ", missing[0]),
                 " failed to pass monitoredBarrier in ", timeout.count(), " ms: ", failure);
  }
  failure.copy(text, report.numel() - 1);
  operations.clear();
  for (const int rank : present) operations.push_back(start(PLAIT_SEND, rank, report, timeout_));
  // The missing ranks may only be late, so they are told too, without waiting.
  for (const int rank : missing) start(PLAIT_SEND, rank, report, timeout_);
  for (const auto& each : operations) {
    const std::string own = FailureOf(*each);
    if (failure.empty()) failure = own;
  }
  if (!failure.empty()) fail(failure);
}

}  // namespace plait::pytorch

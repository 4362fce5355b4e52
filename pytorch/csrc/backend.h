// A Plait group as a backend of torch.distributed. backend.cc has its life cycle,
// collectives.cc its operations, and reconfigure.cc its change of members.
#pragma once

#include <torch/csrc/distributed/c10d/Backend.hpp>
#include <torch/csrc/distributed/c10d/Store.hpp>
#include <unordered_set>

#include "plait/ddp.hpp"
#include "plait/mutex.hpp"
#include "pytorch/csrc/completion_thread.h"
#include "pytorch/csrc/error_state.h"
#include "pytorch/csrc/operation.h"
#include "pytorch/csrc/versions.h"

namespace plait::pytorch {

using Tensors = std::vector<at::Tensor>;
using WorkPointer = c10::intrusive_ptr<c10d::Work>;

// As in GroupConfig.
struct Settings {
  std::string name;
  std::string backend;
  std::string options;
  std::chrono::milliseconds timeout;
  // Whether the process may have an accelerator's tensors.
  bool has_accelerator;
  // The program answers a failure by reconfiguring, so none ends the process.
  bool reconfigurable = false;
  // It is a replacement's, which has no peers until plait.ddp.heal joins the job.
  bool stands_in = false;
};

Store WrapStore(c10::intrusive_ptr<c10d::Store> store);
Group CreateOn(const c10::intrusive_ptr<c10d::Store>& store, int rank, int size,
               const Settings& settings);

class Backend final : public c10d::Backend {
 public:
  static c10::intrusive_ptr<Backend> Create(const c10::intrusive_ptr<c10d::Store>& store, int rank,
                                            int size, const Settings& settings) {
    return c10::make_intrusive<Backend>(CreateOn(store, rank, size, settings), settings, store);
  }
  // It waits for no other rank, and has no group until it adopts one.
  static c10::intrusive_ptr<Backend> Unconfigured(const c10::intrusive_ptr<c10d::Store>& store,
                                                  int rank, int size, const Settings& settings) {
    return c10::make_intrusive<Backend>(rank, size, settings, store);
  }
  // `store` is where `reconfigure` meets the other members. With none, that call is refused.
  Backend(int rank, int size, Settings settings, c10::intrusive_ptr<c10d::Store> store);
  Backend(Group group, Settings settings, c10::intrusive_ptr<c10d::Store> store = nullptr);
  ~Backend() override;

  // Cancels what is pending, and lets go of the group. That fails no collective which this rank
  // has finished. Returns a group that had failed: until it is destroyed, the ranks that are slower
  // to see the failure do not count this one as lost.
  std::shared_ptr<const Group> Leave();
  // The group's first failure, once the device has ended the work that was waited for.
  std::optional<std::string> AwaitFailure();

  // Only the subgroup's members call this. Empty settings are inherited.
  c10::intrusive_ptr<Backend> Subgroup(const std::vector<int>& ranks, Settings settings,
                                       c10::intrusive_ptr<c10d::Store> store);
  // A collective of the survivors. Returns the lost ranks, for `shrink`. If there are none, this
  // backend is usable again.
  std::vector<int64_t> FindLost();
  std::string plugin() const;
  const Settings& settings() const { return settings_; }
  const std::string& asked_for() const { return settings_.backend; }
  bool has_group() const;
  // Throws if there is none.
  std::shared_ptr<const Group> group() const;
  // For plait.ddp. Null unless a failure after a stream has gone on ends the process.
  ddp::BeforeFollowing GuardForFollowing(c10::Device device);

  // NOLINTNEXTLINE(readability-const-return-type): PyTorch's signature.
  const std::string getBackendName() const override { return "plait"; }
  c10::intrusive_ptr<Options> getBackendOptions() override;
  void setTimeout(std::chrono::milliseconds timeout) override { timeout_ = timeout; }
#if !PLAIT_TORCH_AT_LEAST(2, 14)
  // They start at 0. Without this, TORCH_DISTRIBUTED_DEBUG=DETAIL refuses the backend.
  void setSequenceNumberForGroup() override {}
#endif
  uint64_t getSequenceNumberForGroup() override { return collectives_; }
  void abort() override;
  void shutdown() override;
  c10d::ErrorType getError() override;

#ifdef C10D_BACKEND_HAS_RECONFIGURE
  bool supportsReconfigure() const override { return true; }
  c10d::ReconfigureHandle get_reconfigure_handle() const override { return handle_; }
  WorkPointer reconfigure(const c10d::ReconfigureOptions& options) override;
#endif
#ifdef C10D_BACKEND_HAS_HOOKS
  // NOLINTNEXTLINE(readability-convert-member-functions-to-static): it is virtual after 2.14.
  bool supportsAbortHooks() const { return true; }
  void registerAbortHook(int64_t id, c10d::AbortHook hook) override {
    abort_hooks_->Register(id, std::move(hook));
  }
  void unregisterAbortHook(int64_t id) override { abort_hooks_->Unregister(id); }
#endif

  bool supportsSplitting() const override { return true; }
  c10::intrusive_ptr<c10d::Backend> split(const c10::intrusive_ptr<c10d::Store>& store,
                                          const std::vector<int>& ranks,
                                          const c10::intrusive_ptr<Options>& options) override;
  bool supportsShrinking() const override { return true; }
  c10::intrusive_ptr<c10d::Backend> shrink(const std::vector<int64_t>& excluded, int flags,
                                           const c10::intrusive_ptr<Options>& options) override;

  // Without it, batch_isend_irecv gives a Work for each send and receive, as it does with Gloo.
  bool supportsCoalescing() const override { return settings_.has_accelerator || !tagged_; }
  void startCoalescing() override;
  WorkPointer endCoalescing() override;

  // For stock DDP's buckets, if DDP_DISABLE_COMM_MEM=0. A host tensor has no index.
  bool supportsTensorAlloc(c10::DeviceIndex index) override { return index < 0; }
  at::Tensor allocateTensor(long size, at::TensorOptions options) override;

  WorkPointer barrier(const c10d::BarrierOptions& options) override;
  void monitoredBarrier(const c10d::BarrierOptions& options, bool names_all) override;
  WorkPointer broadcast(Tensors& tensors, const c10d::BroadcastOptions& options) override;
  WorkPointer allreduce(Tensors& tensors, const c10d::AllreduceOptions& options) override;
  WorkPointer allreduce_sparse(Tensors& tensors, const c10d::AllreduceOptions& options) override;
  WorkPointer allreduce_coalesced(Tensors& tensors,
                                  const c10d::AllreduceCoalescedOptions& options) override;
  WorkPointer reduce(Tensors& tensors, const c10d::ReduceOptions& options) override;
  WorkPointer allgather(std::vector<Tensors>& outputs, Tensors& inputs,
                        const c10d::AllgatherOptions& options) override;
  WorkPointer allgather_coalesced(std::vector<Tensors>& outputs, Tensors& inputs,
                                  const c10d::AllgatherOptions& options) override;
  WorkPointer PLAIT_ALL_GATHER_SINGLE(at::Tensor& output, at::Tensor& input,
                                      const c10d::AllgatherOptions& options) override;
  WorkPointer PLAIT_ALL_GATHER_SINGLE_COALESCED(Tensors& outputs, Tensors& inputs,
                                                const c10d::AllgatherOptions& options) override;
  WorkPointer gather(std::vector<Tensors>& outputs, Tensors& inputs,
                     const c10d::GatherOptions& options) override;
#if PLAIT_TORCH_AT_LEAST(2, 14)
  WorkPointer gather_single(at::Tensor& output, at::Tensor& input,
                            const c10d::GatherOptions& options) override;
#endif
  WorkPointer scatter(Tensors& outputs, std::vector<Tensors>& inputs,
                      const c10d::ScatterOptions& options) override;
  WorkPointer reduce_scatter(Tensors& outputs, std::vector<Tensors>& inputs,
                             const c10d::ReduceScatterOptions& options) override;
  WorkPointer PLAIT_REDUCE_SCATTER_SINGLE(at::Tensor& output, at::Tensor& input,
                                          const c10d::ReduceScatterOptions& options) override;
  WorkPointer PLAIT_REDUCE_SCATTER_SINGLE_COALESCED(
      Tensors& outputs, Tensors& inputs, const c10d::ReduceScatterOptions& options) override;
  WorkPointer alltoall(Tensors& outputs, Tensors& inputs,
                       const c10d::AllToAllOptions& options) override;
  WorkPointer PLAIT_ALL_TO_ALL_SINGLE(at::Tensor& output, at::Tensor& input,
                                      std::vector<int64_t>& output_splits,
                                      std::vector<int64_t>& input_splits,
                                      const c10d::AllToAllOptions& options) override;
  WorkPointer send(Tensors& tensors, int peer, int tag) override;
  WorkPointer recv(Tensors& tensors, int peer, int tag) override;
  WorkPointer recvAnysource(Tensors& tensors, int tag) override;

 private:
  // The arguments that all of PyTorch's calls have.
  struct Call {
    template <typename CallOptions>
    Call(c10d::OpType kind, const char* name, const Tensors& shown, const CallOptions& options)
        : type(kind),
          title(name),
          inputs(shown),
          timeout(options.timeout),
          async(options.asyncOp) {}

    c10d::OpType type;
    const char* title;  // These two are for the profiler.
    const Tensors& inputs;
    std::chrono::milliseconds timeout;
    bool async;
  };

  // Posts the operation, or adds it to the batch that is being coalesced.
  WorkPointer Start(const std::shared_ptr<Operation>& operation, const Call& call);
  void Post(const std::shared_ptr<Operation>& operation, bool async);
  void Track(const std::shared_ptr<Operation>& operation);
  // Only `reconfigure` may give one with another rank or size.
  void Adopt(Group group);
  bool IsStandIn() const { return settings_.stands_in && !has_group(); }
  bool NeedsWatching(const Operation& operation) const;
  std::optional<Error> PollFailure();
  std::shared_ptr<DeviceFailures> failures() const;
  std::shared_ptr<ErrorState> error_state() const;
  // Throws after shutdown.
  c10::intrusive_ptr<c10d::Store> store() const;
  static std::string NewHandle(int rank);
  WorkPointer StartP2p(c10d::OpType type, const char* title, Tensors& tensors, int peer, int tag);

  const Settings settings_;
  const std::string handle_;
  const bool tagged_;
  std::atomic<std::chrono::milliseconds> timeout_;
  const FailurePolicy policy_;
  std::atomic<uint64_t> collectives_ = 0;
  std::atomic<uint32_t> monitored_barriers_ = 0;
  const std::shared_ptr<Devices> devices_;
  const std::shared_ptr<CompletionThread> completion_thread_ = std::make_shared<CompletionThread>();
  const std::shared_ptr<AbortHooks> abort_hooks_ = std::make_shared<AbortHooks>();

  mutable Mutex mutex_;
  bool is_shut_down_ PLAIT_GUARDED_BY(mutex_) = false;
  c10::intrusive_ptr<c10d::Store> store_ PLAIT_GUARDED_BY(mutex_);
  std::unordered_set<int64_t> used_uuids_ PLAIT_GUARDED_BY(mutex_);
  std::shared_ptr<const Group> group_ PLAIT_GUARDED_BY(mutex_);  // May be null.
  std::string plugin_ PLAIT_GUARDED_BY(mutex_);
  std::shared_ptr<ErrorState> error_state_ PLAIT_GUARDED_BY(mutex_);
  std::shared_ptr<DeviceFailures> failures_ PLAIT_GUARDED_BY(mutex_);
  // The lost ranks and the group of the rest, from FindLost for `shrink`.
  std::pair<std::vector<int64_t>, std::optional<Group>> shrunk_ PLAIT_GUARDED_BY(mutex_);
  std::shared_ptr<Operation> coalesced_ PLAIT_GUARDED_BY(mutex_);
  std::weak_ptr<Operation> last_collective_ PLAIT_GUARDED_BY(mutex_);
  std::weak_ptr<Operation> last_with_epilogue_ PLAIT_GUARDED_BY(mutex_);
};

}  // namespace plait::pytorch

#include "plait/libtorch/replica.hpp"

#include <pybind11/functional.h>
#include <torch/csrc/utils/pybind.h>

#include <torch/csrc/distributed/c10d/comm.hpp>

#include "pytorch/csrc/backend.h"
#include "pytorch/csrc/bindings.h"
#include "pytorch/csrc/tensors.h"

namespace plait::pytorch {
namespace {

using libtorch::detail::NamedTensor;
using libtorch::detail::Replica;
using NamedTensors = std::vector<std::tuple<std::string, at::Tensor, bool>>;

// Calls a Python function that starts reducing a bucket, and returns a function that finishes that.
class PythonHook final : public ddp::Hook {
 public:
  using Starter = std::function<std::function<void()>(std::shared_ptr<c10d::GradBucket>)>;

  PythonHook(const Replica& replica, Starter start) : replica_(replica), start_(std::move(start)) {}

  std::optional<Op> Start(const ddp::Bucket& bucket, int32_t /*divisor*/,
                          void* /*stream*/) override {
    std::vector<size_t> offsets;
    std::vector<size_t> lengths;
    std::vector<c10::IntArrayRef> sizes;
    Tensors parameters;
    for (const size_t number : bucket.parameters) {
      const at::Tensor& parameter = parameters.emplace_back(replica_.parameters()[number]);
      offsets.push_back(offsets.empty() ? 0 : offsets.back() + lengths.back());
      lengths.push_back(Elements(parameter).Count(parameter.numel()));
      sizes.push_back(parameter.sizes());
    }
    // GradBucket uses the number of buckets only for is_last().
    const size_t count = bucket.index + (bucket.is_last ? 1 : 2);
    finishers_.resize(bucket.index + 1);
    finishers_[bucket.index] = start_(std::make_shared<c10d::GradBucket>(
        bucket.index, count, libtorch::TensorOf(bucket, replica_.device()), offsets, lengths, sizes,
        parameters, std::nullopt));
    return std::nullopt;
  }

  void Finish(const ddp::Bucket& bucket, void* /*stream*/) override {
    std::exchange(finishers_[bucket.index], nullptr)();
  }

  bool wants_pytorch_buckets() const override { return true; }

 private:
  const Replica& replica_;
  const Starter start_;
  std::vector<std::function<void()>> finishers_;
};

// Holds the group weakly, so that destroy_process_group tells the other ranks at once.
struct PythonReplica {
  Replica* operator->() const { return replica.get(); }

  std::shared_ptr<std::weak_ptr<const Group>> group;
  std::shared_ptr<Replica> replica;
};

PythonReplica MakeReplica(Backend& backend, const NamedTensors& parameters,
                          const NamedTensors& buffers, uint64_t bucket_bytes,
                          std::optional<at::ScalarType> compression, bool as_bucket_view,
                          bool find_unused) {
  const auto named = [](const NamedTensors& tensors) {
    std::vector<NamedTensor> result;
    for (const auto& [name, tensor, sparse] : tensors) result.push_back({name, tensor, sparse});
    return result;
  };
  const std::shared_ptr<const Group> first = backend.group();
  const auto current = std::make_shared<std::weak_ptr<const Group>>(first);
  const auto around = [current](c10::function_ref<void()> call) {
    const std::shared_ptr<const Group> group = current->lock();
    if (group) return Translated(call, group.get());
    std::rethrow_exception(
        DistributedError(PLAIT_ERROR_ABORTED, "the model's process group was destroyed"));
  };
  const c10::Device device = parameters.empty() ? at::kCPU : std::get<1>(parameters[0]).device();
  return {current, Replica::Make(*first, named(parameters), named(buffers),
                                 {bucket_bytes, compression, as_bucket_view, find_unused,
                                  backend.asked_for(), CheckSignals, around,
                                  device.is_meta() ? nullptr : backend.GuardForFollowing(device)})};
}

}  // namespace

void BindReplica(py::module_& module) {
  using Self = PythonReplica;
  py::class_<Self>(module, "Replica")
      .def(py::init(NoGil(MakeReplica)))
      .def("broadcast_state",
           NoGil([](Self& self, const Tensors& buffers) { self->BroadcastParametersAnd(buffers); }))
      .def("before_forward",
           NoGil([](Self& self, const Tensors& buffers) { return self->BeforeForward(buffers); }))
      .def("after_forward", NoGil([](Self& self, uint64_t first_node, const Tensors& outputs) {
             self->AfterForward(first_node, outputs);
           }))
      .def("prepare_for_backward", NoGil([](Self& self) { self->PrepareForBackward(); }))
      .def("set_grad_sync", [](Self& self, bool on) { self->require_backward_grad_sync() = on; })
      .def("param_sync", [](Self& self) { return self->require_forward_param_sync().load(); })
      .def("set_param_sync", [](Self& self, bool on) { self->require_forward_param_sync() = on; })
      .def("set_root", NoGil([](Self& self, bool highest) {
             self->SetRoot(highest ? ddp::Root::kHighest : ddp::Root::kLowest);
           }))
      .def("set_hook", NoGil([](Self& self, const PythonHook::Starter& start) {
             self->SetHook(std::make_shared<PythonHook>(*self.replica, start));
           }))
      .def("set_uneven", NoGil([](Self& self, bool divides_by_active, bool throws) {
             using enum ddp::Uneven;
             self->SetUneven(throws ? kThrow : divides_by_active ? kDivideByActive : kDivideBySize);
           }))
      .def("join", NoGil([](Self& self, const std::function<Tensors()>& buffers,
                            const std::function<void()>& step,
                            uint64_t turns) { return self->Join(buffers, step, turns); }))
      .def("require_recoverable", NoGil([](Self& self) { self->RequireRecoverable(); }))
      .def("is_on", NoGil([](Self& self, const Backend& backend) {
             return self.group->lock() == backend.group();
           }))
      .def("recover", NoGil([](Self& self, const Backend& backend) {
             const std::shared_ptr<const Group> group = backend.group();
             *self.group = group;
             return self->Recover(*group);
           }))
      .def("regroup", NoGil([](Self& self, const Backend& backend, int32_t root) {
             const std::shared_ptr<const Group> group = backend.group();
             *self.group = group;
             self->Regroup(*group, root);
           }))
      .def("steps", NoGil([](Self& self) { return self->steps(); }))
      .def("timings", NoGil([](Self& self) {
             const ddp::Timings timings = self->timings();
             return std::tuple(timings.compute.count(), timings.communication.count(),
                               timings.overlap.count());
           }));
}

}  // namespace plait::pytorch

#include "pytorch/csrc/replica.h"

#include <pybind11/functional.h>
#include <torch/csrc/Exceptions.h>
#include <torch/csrc/utils/pybind.h>

#include <torch/csrc/distributed/c10d/comm.hpp>

#include "plait/libtorch/replica.hpp"
#include "pytorch/csrc/backend.h"

namespace plait::pytorch {
namespace {

using libtorch::detail::GradientOptions;
using libtorch::detail::NamedTensor;
using libtorch::detail::Replica;
using NamedTensors = std::vector<std::tuple<std::string, at::Tensor, bool>>;

// A Python function that starts on a bucket, and returns one that finishes it.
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
      const at::Tensor& parameter = parameters.emplace_back(replica_.parameter(number));
      offsets.push_back(offsets.empty() ? 0 : offsets.back() + lengths.back());
      lengths.push_back(Elements(parameter).Count(parameter.numel()));
      sizes.push_back(parameter.sizes());
    }
    // The count serves only to tell the last.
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

// It does not keep the group, so destroy_process_group tells the other ranks at once.
class PythonReplica {
 public:
  PythonReplica(const Backend& backend, const NamedTensors& parameters, const NamedTensors& buffers,
                uint64_t bucket_bytes, std::optional<at::ScalarType> compression,
                GradientOptions gradients) {
    const auto named = [](const NamedTensors& tensors) {
      std::vector<NamedTensor> result;
      for (const auto& [name, tensor, sparse] : tensors) result.push_back({name, tensor, sparse});
      return result;
    };
    const auto around = [weak = group_](c10::function_ref<void()> call) {
      const std::shared_ptr<const Group> group = weak->lock();
      const auto checked = [&] {
        if (!group) throw Error(PLAIT_ERROR_ABORTED, "the model's process group was destroyed");
        call();
      };
      Translated(checked, group.get());
    };
    const std::shared_ptr<const Group> group = backend.group();
    *group_ = group;
    replica_ =
        Replica::Make(*group, named(parameters), named(buffers),
                      libtorch::detail::ReplicaOptions{bucket_bytes, compression, gradients,
                                                       backend.asked_for(), CheckSignals, around});
  }

  Replica* operator->() const { return replica_.get(); }
  Replica& operator*() const { return *replica_; }

  bool IsOn(const Backend& backend) const { return group_->lock() == backend.group(); }

  bool Recover(const Backend& backend) {
    const std::shared_ptr<const Group> group = backend.group();
    *group_ = group;
    return replica_->Recover(*group);
  }

 private:
  const std::shared_ptr<std::weak_ptr<const Group>> group_ =
      std::make_shared<std::weak_ptr<const Group>>();
  std::shared_ptr<Replica> replica_;
};

}  // namespace

void BindReplica(py::module_& module) {
  using Self = PythonReplica;
  py::class_<Self>(module, "Replica")
      .def(py::init(Unlocked([](const Backend& backend, const NamedTensors& parameters,
                                const NamedTensors& buffers, uint64_t bucket_bytes,
                                std::optional<at::ScalarType> compression, bool as_bucket_view,
                                bool find_unused) {
        return std::make_unique<Self>(backend, parameters, buffers, bucket_bytes, compression,
                                      GradientOptions{as_bucket_view, find_unused});
      })))
      .def("broadcast_state",
           Unlocked([](Self& self, const Tensors& buffers) { self->BroadcastState(buffers); }))
      .def("before_forward", Unlocked([](Self& self, const Tensors& buffers) {
             self->BeforeForward(buffers);
             return at::sequence_number::peek();
           }))
      .def("after_forward", Unlocked([](Self& self, uint64_t first_node, const Tensors& outputs) {
             self->AfterForward(first_node, outputs);
           }))
      .def("set_syncs", [](Self& self, bool syncs) { self->syncs() = syncs; })
      .def("expect_step", Unlocked([](Self& self) { self->ExpectStep(); }))
      .def("buffers_are_due", [](Self& self) { return self->buffers_are_due(); })
      .def("set_buffers_are_due", [](Self& self, bool due) { self->set_buffers_are_due(due); })
      .def("set_root", Unlocked([](Self& self, bool highest) {
             self->WithReducer([&](ddp::Reducer& reducer) {
               reducer.set_root(highest ? ddp::Root::kHighest : ddp::Root::kLowest);
             });
           }))
      .def("set_hook", Unlocked([](Self& self, const PythonHook::Starter& start) {
             self->SetHook(std::make_shared<PythonHook>(*self, start));
           }))
      .def("set_uneven", Unlocked([](Self& self, bool divides_by_active, bool throws) {
             using enum ddp::Uneven;
             self->SetUneven(throws ? kThrow : divides_by_active ? kDivideByActive : kDivideBySize);
           }))
      .def("join",
           Unlocked([](Self& self, const std::function<Tensors()>& buffers,
                       const std::function<void()>& step) { return self->Join(buffers, step); }))
      .def("follow", Unlocked([](Self& self, const std::function<Tensors()>& buffers,
                                 uint64_t turns) { return self->Join(buffers, nullptr, turns); }))
      .def("is_on", Unlocked([](Self& self, const Backend& backend) { return self.IsOn(backend); }))
      .def("recover",
           Unlocked([](Self& self, const Backend& backend) { return self.Recover(backend); }))
      .def("steps", Unlocked([](Self& self) {
             return self->WithReducer(std::mem_fn(&ddp::Reducer::steps));
           }))
      .def("timings", Unlocked([](Self& self) {
             const ddp::Timings timings = self->WithReducer(std::mem_fn(&ddp::Reducer::timings));
             return std::tuple(timings.compute.count(), timings.communication.count(),
                               timings.overlap.count());
           }));
}

}  // namespace plait::pytorch

// Moves one parameter's gradient between its `.grad` and its slot in a bucket.
#pragma once

#include <string>
#include <vector>

#include "bucket_allocator.h"
#include "plait/ddp.hpp"
#include "plait/libtorch/replica.hpp"

namespace plait::libtorch::detail {

// Throws unless the tensor is an ordinary one on `device`.
ddp::Parameter Describe(const NamedTensor& named, c10::Device device);

// The caller turns autograd off. Outside a step, other threads may be accumulating into `.grad`, so
// only a step touches it.
class Gradient {
 public:
  Gradient(ddp::Reducer& reducer, size_t index, const NamedTensor& named, bool is_sparse,
           const ReplicaOptions& options);

  const at::Tensor& parameter() const { return parameter_; }
  at::Tensor& grad() const { return parameter_.mutable_grad(); }
  void CheckParameterUnchanged() const;
  void MarkUsed() { is_used_ = true; }
  // Takes `.grad` away, in a form that a step cannot overwrite.
  at::Tensor TakeGrad();

  // As in AllocationHook.
  c10::DataPtr TryAllocate(size_t bytes) const;
  void OnAllocated(size_t bytes, const void* memory);

  // A step calls the rest in this order. When it continues the last step, `.grad` may be an average
  // that is about to be averaged again. Joined ranks add zeros, which `factor` makes up for.
  void ContinueLastStep(double factor);
  // Around each time that autograd adds to `.grad`. Reentrant checkpointing does so several times.
  void BeforeAccumulate();
  void AfterAccumulate(const at::Tensor& incoming);
  // After the backward pass, gives the reducer what AfterAccumulate has not.
  void Finalize();
  // Puts the average into `.grad`, unless no rank used the parameter.
  void CopyBucketToGrad();
  // After a failure. `.grad` becomes undefined, or zeros if the program holds that tensor.
  void Discard();
  // Before the buckets move.
  void ReleaseBucket() { bucket_view_.reset(); }

 private:
  void Reset();
  void Assign(const at::Tensor& average) const;
  bool CouldBeGradient(size_t bytes) const;
  bool IsSlotTaken() const;
  void RelocateIfSlotTaken();
  const at::Tensor& BucketView();
  void MoveGradToBucket();
  void MakeGradBucketView(const at::Tensor& incoming);
  void MarkReady();
  void MarkSparseReady();
  at::Tensor SparseAverage() const;
  const std::shared_ptr<void>& slot() const { return reducer_.gradient(index_); }

  ddp::Reducer& reducer_;
  const size_t index_;
  const std::string name_;
  const at::Tensor parameter_;
  const bool is_sparse_;
  const bool as_bucket_view_;  // Otherwise `.grad` is copied to the bucket and back.
  const bool find_unused_;
  const at::TensorOptions options_;
  const at::ScalarType parameter_type_;
  const size_t bytes_;
  const std::vector<int64_t> sizes_;
  const std::vector<int64_t> strides_;
  at::Tensor bucket_view_;
  AllocationPredictor predictor_;
  int expected_accumulations_ = 1;  // As many as in the last step.

  // The state of one step.
  int accumulations_ = 0;
  bool is_ready_ = false;    // The reducer has been given the gradient.
  bool is_used_ = false;     // Autograd has reached the parameter since the last step.
  bool is_new_ = false;      // This step's pass made `.grad`, and the program did not.
  at::Tensor sent_;          // What the reducer was given, if autograd has since added more.
  at::Tensor last_average_;  // Restored if no rank adds to it.
  std::pair<at::Tensor, at::Tensor> sparse_rows_;  // Indices and values.
};

}  // namespace plait::libtorch::detail

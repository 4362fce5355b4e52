#include <torch/csrc/autograd/functions/accumulate_grad.h>

#include <map>

#include "local_pass.h"
#include "plait/libtorch/rpc.hpp"
#include "tensor_codec.h"

namespace plait::libtorch {

using namespace detail;

rpc::Tensor Pack(const at::Tensor& tensor) {
  rpc::Tensor packed = Encode(tensor);
  packed.variable = WithEdge(tensor);
  return packed;
}

at::Tensor Unpack(const rpc::Tensor& tensor) {
  return tensor.variable ? Unwrap(tensor.variable).tensor : Decode(tensor);
}

std::vector<at::Tensor> UnpackAll(std::span<const rpc::Tensor> tensors) {
  std::vector<at::Tensor> unpacked;
  std::map<const void*, c10::Storage> storages;
  for (const rpc::Tensor& each : tensors) {
    const at::Tensor& tensor = unpacked.emplace_back(Unpack(each));
    if (!each.shares_data || each.bytes == 0 || tensor.layout() != at::kStrided) continue;
    const c10::Storage& first =
        storages.try_emplace(tensor.storage().data(), tensor.storage()).first->second;
    if (!first.is_alias_of(tensor.storage())) {
      tensor.unsafeGetTensorImpl()->set_storage_keep_dtype(first);
    }
  }
  return unpacked;
}

bool IsRecording() { return at::GradMode::is_enabled() && !c10::InferenceMode::is_enabled(); }

std::unique_ptr<rpc::LocalPass> Engine::BeginPass() { return MakeLocalPass(); }

// Keeps only the edge, so that the tensor's memory can be freed.
rpc::Variable Engine::Send(const rpc::Variable& variable) {
  return std::make_shared<Variable>(at::Tensor(), Unwrap(variable).edge);
}

rpc::Variable Engine::Receive(const rpc::Tensor& sent, const rpc::Port& port) {
  const at::Tensor tensor = Decode(sent).requires_grad_(false);
  AttachRecvNode(tensor, port);
  return WithEdge(tensor);
}

// By the rules for `.grad`: the sum has the leaf's strides, and shares memory with nothing.
rpc::Variable Engine::Add(const rpc::Variable& leaf, const rpc::Variable& sum, rpc::Variable more) {
  const at::NoGradGuard no_grad;
  at::Tensor total = sum ? Unwrap(sum).tensor : at::Tensor();
  const at::Tensor& gradient = Unwrap(more).tensor;
  // libtorch keeps a gradient uncopied if it has no more references than this. It does not look
  // at the storage, which another leaf's gradient or a message in flight may share.
  const size_t references = gradient.has_storage() && gradient.storage().use_count() == 1 ? 1 : 0;
  torch::autograd::AccumulateGrad::accumulateGrad(
      Unwrap(leaf).tensor, total, gradient, references,
      [&](at::Tensor&& replacement) { total = std::move(replacement); });
  return WithoutEdge(std::move(total));
}

rpc::Tensor Engine::Export(const rpc::Variable& gradient) {
  return Encode(Unwrap(gradient).tensor);
}

rpc::Variable Engine::Import(const rpc::Tensor& tensor) {
  return WithoutEdge(Decode(tensor).requires_grad_(false));
}

void Backward(const rpc::Agent& agent, uint64_t context, const std::vector<at::Tensor>& losses,
              bool retain_graph) {
  std::vector<rpc::Variable> variables;
  for (const at::Tensor& loss : losses) {
    TORCH_CHECK(loss.numel() == 1, "a loss must be one number, but has the shape ", loss.sizes());
    variables.push_back(WithEdge(loss));
  }
  rpc::Context::Backward(agent, context, variables, retain_graph);
}

std::vector<std::pair<at::Tensor, at::Tensor>> GradientsOf(const rpc::Agent& agent,
                                                           uint64_t context) {
  std::vector<std::pair<at::Tensor, at::Tensor>> pairs;
  for (const auto& [key, each] : rpc::Context::GradientsOf(agent, context)) {
    pairs.emplace_back(Unwrap(each.leaf).tensor, Unwrap(each.gradient).tensor);
  }
  return pairs;
}

}  // namespace plait::libtorch

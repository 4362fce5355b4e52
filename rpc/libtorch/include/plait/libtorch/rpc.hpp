// libtorch's tensors in calls, and its autograd across them. Link with plait_rpc, plait_ddp and
// plait. docs/rpc.md explains it.
#ifndef PLAIT_LIBTORCH_RPC_HPP_
#define PLAIT_LIBTORCH_RPC_HPP_

#include <map>
#include <span>
#include <vector>

#include "plait/autograd.hpp"
#include "plait/libtorch/rpc_pass.hpp"
#include "plait/libtorch/rpc_tensors.hpp"

namespace plait::libtorch {

// It shares a dense tensor's memory, unless that is scattered over a much larger storage. Under
// Python, release the GIL first.
inline rpc::Tensor Pack(const at::Tensor& tensor) {
  rpc::Tensor packed = detail::Encode(tensor);
  packed.variable = detail::InGraph(tensor);
  return packed;
}

inline at::Tensor Unpack(const rpc::Tensor& tensor) {
  return tensor.variable ? detail::Unwrap(tensor.variable).tensor : detail::Decode(tensor);
}

// A message's tensors. Those that share memory also get the same storage object.
inline std::vector<at::Tensor> UnpackAll(std::span<const rpc::Tensor> tensors) {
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

// False under NoGradGuard and InferenceMode.
inline bool IsRecording() {
  return at::GradMode::is_enabled() && !c10::InferenceMode::is_enabled();
}

// For rpc::Options.
class Engine final : public rpc::Engine {
 public:
  std::unique_ptr<rpc::LocalPass> BeginPass() override {
    return std::make_unique<detail::LocalPass>();
  }

  bool IsRecording() override { return libtorch::IsRecording(); }

  // Only the edge, so that the tensor's memory can be freed.
  rpc::Variable Send(const rpc::Variable& variable) override {
    return std::make_shared<detail::Variable>(at::Tensor(), detail::Unwrap(variable).edge);
  }

  rpc::Variable Receive(const rpc::Tensor& sent, const rpc::Port& port) override {
    const at::Tensor tensor = detail::Decode(sent).requires_grad_(false);
    torch::autograd::impl::set_gradient_edge(tensor,
                                             detail::EdgeToNew<detail::ReceivedNode>(tensor, port));
    return detail::InGraph(tensor);
  }

  // By the rules for `.grad`: the sum has the leaf's strides, and shares memory with nothing.
  rpc::Variable Add(const rpc::Variable& leaf, const rpc::Variable& sum,
                    rpc::Variable more) override {
    const at::NoGradGuard no_grad;
    at::Tensor total = sum ? detail::Unwrap(sum).tensor : at::Tensor();
    const at::Tensor& gradient = detail::Unwrap(more).tensor;
    // libtorch keeps a gradient uncopied if it has no more references than this. It does not look
    // at the storage, which another leaf's gradient or a message on its way may share.
    const size_t references = gradient.has_storage() && gradient.storage().use_count() == 1 ? 1 : 0;
    torch::autograd::AccumulateGrad::accumulateGrad(
        detail::Unwrap(leaf).tensor, total, gradient, references,
        [&](at::Tensor&& replacement) { total = std::move(replacement); });
    return detail::Plain(std::move(total));
  }

  rpc::Tensor Export(const rpc::Variable& gradient) override {
    return detail::Encode(detail::Unwrap(gradient).tensor);
  }

  rpc::Variable Import(const rpc::Tensor& tensor) override {
    return detail::Plain(detail::Decode(tensor).requires_grad_(false));
  }
};

inline void Backward(const rpc::Agent& agent, uint64_t context,
                     const std::vector<at::Tensor>& losses, bool retain_graph = false) {
  std::vector<rpc::Variable> variables;
  for (const at::Tensor& loss : losses) {
    TORCH_CHECK(loss.numel() == 1, "a loss must be one number, but has the shape ", loss.sizes());
    variables.push_back(detail::InGraph(loss));
  }
  rpc::Context::Backward(agent, context, variables, retain_graph);
}

// This worker's parameters, each with its gradient.
inline std::vector<std::pair<at::Tensor, at::Tensor>> GradientsOf(const rpc::Agent& agent,
                                                                  uint64_t context) {
  std::vector<std::pair<at::Tensor, at::Tensor>> pairs;
  for (const auto& [key, each] : rpc::Context::GradientsOf(agent, context)) {
    pairs.emplace_back(detail::Unwrap(each.leaf).tensor, detail::Unwrap(each.gradient).tensor);
  }
  return pairs;
}

}  // namespace plait::libtorch

#endif  // PLAIT_LIBTORCH_RPC_HPP_

// Makes the replica of a torch::nn::Module.
#include <torch/nn/modules/embedding.h>

#include <map>

#include "plait/libtorch/ddp.hpp"

namespace plait::libtorch::detail {
namespace {

bool HasSparseGradient(const torch::nn::Module& module) {
  if (const auto* table = module.as<torch::nn::Embedding>()) return table->options.sparse();
  const auto* bag = module.as<torch::nn::EmbeddingBag>();
  return bag != nullptr && bag->options.sparse();
}

}  // namespace

std::shared_ptr<Replica> Replicate(const torch::nn::Module& model, const Group& group,
                                   const Options& options) {
  // A tied parameter is listed once, and its gradient is sparse only if each module makes it so.
  std::vector<NamedTensor> parameters;
  std::map<const void*, size_t> indices;
  for (const auto& module : model.named_modules()) {
    const bool sparse = HasSparseGradient(*module.value());
    const std::string prefix = module.key().empty() ? "" : module.key() + ".";
    for (const auto& each : module.value()->named_parameters(false)) {
      const auto [index, is_new] = indices.emplace(each->unsafeGetTensorImpl(), parameters.size());
      if (is_new) parameters.push_back({prefix + each.key(), *each, sparse});
      parameters[index->second].has_sparse_gradient &= sparse;
    }
  }
  std::vector<NamedTensor> buffers;
  for (const auto& each : model.named_buffers()) {
    if (options.broadcast_buffers) buffers.push_back({each.key(), *each});
  }
  std::shared_ptr<Replica> replica =
      Replica::Make(group, parameters, buffers,
                    {options.bucket_bytes, options.compression, options.gradient_as_bucket_view});
  replica->BroadcastParametersAnd(options.broadcast_buffers ? model.buffers() : Tensors());
  return replica;
}

}  // namespace plait::libtorch::detail

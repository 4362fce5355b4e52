// A sparse allreduce: every rank gathers all the entries, and sums them in the same order.
#include "pytorch/csrc/backend.h"
#include "pytorch/csrc/tensors.h"

namespace plait::pytorch {
namespace {

// The result has `each` elements for every entry of every rank.
at::Tensor GatherEntries(Operation& operation, const at::Tensor& own,
                         const std::vector<int64_t>& entries, int64_t each) {
  std::vector<uint64_t> counts;
  for (const int64_t count : entries) counts.push_back(Elements(own).Count(count * each));
  at::Tensor whole = operation.Scratch(c10::sum_integers(entries) * each, own);
  operation.Add(OpOn(PLAIT_ALLGATHERV, operation.Input(own), whole, own.numel())
                    .OutputBlocks(operation.Counts(std::move(counts))));
  return whole;
}

}  // namespace

WorkPointer Backend::allreduce_sparse(Tensors& tensors, const c10d::AllreduceOptions& options) {
  const at::Tensor& tensor = OnlyTensor(tensors);
  const bool averages = options.reduceOp.op_ == c10d::ReduceOp::AVG;
  TORCH_CHECK_VALUE(tensor.is_sparse() && (options.reduceOp.op_ == c10d::ReduceOp::SUM ||
                                           (averages && tensor.is_floating_point())),
                    "a sparse all_reduce takes a COO tensor, and SUM, or AVG of floats");
  const at::Tensor own = tensor.detach().coalesce();
  const int64_t index_width = own.sparse_dim();
  const int64_t value_width = c10::multiply_integers(own.sizes().slice(index_width));

  // The sizes must be known before the entries can be posted, so this part waits.
  uint64_t shape = index_width;
  for (const int64_t extent : own.sizes()) shape = c10::hash_combine(shape, extent);
  at::Tensor header =
      at::tensor({own._nnz(), static_cast<int64_t>(shape)}, at::kLong).to(own.device());
  at::Tensor headers = at::empty({size_, 2}, header.options());
  PLAIT_ALL_GATHER_SINGLE(headers, header, {.timeout = options.timeout, .asyncOp = false})->wait();
  headers = headers.cpu();
  std::vector<int64_t> entries;
  for (int rank = 0; rank < size_; ++rank) {
    const int64_t* const row = headers.const_data_ptr<int64_t>() + 2 * rank;
    entries.push_back(row[0]);
    if (row[1] == static_cast<int64_t>(shape)) continue;
    std::rethrow_exception(DistributedError(
        PLAIT_ERROR_MISMATCH,
        c10::str("ranks disagree: rank ", rank_, " has a sparse tensor of shape ", own.sizes(),
                 " with ", index_width, " sparse dimensions, but rank ", rank, " has another")));
  }

  const auto operation = std::make_shared<Operation>();
  const int64_t total = c10::sum_integers(entries);
  std::vector<int64_t> value_sizes = own._values().sizes().vec();
  value_sizes[0] = total;
  const at::Tensor indices = GatherEntries(*operation, own._indices().t(), entries, index_width)
                                 .view({total, index_width});
  const at::Tensor values =
      GatherEntries(*operation, own._values(), entries, value_width).view(value_sizes);
  operation->AddEpilogue([=, divisor = size_] {
    const at::Tensor sum =
        at::_sparse_coo_tensor_unsafe(indices.t(), values, tensor.sizes(), tensor.options())
            .coalesce();
    tensor.copy_(averages ? sum / divisor : sum);
  });
  operation->Returns(tensors);
  return Start(operation,
               {c10d::OpType::_ALLREDUCE_SPARSE, "plait:sparse_all_reduce", tensors, options});
}

}  // namespace plait::pytorch

// PyTorch's calls as Plait's operations.
#include "pytorch/csrc/backend.h"
#include "pytorch/csrc/tensors.h"
#include "pytorch/csrc/work.h"

namespace plait::pytorch {
namespace {

using c10d::OpType;

const c10d::BarrierOptions kP2pOptions{};

int32_t RankOf(int64_t rank) {
  return static_cast<int32_t>(std::clamp<int64_t>(rank, INT32_MIN, INT32_MAX));
}

const Tensors& OnlyList(const std::vector<Tensors>& lists, int size, const at::Tensor& like) {
  TORCH_CHECK_VALUE(lists.size() == 1, "Plait takes one list a rank, not ", lists.size());
  CheckList(lists[0], size, like);
  return lists[0];
}

bool AllHave(const Tensors& tensors, int64_t elements) {
  return std::ranges::all_of(tensors,
                             [&](const at::Tensor& each) { return each.numel() == elements; });
}

const uint64_t* CountsOf(Operation& operation, const Tensors& tensors) {
  std::vector<uint64_t> counts;
  for (const at::Tensor& each : tensors) counts.push_back(Elements(each).Count(each.numel()));
  return operation.Counts(std::move(counts));
}

// The splits are of the tensor's first dimension. An empty list means equal splits.
const uint64_t* CountsOf(Operation& operation, const at::Tensor& tensor,
                         std::vector<int64_t> splits, int size) {
  const int64_t rows = tensor.dim() > 0 ? tensor.size(0) : 1;
  if (splits.empty()) splits.assign(size, rows / size);
  TORCH_CHECK_VALUE(std::ssize(splits) == size && *std::ranges::min_element(splits) >= 0 &&
                        c10::sum_integers(splits) == rows,
                    "the splits ", c10::IntArrayRef(splits), " do not share ", rows, " rows among ",
                    size, " ranks");
  std::vector<uint64_t> counts;
  for (const int64_t split : splits) {
    counts.push_back(rows == 0 ? 0 : Elements(tensor).Count(tensor.numel() / rows * split));
  }
  return operation.Counts(std::move(counts));
}

// `root` is -1 for an allreduce.
void AddReduction(Operation& operation, const at::Tensor& tensor, const c10d::ReduceOp& op,
                  int root, int rank) {
  const plait_reduction reduction = ReductionOf(op, tensor);
  const bool in_place = op.op_ != c10d::ReduceOp::PREMUL_SUM;
  at::Tensor output;
  if (root < 0 || root == rank) output = operation.Output(tensor, in_place);
  const at::Tensor input =
      in_place && output.defined() ? output : operation.Input(Premultiplied(tensor, op));
  operation.Add(OpOn(root < 0 ? PLAIT_ALLREDUCE : PLAIT_REDUCE, input, output, tensor.numel())
                    .Reduction(reduction)
                    .Peer(std::max(root, 0)));
  operation.Returns({tensor});
}

// Copies the input if it overlaps the output, unless it is exactly `rank`'s in-place block.
at::Tensor UnaliasedInput(Operation& operation, const at::Tensor& input, const at::Tensor& output,
                          int rank) {
  at::Tensor plain = operation.Input(input);
  if (!output.defined() || !plain.is_alias_of(output)) return plain;
  const auto in = reinterpret_cast<uintptr_t>(plain.const_data_ptr());
  const auto out = reinterpret_cast<uintptr_t>(output.const_data_ptr());
  const bool apart = in + plain.nbytes() <= out || out + output.nbytes() <= in;
  const bool in_place =
      rank >= 0 && (plain.nbytes() <= output.nbytes() ? in == out + rank * plain.nbytes()
                                                      : out == in + rank * output.nbytes());
  return apart || in_place ? plain : operation.Input(plain.detach().clone());
}

void AddAllgather(Operation& operation, const Tensors& outputs, const at::Tensor& input, int rank) {
  CheckFits(outputs[rank], input.numel(), input);
  const bool even = AllHave(outputs, input.numel());
  Op op = OpOn(even ? PLAIT_ALLGATHER : PLAIT_ALLGATHERV, operation.Input(input),
               operation.FlatOutput(outputs), input.numel());
  operation.Add(even ? op : op.OutputBlocks(CountsOf(operation, outputs)));
}

}  // namespace

WorkPointer Backend::barrier(const c10d::BarrierOptions& options) {
  if (IsStandIn()) return CompletedWork();
  const auto operation = std::make_shared<Operation>();
  // What a program does after a barrier may count on what every rank's device did before.
  Translated([&] { devices_->Synchronize(getBoundDeviceId()); });
  operation->Add(Op(PLAIT_BARRIER));
  return Start(operation, {OpType::BARRIER, "plait:barrier", {}, options});
}

WorkPointer Backend::broadcast(Tensors& tensors, const c10d::BroadcastOptions& options) {
  const auto operation = std::make_shared<Operation>();
  const at::Tensor& tensor = OnlyTensor(tensors);
  const at::Tensor data =
      options.rootRank == rank_ ? operation->Input(tensor) : operation->Output(tensor);
  operation->Add(OpOn(PLAIT_BROADCAST, data, data, data.numel()).Peer(RankOf(options.rootRank)));
  operation->Returns(tensors);
  return Start(operation, {OpType::BROADCAST, "plait:broadcast", tensors, options});
}

WorkPointer Backend::allreduce(Tensors& tensors, const c10d::AllreduceOptions& options) {
  if (OnlyTensor(tensors).is_sparse()) return allreduce_sparse(tensors, options);
  const auto operation = std::make_shared<Operation>();
  AddReduction(*operation, tensors[0], options.reduceOp, -1, rank_);
  return Start(operation, {OpType::ALLREDUCE, "plait:all_reduce", tensors, options});
}

WorkPointer Backend::allreduce_coalesced(Tensors& tensors,
                                         const c10d::AllreduceCoalescedOptions& options) {
  const auto operation = std::make_shared<Operation>();
  for (const at::Tensor& each : tensors)
    AddReduction(*operation, each, options.reduceOp, -1, rank_);
  return Start(operation, {OpType::ALLREDUCE_COALESCED, "plait:all_reduce", tensors, options});
}

WorkPointer Backend::reduce(Tensors& tensors, const c10d::ReduceOptions& options) {
  const auto operation = std::make_shared<Operation>();
  TORCH_CHECK_VALUE(options.rootRank >= 0, "the root is ", options.rootRank, "; use a rank");
  AddReduction(*operation, OnlyTensor(tensors), options.reduceOp, RankOf(options.rootRank), rank_);
  return Start(operation, {OpType::REDUCE, "plait:reduce", tensors, options});
}

WorkPointer Backend::allgather(std::vector<Tensors>& outputs, Tensors& inputs,
                               const c10d::AllgatherOptions& options) {
  const auto operation = std::make_shared<Operation>();
  const at::Tensor& input = OnlyTensor(inputs);
  AddAllgather(*operation, OnlyList(outputs, size_, input), input, rank_);
  operation->Returns(outputs[0]);
  return Start(operation, {OpType::ALLGATHER, "plait:all_gather", inputs, options});
}

// `outputs` has a list for each rank.
WorkPointer Backend::allgather_coalesced(std::vector<Tensors>& outputs, Tensors& inputs,
                                         const c10d::AllgatherOptions& options) {
  const auto operation = std::make_shared<Operation>();
  for (const Tensors& list : outputs) {
    TORCH_CHECK_VALUE(list.size() == inputs.size(), "an output list has ", list.size(),
                      " tensors for ", inputs.size(), " inputs");
    operation->Returns(list);
  }
  for (size_t i = 0; i < inputs.size(); ++i) {
    Tensors column;
    for (const Tensors& list : outputs) column.push_back(list[i]);
    CheckList(column, size_, inputs[i]);
    AddAllgather(*operation, column, inputs[i], rank_);
  }
  return Start(operation, {OpType::ALLGATHER_COALESCED, "plait:all_gather", inputs, options});
}

WorkPointer Backend::PLAIT_ALL_GATHER_SINGLE(at::Tensor& output, at::Tensor& input,
                                             const c10d::AllgatherOptions& options) {
  Tensors outputs{output};
  Tensors inputs{input};
  return PLAIT_ALL_GATHER_SINGLE_COALESCED(outputs, inputs, options);
}

WorkPointer Backend::PLAIT_ALL_GATHER_SINGLE_COALESCED(Tensors& outputs, Tensors& inputs,
                                                       const c10d::AllgatherOptions& options) {
  const auto operation = std::make_shared<Operation>();
  TORCH_CHECK_VALUE(outputs.size() == inputs.size(), "each input takes one output");
  for (size_t i = 0; i < inputs.size(); ++i) {
    CheckFits(outputs[i], inputs[i].numel() * size_, inputs[i]);
    const at::Tensor output = operation->Output(outputs[i]);
    operation->Add(OpOn(PLAIT_ALLGATHER, UnaliasedInput(*operation, inputs[i], output, rank_),
                        output, inputs[i].numel()));
  }
  operation->Returns(outputs);
  return Start(operation, {OpType::_ALLGATHER_BASE, "plait:all_gather", inputs, options});
}

WorkPointer Backend::gather(std::vector<Tensors>& outputs, Tensors& inputs,
                            const c10d::GatherOptions& options) {
  const auto operation = std::make_shared<Operation>();
  const at::Tensor& input = OnlyTensor(inputs);
  at::Tensor output;
  if (options.rootRank == rank_) {
    for (const at::Tensor& each : OnlyList(outputs, size_, input))
      CheckFits(each, input.numel(), input);
    output = operation->FlatOutput(outputs[0]);
    operation->Returns(outputs[0]);
  }
  operation->Add(OpOn(PLAIT_GATHER, operation->Input(input), output, input.numel())
                     .Peer(RankOf(options.rootRank)));
  return Start(operation, {OpType::GATHER, "plait:gather", inputs, options});
}

#if PLAIT_TORCH_AT_LEAST(2, 14)
WorkPointer Backend::gather_single(at::Tensor& output, at::Tensor& input,
                                   const c10d::GatherOptions& options) {
  const auto operation = std::make_shared<Operation>();
  at::Tensor whole;
  if (options.rootRank == rank_) {
    CheckFits(output, input.numel() * size_, input);
    whole = operation->Output(output);
    operation->Returns({output});
  }
  operation->Add(
      OpOn(PLAIT_GATHER, UnaliasedInput(*operation, input, whole, rank_), whole, input.numel())
          .Peer(RankOf(options.rootRank)));
  return Start(operation, {OpType::GATHER, "plait:gather", {input}, options});
}
#endif

WorkPointer Backend::scatter(Tensors& outputs, std::vector<Tensors>& inputs,
                             const c10d::ScatterOptions& options) {
  const Tensors& shown = inputs.empty() ? outputs : inputs[0];
  const auto operation = std::make_shared<Operation>();
  const at::Tensor& output = OnlyTensor(outputs);
  at::Tensor input;
  if (options.rootRank == rank_) {
    for (const at::Tensor& each : OnlyList(inputs, size_, output))
      CheckFits(each, output.numel(), output);
    input = operation->FlatInput(inputs[0]);
  }
  operation->Add(OpOn(PLAIT_SCATTER, input, operation->Output(output), output.numel())
                     .Peer(RankOf(options.rootRank)));
  operation->Returns(outputs);
  return Start(operation, {OpType::SCATTER, "plait:scatter", shown, options});
}

WorkPointer Backend::reduce_scatter(Tensors& outputs, std::vector<Tensors>& inputs,
                                    const c10d::ReduceScatterOptions& options) {
  const Tensors& shown = inputs.empty() ? outputs : inputs[0];
  const auto operation = std::make_shared<Operation>();
  const at::Tensor& output = OnlyTensor(outputs);
  const Tensors& list = OnlyList(inputs, size_, output);
  CheckFits(list[rank_], output.numel(), output);
  const bool even = AllHave(list, output.numel());
  const at::Tensor input =
      operation->Input(Premultiplied(operation->FlatInput(list), options.reduceOp));
  Op op = OpOn(even ? PLAIT_REDUCE_SCATTER : PLAIT_REDUCE_SCATTERV, input,
               operation->Output(output), output.numel())
              .Reduction(ReductionOf(options.reduceOp, output));
  operation->Add(even ? op : op.InputBlocks(CountsOf(*operation, list)));
  operation->Returns(outputs);
  return Start(operation, {OpType::REDUCE_SCATTER, "plait:reduce_scatter", shown, options});
}

WorkPointer Backend::PLAIT_REDUCE_SCATTER_SINGLE(at::Tensor& output, at::Tensor& input,
                                                 const c10d::ReduceScatterOptions& options) {
  Tensors outputs{output};
  Tensors inputs{input};
  return PLAIT_REDUCE_SCATTER_SINGLE_COALESCED(outputs, inputs, options);
}

WorkPointer Backend::PLAIT_REDUCE_SCATTER_SINGLE_COALESCED(
    Tensors& outputs, Tensors& inputs, const c10d::ReduceScatterOptions& options) {
  const auto operation = std::make_shared<Operation>();
  TORCH_CHECK_VALUE(outputs.size() == inputs.size(), "each input takes one output");
  for (size_t i = 0; i < inputs.size(); ++i) {
    CheckFits(inputs[i], outputs[i].numel() * size_, outputs[i]);
    const at::Tensor output = operation->Output(outputs[i]);
    const at::Tensor input =
        UnaliasedInput(*operation, Premultiplied(inputs[i], options.reduceOp), output, rank_);
    operation->Add(OpOn(PLAIT_REDUCE_SCATTER, input, output, output.numel())
                       .Reduction(ReductionOf(options.reduceOp, output)));
  }
  operation->Returns(outputs);
  return Start(operation, {OpType::_REDUCE_SCATTER_BASE, "plait:reduce_scatter", inputs, options});
}

WorkPointer Backend::alltoall(Tensors& outputs, Tensors& inputs,
                              const c10d::AllToAllOptions& options) {
  const auto operation = std::make_shared<Operation>();
  TORCH_CHECK_VALUE(!inputs.empty(), "the list of inputs is empty");
  CheckList(inputs, size_, inputs[0]);
  CheckList(outputs, size_, inputs[0]);
  operation->Add(
      OpOn(PLAIT_ALLTOALLV, operation->FlatInput(inputs), operation->FlatOutput(outputs), 0)
          .InputBlocks(CountsOf(*operation, inputs))
          .OutputBlocks(CountsOf(*operation, outputs)));
  operation->Returns(outputs);
  return Start(operation, {OpType::ALLTOALL, "plait:all_to_all", inputs, options});
}

// Always with counts, since a rank whose splits are equal cannot tell that the others' are.
WorkPointer Backend::PLAIT_ALL_TO_ALL_SINGLE(at::Tensor& output, at::Tensor& input,
                                             std::vector<int64_t>& output_splits,
                                             std::vector<int64_t>& input_splits,
                                             const c10d::AllToAllOptions& options) {
  const auto operation = std::make_shared<Operation>();
  CheckFits(output, output.numel(), input);
  const at::Tensor whole = operation->Output(output);
  operation->Add(OpOn(PLAIT_ALLTOALLV, UnaliasedInput(*operation, input, whole, -1), whole, 0)
                     .InputBlocks(CountsOf(*operation, input, input_splits, size_))
                     .OutputBlocks(CountsOf(*operation, output, output_splits, size_)));
  operation->Returns({output});
  return Start(operation, {OpType::ALLTOALL_BASE, "plait:all_to_all", {input}, options});
}

WorkPointer Backend::StartP2p(OpType type, const char* title, Tensors& tensors, int peer, int tag) {
  const auto operation = std::make_shared<Operation>();
  const at::Tensor& tensor = OnlyTensor(tensors);
  Op op = type == OpType::SEND ? OpOn(PLAIT_SEND, operation->Input(tensor), {}, tensor.numel())
                               : OpOn(PLAIT_RECV, {}, operation->Output(tensor), tensor.numel());
  // As PyTorch's NCCL backend does.
  const auto ignores_tags = [&] { return devices_->Of(tensor.device())->blocks_streams(); };
  if (tag != 0 && !tensor.is_cpu() && Translated(ignores_tags)) tag = 0;
  TORCH_CHECK_VALUE(tag >= 0, "the tag is ", tag, "; use 0 or above");
  operation->Add(op.Peer(peer).Tag(tag));
  operation->Returns(tensors);
  return Start(operation, {type, title, tensors, kP2pOptions});
}

WorkPointer Backend::send(Tensors& tensors, int peer, int tag) {
  return StartP2p(OpType::SEND, "plait:send", tensors, peer, tag);
}

WorkPointer Backend::recv(Tensors& tensors, int peer, int tag) {
  TORCH_CHECK_VALUE(peer >= 0, "the source is ", peer, "; use a rank");
  return StartP2p(OpType::RECV, "plait:recv", tensors, peer, tag);
}

WorkPointer Backend::recvAnysource(Tensors& tensors, int tag) {
  return StartP2p(OpType::RECVANYSOURCE, "plait:recvAnySource", tensors, PLAIT_ANY_SOURCE, tag);
}

}  // namespace plait::pytorch

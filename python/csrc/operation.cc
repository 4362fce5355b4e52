#include "python/csrc/operation.h"

#include <algorithm>
#include <deque>
#include <utility>

#include "python/csrc/arguments.h"

namespace plait::python {
namespace {

// What an array holds.
enum class Holds : uint8_t { kNothing, kOneBlock, kEveryBlock };
// The array that only the root uses.
enum class RootHas : uint8_t { kNeither, kInput, kOutput };

struct KindTraits {
  Holds input;
  Holds output;
  RootHas root_has = RootHas::kNeither;
  plait_kind v_form = 0;
  bool reduces = false;
};

constexpr KindTraits TraitsOf(plait_kind kind) {
  using enum Holds;
  using enum RootHas;
  switch (kind) {
    case PLAIT_BROADCAST:
      return {kOneBlock, kOneBlock, kInput};
    case PLAIT_ALLREDUCE:
      return {kOneBlock, kOneBlock, kNeither, 0, true};
    case PLAIT_REDUCE:
      return {kOneBlock, kOneBlock, kOutput, 0, true};
    case PLAIT_ALLGATHER:
      return {kOneBlock, kEveryBlock, kNeither, PLAIT_ALLGATHERV};
    case PLAIT_GATHER:
      return {kOneBlock, kEveryBlock, kOutput, PLAIT_GATHERV};
    case PLAIT_SCATTER:
      return {kEveryBlock, kOneBlock, kInput, PLAIT_SCATTERV};
    case PLAIT_REDUCE_SCATTER:
      return {kEveryBlock, kOneBlock, kNeither, PLAIT_REDUCE_SCATTERV, true};
    case PLAIT_ALLTOALL:
      return {kEveryBlock, kEveryBlock, kNeither, PLAIT_ALLTOALLV};
    case PLAIT_SEND:
      return {kOneBlock, kNothing};
    case PLAIT_RECV:
      return {kNothing, kOneBlock};
    default:
      return {kNothing, kNothing};
  }
}

int32_t PeerOf(const Call& call, plait_kind kind, int size) {
  if (kind == PLAIT_RECV && !call.has(Call::kPeer)) return PLAIT_ANY_SOURCE;
  const char* const name = kind == PLAIT_SEND ? "dest" : kind == PLAIT_RECV ? "source" : "root";
  return ToInteger(call[Call::kPeer], name, 0, size - 1);
}

void RequireAlike(const Array& input, const Array& output) {
  if (input.element() != output.element()) {
    Fail("the input is ", input.element().name(), " but the output is ", output.element().name(),
         "; give both one type");
  }
  if (input.cuda_device() != output.cuda_device()) {
    Fail("the input and the output are on different devices; put both on one");
  }
}

// Never destroyed: at exit a backend may still use the arrays.
std::deque<Operation*>& Abandoned() {
  static auto* const operations = new std::deque<Operation*>;
  return *operations;
}

}  // namespace

plait_kind Call::kind() const { return ToInteger((*this)[kKind], "the kind", 1, PLAIT_RECV); }

Operation::Pointer Operation::Make(const Call& call, PyObject* group, int rank, int size) {
  return Pointer(new Operation(call, group, rank, size));
}

Operation::Operation(const Call& call, PyObject* group, int rank, int size)
    : op_(call.kind()), group_(Share(group)) {
  const plait_kind kind = op_.kind;
  const KindTraits traits = TraitsOf(kind);
  const bool is_message = kind == PLAIT_SEND || kind == PLAIT_RECV;
  op_.timeout_ms = ToTimeout(call[Call::kTimeout]);
  if (is_message || traits.root_has != RootHas::kNeither) op_.peer = PeerOf(call, kind, size);
  if (is_message) op_.tag = ToInteger(call[Call::kTag], "tag", 0, UINT32_MAX);

  const auto uses = [&](Holds holds, RootHas side) {
    return holds != Holds::kNothing && (traits.root_has != side || op_.peer == rank);
  };
  const bool reads = uses(traits.input, RootHas::kInput);
  const bool writes = uses(traits.output, RootHas::kOutput) && !(kind == PLAIT_BROADCAST && reads);
  const bool in_place = reads && writes && call[Call::kInput] == call[Call::kOutput];
  if (!reads && !writes) return;
  if (writes) output_.emplace(call[Call::kOutput]).RequireWritable();
  if (reads && !in_place) input_.emplace(call[Call::kInput]);
  if (input_ && output_) RequireAlike(*input_, *output_);
  // The root's array is its output too, to which a backend may write what is already there.
  if (kind == PLAIT_BROADCAST && reads) input_->StageIfReadOnly();

  const Array* const input = !reads ? nullptr : in_place ? &*output_ : &*input_;
  const Array* const output = writes ? &*output_ : kind == PLAIT_BROADCAST ? input : nullptr;
  const Array& either = reads ? *input : *output;
  op_.input = input != nullptr ? input->data() : nullptr;
  op_.output = output != nullptr ? output->data() : nullptr;
  op_.type = either.element().type;
  element_bytes_ = either.element().bytes;
  ReadSizes(call, input, output, rank, size);
  if (traits.reduces) ReadReduction(call, either.element());
  // DLPack's exporter has made the default stream wait for the array.
  if (either.cuda_device()) op_.On(MemoryProviderOf("nccl"), *either.cuda_device(), nullptr);
  if (output_ && output_->staged()) {
    // In the callback, so that the result arrives even if nobody waits for it.
    op_.callback_context = &*output_;
    op_.callback = [](void* array, const plait_result* result) {
      if (result->status == PLAIT_OK) static_cast<Array*>(array)->CopyOut();
    };
  }
}

void Operation::ReadSizes(const Call& call, const Array* input, const Array* output, int rank,
                          int size) {
  const KindTraits traits = TraitsOf(op_.kind);
  const uint64_t parts = (input != nullptr ? input : output)->element().parts;
  const bool counted = call.has(Call::kInputCounts) || call.has(Call::kInputOffsets) ||
                       call.has(Call::kOutputCounts) || call.has(Call::kOutputOffsets);
  if (!counted) {
    const auto blocks = [&](Holds holds) { return holds == Holds::kEveryBlock ? size : 1; };
    const bool by_input = input != nullptr && (output == nullptr || traits.input <= traits.output);
    const uint64_t elements = (by_input ? input : output)->size();
    const bool divides = op_.kind == PLAIT_ALLTOALL;
    const uint64_t block = divides ? elements / size : elements;
    if (divides && elements % size != 0) {
      Fail("the input's ", elements, " elements do not divide among ", size, " ranks; give counts");
    }
    const Array* const other = by_input ? output : input;
    const uint64_t wanted = block * blocks(by_input ? traits.output : traits.input);
    if (other != nullptr && other->size() != wanted) {
      Fail(by_input ? "the input" : "the output", " has ", elements, " elements, so ",
           by_input ? "the output" : "the input", " needs ", wanted, ", but it has ",
           other->size());
    }
    op_.count = block * parts;
    return;
  }

  op_.kind = traits.v_form;
  if (traits.input == Holds::kEveryBlock) {
    input_blocks_ = Blocks(call[Call::kInputCounts], call[Call::kInputOffsets], size, parts);
    if (input != nullptr) input_blocks_.RequireFit(input->size(), "the input");
    op_.InputBlocks(input_blocks_.counts(), input_blocks_.offsets());
  }
  if (traits.output == Holds::kEveryBlock) {
    output_blocks_ = Blocks(call[Call::kOutputCounts], call[Call::kOutputOffsets], size, parts);
    if (output != nullptr) output_blocks_.RequireFit(output->size(), "the output");
    op_.OutputBlocks(output_blocks_.counts(), output_blocks_.offsets());
  }
  if (op_.kind == PLAIT_ALLTOALLV) return;
  const bool gathers = traits.input == Holds::kOneBlock;
  const uint64_t own = (gathers ? output_blocks_ : input_blocks_).elements_of(rank);
  if (const uint64_t has = (gathers ? input : output)->size(); has != own) {
    Fail(gathers ? "the input" : "the output", " has ", has, " elements, but counts[", rank,
         "] is ", own, "; counts are in elements, not rows or bytes");
  }
  op_.count = own * parts;
}

void Operation::ReadReduction(const Call& call, const Element& element) {
  op_.reduction = ToReduction(call[Call::kReduction]);
  const bool is_linear = op_.reduction == PLAIT_SUM || op_.reduction == PLAIT_AVERAGE;
  if (element.opaque() || (element.complex() && !is_linear)) {
    Fail(plait_name_format(PLAIT_REDUCTIONS, op_.reduction), " does not apply to ", element.name(),
         element.opaque() ? ", which can only be moved; convert it to a type that Plait reduces"
                          : "; use sum or average");
  }
  if (!call.has(Call::kScale)) return;
  scale_ = ToDouble(call[Call::kScale]);
  op_.scale = &scale_;
}

void Operation::Post(const Group& group, std::span<const Pointer> operations) {
  for (const Pointer& each : operations) {
    if (each->input_) each->input_->CopyIn();
    // An output too, since a short message or gaps between blocks leave some of it as it was.
    if (each->output_) each->output_->CopyIn();
  }
  if (operations.size() == 1) {
    operations[0]->request_ = group.Post(operations[0]->op_);
    return;
  }
  std::vector<const plait_op*> ops;
  for (const Pointer& each : operations) ops.push_back(&each->op_);
  std::vector<plait_request*> requests(ops.size());
  Check(plait_group_post_batch(group.get(), ops.data(), ops.size(), requests.data()));
  for (size_t i = 0; i < ops.size(); ++i) operations[i]->request_.emplace(requests[i]);
}

bool Operation::Poll(uint64_t patience_ms) const {
  return plait_request_wait_for(request_->get(), patience_ms, nullptr) != PLAIT_PENDING;
}

bool Operation::Await(uint64_t patience_ms) {
  const uint64_t deadline = plait_deadline_ns(patience_ms);
  for (uint64_t left_ms = patience_ms; !finished_;) {
    const bool complete = [&] {
      const GilReleased released;
      return Poll(std::min(left_ms, kSignalIntervalMs));
    }();
    if (complete) break;
    CheckSignals();
    const uint64_t now = plait_deadline_ns(0);
    if (now >= deadline) return false;
    left_ms = (deadline - now) / 1'000'000 + 1;
  }
  Finish();
  return true;
}

void Operation::Finish() {
  // Releasing an array can run Python, and so let in another thread that waits for this.
  if (std::exchange(finished_, true)) return;
  input_.reset();
  output_.reset();
  group_.reset();
}

Ref Operation::Result() const {
  plait_result result{sizeof(plait_result)};
  Check(plait_request_test(request_->get(), &result));
  if (op_.kind != PLAIT_RECV) return None();
  const uint64_t elements = result.bytes == 0 ? 0 : result.bytes / element_bytes_;
  if (elements * element_bytes_ != result.bytes) {
    Fail<PLAIT_ERROR_MISMATCH>("rank ", result.source, " sent ", result.bytes,
                               " bytes, but the receiving array's elements have ", element_bytes_,
                               " each; give both sides one type");
  }
  return Own(Py_BuildValue("in", result.source, static_cast<Py_ssize_t>(elements)));
}

void Operation::SetTimeout(uint64_t timeout_ms) const {
  const GilReleased released;
  Check(plait_request_set_timeout(request_->get(), timeout_ms));
}

void Operation::Abandon::operator()(Operation* operation) const {
  if (!operation->request_ || operation->finished_ || operation->Poll(0)) {
    delete operation;
  } else {
    Abandoned().push_back(operation);
  }
}

void Operation::ReleaseAbandoned(bool all) {
  std::deque<Operation*>& abandoned = Abandoned();
  // Looking at two that are pending for each that a call can add keeps the queue turning.
  for (size_t pending = all ? abandoned.size() : 2; pending > 0 && !abandoned.empty();) {
    Operation* const operation = abandoned.front();
    abandoned.pop_front();
    if (operation->Poll(0)) {
      delete operation;
    } else {
      abandoned.push_back(operation);
      --pending;
    }
  }
}

}  // namespace plait::python

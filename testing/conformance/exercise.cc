#include "testing/conformance/exercise.h"

namespace plait::conformance {
namespace {

Contents Shifted(Contents contents, uint64_t offset) {
  for (Stretch& stretch : contents) stretch.offset += offset;
  return contents;
}

}  // namespace

Exercise::Exercise(int rank, int size, const Spec& spec)
    : rank_(rank),
      size_(size),
      spec_(spec),
      in_(LayOut(rank, true)),
      out_(LayOut(rank, false)),
      op_(Placed(Op(spec.kind))) {
  const plait_kind kind = spec.kind;
  op_.type = spec.type;
  if (kind != PLAIT_ALLTOALLV) op_.count = Count(rank, rank);
  if (Reduces(kind)) op_.reduction = spec.reduction;
  if (spec.scale) op_.scale = &*spec_.scale;
  if (RootSends(kind) || RootReceives(kind)) op_.peer = spec.root;
  if (kind == PLAIT_SEND) {
    op_.peer = (rank + spec.root + 1) % size;
    op_.tag = spec.tag;
    if (spec.room == Room::kLarger) out_.total += 1 + spec.count / 2;
    if (spec.room == Room::kSmaller) out_.total = out_.counts[0] = spec.count / 2;
  }
  if (HasVariableCounts(kind) && HasInputBlocks(kind)) {
    op_.InputBlocks(in_.counts.data(), spec.scattered ? in_.offsets.data() : nullptr);
  }
  if (HasVariableCounts(kind) && HasOutputBlocks(kind)) {
    op_.OutputBlocks(out_.counts.data(), spec.scattered ? out_.offsets.data() : nullptr);
  }
  Expect();
  Allocate();
}

uint64_t Exercise::Count(int sender, int receiver) const {
  if (!HasVariableCounts(spec_.kind) || spec_.count == 0) return spec_.count;
  const auto turned = [&](int rank) { return (rank + spec_.salt % size_) % size_; };
  const uint64_t key = (HasOutputBlocks(spec_.kind) ? turned(sender) : 0) +
                       (HasInputBlocks(spec_.kind) ? 3 * turned(receiver) : 0);
  return key % 4 == 2 ? 0 : spec_.count / (1 + key % 2) + key;
}

Exercise::Blocks Exercise::LayOut(int rank, bool input) const {
  const bool per_rank = input ? HasInputBlocks(spec_.kind) : HasOutputBlocks(spec_.kind);
  if (!per_rank) return {{Count(rank, rank)}, {0}, Count(rank, rank)};
  const bool scattered = spec_.scattered && HasVariableCounts(spec_.kind);
  Blocks blocks{std::vector<uint64_t>(size_), std::vector<uint64_t>(size_)};
  for (int step = 0; step < size_; ++step) {
    const int other = scattered ? size_ - 1 - step : step;
    blocks.counts[other] = input ? Count(rank, other) : Count(other, rank);
    blocks.offsets[other] = blocks.total + (scattered ? 1 + rank + other : 0);
    blocks.total = blocks.offsets[other] + blocks.counts[other];
  }
  return blocks;
}

uint64_t Exercise::First(int receiver) const {
  return HasInputBlocks(spec_.kind) ? 37 * receiver : 0;
}

void Exercise::Expect() {
  const plait_kind kind = spec_.kind;
  const TestData data(spec_, size_);
  const auto sent_by = [&](int sender, uint64_t length) {
    return std::make_shared<Pattern>(spec_.type, length, [&](uint64_t index) {
      return Expectation{data.Element(sender, index)};
    });
  };
  if (!RootSends(kind) || rank_ == spec_.root) {
    const auto own = sent_by(rank_, First(size_) + std::ranges::max(in_.counts));
    for (int block = 0; block < std::ssize(in_.counts); ++block) {
      input_contents_.push_back({in_.offsets[block], in_.counts[block], own, First(block)});
    }
  }
  if (RootReceives(kind) && rank_ != spec_.root) return;
  const uint64_t first = First(rank_);
  if (Reduces(kind)) {
    const auto reduced = std::make_shared<Pattern>(spec_.type, out_.total, [&](uint64_t index) {
      return data.Reduced((first + index) % Pattern::kPeriod);
    });
    output_contents_.push_back({0, out_.total, reduced});
    return;
  }
  for (int block = 0; block < std::ssize(out_.counts); ++block) {
    const int sender = HasOutputBlocks(kind) ? block : kind == PLAIT_SEND ? Source() : spec_.root;
    output_contents_.push_back({out_.offsets[block], out_.counts[block],
                                sent_by(sender, first + out_.counts[block]), first});
  }
}

void Exercise::Allocate() {
  const plait_type type = spec_.type;
  const bool odd = rank_ % 2 == 1;
  const bool both = spec_.memory == Memory::kShared || (spec_.memory == Memory::kMixed && odd);
  const bool shared = both || spec_.memory == Memory::kSharedInput;
  const Guard guard = spec_.guard != Guard::kAlternating ? spec_.guard
                      : odd                              ? Guard::kBefore
                                                         : Guard::kAfter;
  if (!spec_.in_place) {
    // Beside guard pages, a buffer that this rank's call ignores is null: any use of it faults.
    const bool omit = guard != Guard::kNone;
    input_.emplace(type, omit && input_contents_.empty() ? 0 : in_.total, input_contents_, shared,
                   spec_.skew, guard);
    output_.emplace(type, omit && output_contents_.empty() ? 0 : out_.total, Contents(),
                    both || spec_.memory == Memory::kSharedOutput, 3 * spec_.skew % 64, guard);
    op_.input = input_->data();
    op_.output = output_->data();
    // Other ranks can write shared memory through their own mappings.
    input_is_safe_ = spec_.read_only && input_->MakeReadOnly() && !shared;
    return;
  }
  const uint64_t input_start = HasOutputBlocks(spec_.kind) ? out_.offsets[rank_] : 0;
  output_start_ = HasInputBlocks(spec_.kind) ? in_.offsets[rank_] : 0;
  input_contents_ = Shifted(input_contents_, input_start);
  input_.emplace(type, std::max(in_.total, out_.total), input_contents_, shared, spec_.skew, guard);
  op_.input = input_->at(input_start);
  op_.output = input_->at(output_start_);
  for (const Stretch& stretch : Shifted(output_contents_, output_start_)) {
    input_contents_.push_back(stretch);
  }
}

::testing::AssertionResult Exercise::Explain(const char* where,
                                             const ::testing::AssertionResult& result) const {
  if (result) return result;
  return ::testing::AssertionFailure()
         << "after " << Describe(spec_) << ", in the " << where << ": " << result.message();
}

void Exercise::Post(const Group& group) {
  std::vector<Op> ops{op_};
  if (spec_.kind == PLAIT_SEND) {
    ops.push_back(op_);
    ops[0].output = nullptr;
    ops[1].kind = PLAIT_RECV;
    ops[1].input = nullptr;
    ops[1].count = out_.total;
    ops[1].peer = spec_.any_source && Source() != rank_ ? PLAIT_ANY_SOURCE : Source();
  }
  requests_ = group.PostBatch(ops);
}

::testing::AssertionResult Exercise::AwaitReceive() const {
  plait_result result{sizeof(plait_result)};
  const plait_status status = plait_request_wait(requests_.back().get(), &result);
  if (status != PLAIT_ERROR_TRUNCATED) Check(status);
  const uint64_t sent = spec_.count * BytesOf(spec_.type);
  if (result.source == Source() && result.bytes == sent) return ::testing::AssertionSuccess();
  return ::testing::AssertionFailure()
         << "it reports " << result.bytes << " bytes from rank " << result.source << ", but rank "
         << Source() << " sent " << sent;
}

::testing::AssertionResult Exercise::Finish(const Group& group) {
  ::testing::AssertionResult input = ::testing::AssertionSuccess();
  try {
    if (requests_.empty() && (spec_.posted || spec_.kind == PLAIT_SEND)) Post(group);
    requests_.empty() ? group.Run(op_) : requests_.front().Wait();
    if (!input_is_safe_) {
      input = Explain(output_ ? "input" : "buffer", input_->Holds(input_contents_));
      input_was_written_ = output_ && !input;
    }
    if (spec_.reuse_input && output_) input_->Fill(std::byte{0xff});
    if (spec_.kind == PLAIT_SEND) {
      if (auto received = Explain("receive", AwaitReceive()); !received) return received;
    }
  } catch (const Error& error) {
    return ::testing::AssertionFailure() << Describe(spec_) << ": " << error.what();
  }
  if (!output_) return input;
  const auto output = Explain("output", output_->Holds(output_contents_));
  return output ? input : output;
}

::testing::AssertionResult Exercise::Verify() const {
  if (!output_) return Explain("buffer", input_->Holds(input_contents_));
  const auto output = Explain("output", output_->Holds(output_contents_));
  return output ? Explain("input", input_->Holds(input_contents_)) : output;
}

::testing::AssertionResult Exercise::OverwriteInputAndVerify() const {
  input_->Fill(std::byte{0xff});
  return Explain("output", output_->Holds(output_contents_));
}

std::string Exercise::OutputBytes() const {
  const uint64_t size = BytesOf(spec_.type);
  return (output_ ? *output_ : *input_).Read().substr(output_start_ * size, out_.total * size);
}

std::vector<std::span<std::byte>> Exercise::buffers() const {
  if (!output_) return {input_->span()};
  return {input_->span(), output_->span()};
}

::testing::AssertionResult Works(const Group& group, const Spec& spec) {
  return Exercise(group, spec).Finish(group);
}

Message::Message(plait_kind kind, int peer, uint64_t key, uint64_t bytes, bool shared)
    : kind_(kind),
      peer_(peer),
      pattern_(std::make_shared<Pattern>(
          PLAIT_BYTE, bytes,
          [&](uint64_t index) { return Expectation{Scramble(key ^ data_seed, index) >> 56}; })),
      buffer_(PLAIT_BYTE, bytes, {{0, kind == PLAIT_SEND ? bytes : 0, pattern_}}, shared) {}

Message Message::To(int self, int peer, uint64_t bytes, uint64_t salt, bool shared) {
  return {PLAIT_SEND, peer, Scramble(Scramble(self, peer), salt), bytes, shared};
}

Message Message::From(int self, int peer, uint64_t bytes, uint64_t salt, bool shared) {
  return {PLAIT_RECV, peer, Scramble(Scramble(peer, self), salt), bytes, shared};
}

Op Message::op(uint32_t tag) const {
  return Placed(kind_ == PLAIT_SEND ? Send(buffer_.data(), buffer_.count(), peer_, tag)
                                    : Recv(buffer_.data(), buffer_.count(), peer_, tag));
}

::testing::AssertionResult Message::Verify(uint64_t bytes) const {
  auto result = buffer_.Holds({{0, std::min(bytes, buffer_.count()), pattern_}});
  if (result) return result;
  return ::testing::AssertionFailure() << "in a message " << (kind_ == PLAIT_SEND ? "to" : "from")
                                       << " rank " << peer_ << ": " << result.message();
}

}  // namespace plait::conformance

#include "testing/mutants/job.h"

#include <algorithm>

namespace plait::mutants {
namespace {

// The input or the output of a job.
struct Side {
  int blocks() const { return base == nullptr ? 0 : shape == Shape::kOne ? 1 : job.group.size; }
  Bytes operator[](int block) const {
    const uint64_t count = counts != nullptr ? counts[block] : job.count;
    if (count == 0) return {};
    const uint64_t offset = counts != nullptr ? offsets[block] : block * count;
    return {base + offset * job.element_bytes, count * job.element_bytes};
  }
  Bytes OwnBlock() const { return (*this)[shape == Shape::kOne ? 0 : job.group.rank]; }

  Bytes Extent() const {
    Bytes extent;
    for (int index = 0; index < blocks(); ++index) {
      const Bytes block = (*this)[index];
      if (block.empty()) continue;
      if (extent.empty()) extent = block;
      extent = {std::min(extent.data(), block.data()),
                std::max(extent.data() + extent.size(), block.data() + block.size())};
    }
    return extent;
  }

  bool Packed() const {
    uint64_t packed = 0;
    for (int block = 0; counts != nullptr && block < blocks(); packed += counts[block++]) {
      if (counts[block] != 0 && offsets[block] != packed) return false;
    }
    return true;
  }

  uint64_t LongestCount() const {
    return counts != nullptr ? *std::max_element(counts, counts + job.group.size) : job.count;
  }

  Buffer Describe(const plait_shared_heap& heap) const {
    if (base == nullptr) return {};
    plait_heap_range range{sizeof(plait_heap_range)};
    return {true, heap.locate(base, 1, &range) != 0,
            reinterpret_cast<uintptr_t>(base) % kPageBytes};
  }

  const Job& job;
  Shape shape;
  std::byte* base;
  const uint64_t* counts;
  const uint64_t* offsets;
};

Side InputOf(const Job& job) {
  return {job, kKinds[job.kind].input, static_cast<std::byte*>(const_cast<void*>(job.input)),
          job.input_counts, job.input_offsets};
}

Side OutputOf(const Job& job) {
  return {job, kKinds[job.kind].output, static_cast<std::byte*>(job.output), job.output_counts,
          job.output_offsets};
}

template <typename Visitor>
void VisitWritten(const Job& job, Visitor visit) {
  const Side output = OutputOf(job);
  for (int index = 0; index < output.blocks(); ++index) {
    const bool own = output.shape == Shape::kOne || index == job.group.rank;
    const Bytes block = output[index].first(std::min(output[index].size(), job.received));
    if (!block.empty() && !(own && job.call.keeps_own_block())) visit(block);
  }
}

}  // namespace

Job::Job(const plait_task& task, GroupState& state) : plait_task(task), given(&task), group(state) {
  scratch = space.data();
}

Bytes Job::InputExtent() const { return InputOf(*this).Extent(); }

Bytes Job::OutputExtent() const { return OutputOf(*this).Extent(); }

std::vector<Bytes> Job::WrittenBlocks() const {
  std::vector<Bytes> blocks;
  VisitWritten(*this, [&](Bytes block) { blocks.push_back(block); });
  return blocks;
}

void Admit(Job& job, const plait_shared_heap& heap) {
  GroupState& group = job.group;
  const Side input = InputOf(job);
  const Side output = OutputOf(job);
  const Job* const previous = job.kind == PLAIT_RECV ? group.last_receive : nullptr;
  Call& call = job.call;
  call = {.kind = job.kind,
          .type = job.type,
          .reduction = job.reduction,
          .count = std::max(input.LongestCount(), output.LongestCount()),
          .ranks = group.size,
          .rank = group.rank,
          .root = job.peer,
          .input = input.Describe(heap),
          .output = output.Describe(heap),
          .scaled = job.scale != 1,
          .offsets = !input.Packed() || !output.Packed(),
          .queued = previous != nullptr && previous->peer == job.peer && previous->tag == job.tag &&
                    previous->channel == job.channel,
          .number = ++group.calls,
          .number_of_kind = ++group.calls_of_kind[job.kind],
          .pending = ++group.pending[job.kind],
          .group = group.number};
  call.in_place = call.input.used && call.output.used && !input.OwnBlock().empty() &&
                  input.OwnBlock().data() == output.OwnBlock().data();
  VisitWritten(job, [&](Bytes /*block*/) { ++call.written_blocks; });
}

}  // namespace plait::mutants

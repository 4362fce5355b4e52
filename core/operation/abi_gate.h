// Keeps a type, reduction or kind from a plugin that was built before the ABI had it. The core then
// builds the collective from sends and receives, and posts a send or receive as plain bytes.
#pragma once

#include <algorithm>
#include <bit>
#include <cstdint>
#include <span>

#include "core/operation/traits.h"
#include "plait/plugin.h"

namespace plait::core {

static_assert(
    std::ranges::all_of(kKinds, [](auto kind) { return kind.collective() || kind.abi_minor == 0; }),
    "the core cannot build this kind for older plugins; make Validate ask a capability");

class AbiGate {
 public:
  AbiGate() = default;
  explicit AbiGate(uint16_t abi_minor, std::span<const KindTraits> kinds = kKinds,
                   std::span<const TypeTraits> types = kTypes,
                   std::span<const ReductionTraits> reductions = kReductions)
      : kinds_(Newer(kinds, abi_minor)),
        types_(Newer(types, abi_minor)),
        reductions_(Newer(reductions, abi_minor)),
        hides_any_((kinds_ | types_ | reductions_) != 0) {}

  int hidden_rows() const {
    return std::popcount(kinds_) + std::popcount(types_) + std::popcount(reductions_);
  }
  bool Hides(const plait_task& task) const {
    return hides_any_ &&
           ((kinds_ >> task.kind | types_ >> task.type | reductions_ >> task.reduction) & 1) != 0;
  }
  // Rewrites a send or receive of a hidden type.
  void Translate(plait_task& task) const {
    if (!Hides(task)) return;
    task.count *= task.element_bytes;
    task.type = PLAIT_BYTE;
    task.element_bytes = 1;
  }

 private:
  // A bit for each row.
  template <typename Row>
  static uint64_t Newer(std::span<const Row> rows, uint16_t abi_minor) {
    uint64_t bits = 0;
    for (size_t i = 0; i < rows.size(); ++i) bits |= uint64_t{rows[i].abi_minor > abi_minor} << i;
    return bits;
  }

  uint64_t kinds_ = 0;
  uint64_t types_ = 0;
  uint64_t reductions_ = 0;
  bool hides_any_ = false;
};

}  // namespace plait::core

// Where each gradient lies.
#pragma once

#include <memory>
#include <span>
#include <vector>

#include "ddp/memory.h"
#include "plait/ddp.hpp"

namespace plait::ddp {

struct Layout {
  struct Slot {
    std::shared_ptr<void> data;
    std::optional<size_t> bucket;
  };

  struct Rules {
    uint64_t first_bytes;  // At which each type's first bucket closes.
    uint64_t bytes;        // Likewise for the rest.
    bool keeps_order;      // Within a bucket, even if that puts gradients off their cache lines.
  };

  // Buckets for the parameters in `order`, in the order that they fill up. They have no memory yet.
  static std::vector<Bucket> Plan(std::span<const Parameter> parameters,
                                  std::span<const size_t> order, const Rules& rules);
  // In one new allocation, whose contents are undefined.
  static Layout Make(std::span<const Parameter> parameters, std::vector<Bucket> plan,
                     const Memory& memory);

  bool Follows(std::span<const Bucket> plan) const;
  // Copies one bucket to an allocation of its own.
  void Relocate(size_t bucket, std::span<const Parameter> parameters, const Memory& memory,
                void* stream);

  std::vector<Bucket> buckets;
  std::vector<Slot> slots;  // By parameter.
  bool has_holes = false;   // Buckets have left the first allocation.

 private:
  void Seat(Bucket& bucket, std::span<const Parameter> parameters, std::shared_ptr<void> data);
};

}  // namespace plait::ddp

// Assigns each gradient a slot in a bucket.
#pragma once

#include <memory>
#include <span>
#include <vector>

#include "ddp/memory.h"
#include "plait/ddp.hpp"

namespace plait::ddp {

inline bool IsFloat(plait_type type) {
  return type == PLAIT_FLOAT16 || type == PLAIT_BFLOAT16 || type == PLAIT_FLOAT32 ||
         type == PLAIT_FLOAT64;
}

inline uint64_t BytesOf(const Parameter& parameter) {
  return parameter.count * plait_type_size(parameter.type);
}

struct Layout {
  struct Slot {
    std::shared_ptr<void> data;
    std::optional<size_t> bucket;
  };

  struct Rules {
    uint64_t first_bytes;  // The size at which each type's first bucket closes.
    uint64_t bytes;        // The size at which later buckets close.
    bool keeps_order;      // Within a bucket, even if that misaligns gradients.
  };

  // Buckets for the parameters in `order`, in the order that they fill up. They have no memory yet.
  static std::vector<Bucket> Plan(std::span<const Parameter> parameters,
                                  std::span<const size_t> order, const Rules& rules);
  // Puts the buckets in one new allocation, whose contents are undefined.
  static Layout Make(std::span<const Parameter> parameters, std::vector<Bucket> plan,
                     const Memory& memory);

  // Copies one bucket to an allocation of its own.
  void Relocate(size_t bucket, std::span<const Parameter> parameters, const Memory& memory,
                void* stream);

  std::vector<Bucket> buckets;
  std::vector<Slot> slots;  // By parameter.
  bool has_holes = false;   // A bucket has been relocated.

 private:
  void AssignSlots(Bucket& bucket, std::span<const Parameter> parameters,
                   std::shared_ptr<void> data);
};

}  // namespace plait::ddp

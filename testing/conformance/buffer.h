// Test buffers: guarded on both sides, and described by what each part should hold.
#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <span>
#include <string>
#include <vector>

#include <gtest/gtest.h>

#include "testing/conformance/pages.h"
#include "testing/conformance/reference.h"
#include "testing/conformance/spec.h"
#include "tools/support/accelerator.h"

namespace plait::conformance {

// Set once in each rank, if buffers are to be on a device.
inline const tools::Accelerator* accelerator = nullptr;

// Puts the operation on the device that the buffers are on, if any.
inline Op Placed(const Op& op) { return accelerator != nullptr ? accelerator->Place(op) : op; }

// Elements that repeat after a prime number of them, so that checking a gigabyte is quick while no
// plausible slip in an offset goes unseen.
class Pattern {
 public:
  static constexpr uint64_t kPeriod = 1021;

  // `length` bounds the indices that will be asked for, so a short pattern is cheap.
  template <typename Make>
  Pattern(plait_type type, uint64_t length, Make make) : type_(type) {
    elements_.reserve(std::min(length, kPeriod));
    for (uint64_t index = 0; index < std::min(length, kPeriod); ++index) Add(make(index));
    Repeat();
  }

  const Expectation& operator[](uint64_t index) const { return elements_[index % kPeriod]; }
  // The bytes of up to a period of elements, from `first`.
  const std::byte* From(uint64_t first) const { return &bytes_[first % kPeriod * BytesOf(type_)]; }

 private:
  void Add(const Expectation& element);
  void Repeat();

  plait_type type_;
  std::vector<Expectation> elements_;
  std::vector<std::byte> bytes_;
};

// `count` elements from `offset` in a buffer, which hold a pattern from its element `first`.
struct Stretch {
  uint64_t offset;
  uint64_t count;
  std::shared_ptr<const Pattern> pattern;
  uint64_t first = 0;
};

// Later stretches cover earlier ones. What none covers holds filler.
using Contents = std::vector<Stretch>;

// Allocated on the accelerator if there is one, and `shared` is then ignored.
class Buffer {
 public:
  // It lies `skew` bytes from the guard page before or after it or, with none, past a cache line.
  Buffer(plait_type type, uint64_t count, const Contents& contents, bool shared = false,
         int skew = 0, Guard guard = Guard::kNone);

  // Null if it is empty.
  std::byte* data() const { return count_ == 0 ? nullptr : start_; }
  std::byte* at(uint64_t index) const { return start_ + index * BytesOf(type_); }
  uint64_t count() const { return count_; }
  std::span<std::byte> span() const { return {data(), count_ * BytesOf(type_)}; }

  std::string Read() const;
  void Write(const void* bytes) const;
  void Fill(std::byte value) const;
  bool IsAll(std::byte value) const;
  // Write-protects the buffer until the next Fill. False, with no effect, if it has no guard pages.
  bool MakeReadOnly() const;

  ::testing::AssertionResult GuardsIntact() const;
  // Names the first wrong element, or the guard that was overwritten.
  ::testing::AssertionResult Holds(const Contents& contents) const;

 private:
  // These copy between the device and the host's copy, guard bytes included.
  void Fetch() const;
  void Store() const;
  std::byte* OnHost(uint64_t index) const { return host_start_ + index * BytesOf(type_); }
  void Paint(const Stretch& stretch) const;
  ::testing::AssertionResult Check(const Stretch& stretch) const;

  plait_type type_;
  uint64_t count_;
  std::shared_ptr<std::byte[]> storage_;
  std::shared_ptr<GuardedPages> pages_;  // In place of storage_.
  // Guard bytes.
  uint64_t before_;
  uint64_t after_;
  std::shared_ptr<std::byte[]> device_storage_;
  std::byte* host_start_;
  std::byte* start_;
};

}  // namespace plait::conformance

// One call, with its buffers and what they must hold afterwards.
#pragma once

#include <algorithm>
#include <array>
#include <optional>
#include <string>
#include <vector>

#include "plait/plait.hpp"
#include "testing/conformance/buffer.h"
#include "testing/conformance/data.h"
#include "testing/conformance/spec.h"

namespace plait::conformance {

class Exercise {
 public:
  Exercise(int rank, int size, const Spec& spec);
  Exercise(const Group& group, const Spec& spec) : Exercise(group.rank(), group.size(), spec) {}
  Exercise(const Exercise&) = delete;
  Exercise& operator=(const Exercise&) = delete;

  const Spec& spec() const { return spec_; }
  // Valid only for a collective.
  const Op& op() const { return op_; }
  void Post(const Group& group);
  // Waits for the call, or runs it if it was not posted, and then verifies it.
  ::testing::AssertionResult Finish(const Group& group);
  // Whether Finish found that the backend had written to the input.
  bool input_was_written() const { return input_was_written_; }
  // Checks the output, and that the input and the guards are as they were.
  ::testing::AssertionResult Verify() const;
  // First overwrites the input, which no peer may still be reading. Not for a call in place.
  ::testing::AssertionResult OverwriteInputAndVerify() const;
  std::string OutputBytes() const;
  std::vector<std::span<std::byte>> buffers() const;
  const Buffer& input() const { return *input_; }

 private:
  struct Blocks {
    std::vector<uint64_t> counts;
    std::vector<uint64_t> offsets;
    uint64_t total = 0;
  };

  uint64_t Count(int sender, int receiver) const;
  Blocks LayOut(int rank, bool input) const;
  // Where a block's data begins in its sender's pattern.
  uint64_t First(int receiver) const;
  // Of a send: the rank that this one receives from.
  int Source() const { return (rank_ + size_ - (spec_.root + 1) % size_) % size_; }
  ::testing::AssertionResult Explain(const char* where,
                                     const ::testing::AssertionResult& result) const;
  ::testing::AssertionResult AwaitReceive() const;
  void Expect();
  void Allocate();

  int rank_;
  int size_;
  Spec spec_;
  Blocks in_;
  Blocks out_;
  Contents input_contents_;
  Contents output_contents_;
  std::optional<Buffer> input_;
  std::optional<Buffer> output_;  // Nothing if it is in place.
  uint64_t output_start_ = 0;
  bool input_is_safe_ = false;  // The input is write-protected.
  bool input_was_written_ = false;
  Op op_;
  std::vector<Request> requests_;
};

// Runs the call and verifies it.
::testing::AssertionResult Works(const Group& group, const Spec& spec);

// A message whose bytes follow from who sent it to whom, and from `salt`.
class Message {
 public:
  static Message To(int self, int peer, uint64_t bytes, uint64_t salt = 0, bool shared = false);
  // With room for `bytes`.
  static Message From(int self, int peer, uint64_t bytes, uint64_t salt = 0, bool shared = false);

  Op op(uint32_t tag = 0) const;
  // That its first `bytes`, by default all, are the message's and the rest is untouched.
  ::testing::AssertionResult Verify(uint64_t bytes = UINT64_MAX) const;
  const Buffer& buffer() const { return buffer_; }

 private:
  Message(plait_kind kind, int peer, uint64_t key, uint64_t bytes, bool shared);

  plait_kind kind_;
  int peer_;
  std::shared_ptr<const Pattern> pattern_;
  Buffer buffer_;
};

// A buffer of given values.
template <typename T>
class Values {
 public:
  explicit Values(const std::vector<T>& values)
      : buffer_(PLAIT_BYTE, values.size() * sizeof(T), {}) {
    buffer_.Write(values.data());
  }

  T* data() const { return reinterpret_cast<T*>(buffer_.data()); }
  std::vector<T> Read() const {
    std::vector<T> values(buffer_.count() / sizeof(T));
    buffer_.Read().copy(reinterpret_cast<char*>(values.data()), buffer_.count());
    return values;
  }

 private:
  Buffer buffer_;
};

inline void WaitAll(std::vector<Request> requests) {
  for (Request& request : requests) request.Wait();
}

// Every member sends to the next and receives from the one before, in one batch.
inline ::testing::AssertionResult PassesAround(const Group& group, uint64_t bytes,
                                               uint64_t salt = 0) {
  const int self = group.rank();
  const Message out = Message::To(self, (self + 1) % group.size(), bytes, salt);
  const Message in = Message::From(self, (self + group.size() - 1) % group.size(), bytes, salt);
  WaitAll(group.PostBatch(std::array{out.op(), in.op()}));
  return in.Verify();
}

}  // namespace plait::conformance

// The reducer's collectives on anything but buckets.
#pragma once

#include <span>
#include <vector>

#include "ddp/communicator.h"
#include "plait/ddp.hpp"

namespace plait::ddp {

// Compares the ranks' models. Throws on every rank alike, and names the first difference or the bad
// parameter. Returns a random identity that all ranks share.
uint64_t Verify(Communicator& comm, std::span<const Parameter> parameters, uint64_t bucket_bytes,
                bool blocks);

// As Verify, but throws only on the ranks that differ from `root`.
uint64_t VerifyAgainst(Communicator& comm, int32_t root, std::span<const Parameter> parameters,
                       uint64_t bucket_bytes);

// Broadcasts large tensors in place, and small ones packed together.
class CoalescedBroadcast {
 public:
  void Run(Communicator& comm, std::span<const std::span<std::byte>> tensors, int32_t root,
           void* stream);

 private:
  ScratchBuffer packed_;
};

// Allgathers the rows of one sparse gradient.
class GatheredRows {
 public:
  void Run(Communicator& comm, const Parameter& parameter, const Rows& own, void* stream);
  Rows rows() const { return rows_; }

 private:
  std::vector<uint64_t> counts_;
  Rows rows_;
  ScratchBuffer indices_;
  ScratchBuffer values_;
};

}  // namespace plait::ddp

// A collective that is too large for the cells. This chooses its route, cuts it into pieces and
// stripes (see stripe.h), and gives each stripe a thread if the rank has some to spare.
#pragma once

#include <span>
#include <vector>

#include "plugins/shm/stripe.h"

namespace plait::shm {

class Large {
 public:
  struct Settings {
    uint64_t chunk_bytes;
    uint32_t threads;  // 0 for as many as fit.
    CopyPolicy copy;
  };

  Large(Segment& segment, const Tree& tree, PeerMemory& peers, const Reduction& reduction,
        const Settings& settings);
  Large(const Large&) = delete;
  Large& operator=(const Large&) = delete;

  // Starts the group's collective `number`, and fills in what the other ranks must know of it.
  void Offer(const Plan& plan, uint64_t number, Cell::Buffers& buffers);
  // For while they have not all come. Returns whether anything happened, as Advance does.
  bool FillEarly();
  // `terms` are all ranks' together.
  void Begin(const Cell::Terms& terms);
  bool Advance();
  bool finished() const;
  // A rank that aborted while its input was being read, or -1.
  int aborted_peer() const;
  void Unmap();

 private:
  std::span<Stripe> used() { return std::span(stripes_).first(used_); }
  std::span<const Stripe> used() const { return std::span(stripes_).first(used_); }
  void LocateBuffers(Cell::Buffers& buffers) const;
  uint32_t StripesWanted(uint64_t longest_block) const;
  void Divide(const Cell::Terms& terms);
  void MapBuffers();
  [[gnu::noinline]] bool AdvanceInParallel();

  Segment& segment_;
  PeerMemory& peers_;
  const Settings settings_;
  LargeCall call_;
  std::vector<Stripe> stripes_;
  size_t used_ = 1;
  uint32_t threads_ = 1;  // That are advancing the stripes just now.
  bool fills_early_ = false;
};

}  // namespace plait::shm

// The exchanges by which the members of a new group set it up, over the control mesh. Each throws
// once the group cannot be created, with the same cause on every rank.
#pragma once

#include <cstdint>
#include <functional>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "core/membership/membership.h"
#include "core/os/clock.h"

namespace plait::core {

struct Deadline {
  static Deadline In(uint64_t ms) { return {After(ms), ms}; }
  Deadline Plus(Clock::duration more) const { return {at == kNever ? at : at + more, timeout_ms}; }

  Time at;
  uint64_t timeout_ms;
};

class Bootstrap {
 public:
  // Creating a subgroup also fails if one of its members has turned to shrinking `parent`.
  Bootstrap(Membership& membership, Deadline deadline, const Membership* parent = nullptr);

  Membership& membership() const { return membership_; }
  int rank() const { return membership_.rank(); }
  int size() const { return membership_.size(); }
  std::span<const int> all_ranks() const { return all_ranks_; }

  // Only `ranks` call this, and each gets their blobs in that order.
  std::vector<std::string> Allgather(std::span<const int> ranks, std::string blob);
  std::vector<std::string> Allgather(const std::string& blob) {
    return Allgather(all_ranks_, blob);
  }
  // Throws if the deadline has passed, or another member has failed.
  void Check();
  // Each member ends with one of these. Finish is a barrier, and Abort fails all the others.
  void Finish();
  void Abort(const Error& error);

 private:
  std::optional<Cause> FindFailure() const PLAIT_REQUIRES(membership_.mutex());
  // Calls `done` with the mesh locked.
  void Await(const std::function<bool()>& done);

  Membership& membership_;
  Deadline deadline_;
  const Membership* parent_;
  std::vector<int> all_ranks_;
};

}  // namespace plait::core

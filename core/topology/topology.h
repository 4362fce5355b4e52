// Which of a group's ranks share a host. shm finds what lies within one.
#pragma once

#include <algorithm>
#include <cassert>
#include <map>
#include <span>
#include <vector>

namespace plait::core {

class Topology {
 public:
  // Ranks with equal `labels` share a host. Hosts are numbered by their first rank.
  Topology(std::span<const int> labels, int rank) : rank_(rank) {
    assert(rank >= 0 && rank < std::ssize(labels));
    std::map<int, int> numbers;
    for (const int label : labels) {
      const int host = numbers.emplace(label, count()).first->second;
      if (host == count()) members_.emplace_back();
      members_[host].push_back(static_cast<int>(places_.size()));
      places_.push_back({host, size(host) - 1});
    }
    const auto [least, most] = std::ranges::minmax_element(members_, {}, &std::vector<int>::size);
    smallest_ = static_cast<int>(least->size());
    largest_ = static_cast<int>(most->size());
  }

  int count() const { return static_cast<int>(members_.size()); }
  std::span<const int> members(int host) const { return members_[host]; }
  int size(int host) const { return static_cast<int>(members_[host].size()); }
  int smallest() const { return smallest_; }
  int largest() const { return largest_; }
  int HostOf(int rank) const { return places_[rank].host; }
  int LocalRankOf(int rank) const { return places_[rank].local_rank; }

  int own() const { return HostOf(rank_); }
  int local_rank() const { return LocalRankOf(rank_); }
  int local_size() const { return size(own()); }

 private:
  struct Place {
    int host;
    int local_rank;
  };

  int rank_;
  std::vector<std::vector<int>> members_;
  std::vector<Place> places_;
  int smallest_;
  int largest_;
};

}  // namespace plait::core

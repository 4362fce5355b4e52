// Which of a group's ranks share a host, a NUMA node, or a level-3 cache.
#pragma once

#include <algorithm>
#include <cassert>
#include <cstdint>
#include <map>
#include <span>
#include <tuple>
#include <utility>
#include <vector>

namespace plait::core {

// Where a rank runs within its host. Each number is -1 if it is unknown, or the rank may run on
// several.
struct Locality {
  int numa_node = -1;
  int l3_cache = -1;
};

class Topology {
 public:
  enum class Level : uint8_t { kHost, kNumaNode, kL3Cache };

  // Ranks with equal `labels` share a host. Hosts are numbered by their first rank.
  Topology(std::span<const int> labels, int rank, std::vector<Locality> localities = {})
      : rank_(rank), localities_(std::move(localities)) {
    assert(rank >= 0 && rank < std::ssize(labels));
    localities_.resize(labels.size());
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

  // The ranks of each host, node or cache, ordered by their first rank. Each list lies within one
  // list of the level above, so a cache that spans nodes counts as several. Ranks with a -1 go
  // together.
  std::vector<std::vector<int>> RankLists(Level level) const {
    std::vector<std::vector<int>> lists;
    std::map<std::tuple<int, int, int>, size_t> positions;
    for (int rank = 0; const auto [node, cache] : localities_) {
      const std::tuple key(HostOf(rank), level == Level::kHost ? 0 : node,
                           level == Level::kL3Cache ? cache : 0);
      const auto [position, added] = positions.emplace(key, lists.size());
      (added ? lists.emplace_back() : lists[position->second]).push_back(rank++);
    }
    return lists;
  }

  // The rest are about hosts.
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
  std::vector<Locality> localities_;
  std::vector<std::vector<int>> members_;
  std::vector<Place> places_;
  int smallest_;
  int largest_;
};

}  // namespace plait::core

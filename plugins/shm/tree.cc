#include "plugins/shm/tree.h"

#include <algorithm>
#include <array>
#include <map>
#include <numeric>

namespace plait::shm {
namespace {

constexpr std::array kLevels{&Locality::package, &Locality::numa_node, &Locality::l3_cache};

}  // namespace

Tree::Tree(std::span<const Locality> localities) {
  std::vector<int> ranks(localities.size());
  std::iota(ranks.begin(), ranks.end(), 0);
  nodes_.reserve(ranks.size());  // So that pointers to them last.
  if (const Child top = Build(localities, ranks, 0); top.node == nullptr) {
    nodes_.push_back({.children = {top}});
  }
  std::vector<int> held(ranks.size());
  Number(nodes_.back(), held);
  most_held_ = std::ranges::max(held);
}

// NOLINTNEXTLINE(misc-no-recursion): once for each level.
Tree::Child Tree::Build(std::span<const Locality> localities, const std::vector<int>& ranks,
                        size_t level) {
  std::vector<Child> children;
  // Within a NUMA node, a second trip costs a few ranks more than the caches would save them.
  const bool are_few = level == kLevels.size() - 1 && ranks.size() <= kMaxChildren;
  if (level == kLevels.size() || are_few) {
    for (const int rank : ranks) children.push_back({nullptr, rank});
    return Join(std::move(children));
  }
  // In the order of their first ranks, so that the machine's own numbering has no effect.
  std::vector<std::vector<int>> lists;
  std::map<int, size_t> list_of;
  for (const int rank : ranks) {
    const auto [entry, added] = list_of.emplace(localities[rank].*kLevels[level], lists.size());
    (added ? lists.emplace_back() : lists[entry->second]).push_back(rank);
  }
  children.reserve(lists.size());
  for (const std::vector<int>& list : lists) children.push_back(Build(localities, list, level + 1));
  return Join(std::move(children));
}

Tree::Child Tree::Join(std::vector<Child> children) {
  while (children.size() > 1) {
    const ptrdiff_t count = std::ssize(children);
    const ptrdiff_t parts = (count + kMaxChildren - 1) / kMaxChildren;
    std::vector<Child> joined;
    for (ptrdiff_t part = 0; part < parts; ++part) {
      nodes_.push_back({.children = {children.begin() + part * count / parts,
                                     children.begin() + (part + 1) * count / parts}});
      joined.push_back({&nodes_.back(), -1});
    }
    children = std::move(joined);
  }
  return children.front();
}

// NOLINTNEXTLINE(misc-no-recursion): at most kMaxDepth deep.
void Tree::Number(Node& node, std::vector<int>& held) {
  const size_t first = order_.size();
  for (size_t index = 0; Child& child : node.children) {
    const size_t start = order_.size();
    if (child.node == nullptr) {
      order_.push_back(child.rank);
    } else {
      Node& below = nodes_[child.node - nodes_.data()];
      below.parent = &node;
      below.depth = node.depth + 1;
      Number(below, held);
      child.rank = below.relay;
    }
    // A rank is the first under the second child of one node at most.
    if (index++ == 1 && node.parent != nullptr) node.relay = order_[start];
  }
  const size_t members = order_.size() - first;
  for (size_t member = 0; member < members; ++member) {
    const int rank = order_[first + member];
    const auto begin = static_cast<int>(member * held.size() / members);
    const auto end = static_cast<int>((member + 1) * held.size() / members);
    node.shares.push_back({rank, begin, end, held[rank]});
    held[rank] += end - begin;
  }
  most_children_ = std::max(most_children_, static_cast<int>(node.children.size()));
}

std::vector<Tree::Step> Tree::PathOf(int rank) const {
  std::vector<Step> path;
  for (const Node& node : nodes_) {
    const auto share = std::ranges::find(node.shares, rank, &Share::rank);
    if (share != node.shares.end()) path.push_back({&node, *share});
  }
  return path;
}

const Tree::Node* Tree::RelayedBy(int rank) const {
  const auto node = std::ranges::find(nodes_, rank, &Node::relay);
  return node != nodes_.end() ? &*node : nullptr;
}

// NOLINTNEXTLINE(misc-no-recursion): likewise.
std::string Tree::Describe(const Node& node) {
  std::string text;
  for (const Child& child : node.children) {
    text += text.empty() ? "(" : " ";
    text += child.node != nullptr ? Describe(*child.node) : std::to_string(child.rank);
  }
  return text + ")";
}

}  // namespace plait::shm

// A tree over the ranks that follows the machine: level-3 caches within NUMA nodes within packages,
// split further so that no node has more than eight children. Every rank builds the same one.
//
// It is also the order of every reduction: a node combines its children from left to right. A tree
// of one node is flat, and then the order is the ranks' own.
#pragma once

#include <span>
#include <string>
#include <vector>

namespace plait::shm {

// Where a rank runs. Each number is -1 if it is unknown, or the rank may run on several.
struct Locality {
  int package = -1;
  int numa_node = -1;
  int l3_cache = -1;
};

class Tree {
 public:
  static constexpr int kMaxChildren = 8;
  // 256 ranks take three splits, at each of the machine's four levels.
  static constexpr int kMaxDepth = 12;

  struct Node;
  struct Child {
    const Node* node;  // Null for a leaf.
    int rank;          // The leaf, or the node's relay.
  };
  // A piece of a large reduction has a chunk for each place in `order()`. The ranks under a node
  // divide all the places among them, and each works on the node's result for its share.
  struct Share {
    int rank;
    int begin;
    int end;
    int held_below;  // How many places the rank has at the nodes under this one.
  };
  struct Node {
    const Share& ShareWith(int place) const {
      return shares[((place + 1) * shares.size() - 1) / shares.back().end];
    }

    const Node* parent = nullptr;
    int depth = 0;
    // The rank that publishes this node's part of a small call. No rank relays for two nodes.
    int relay = -1;
    std::vector<Child> children;
    std::vector<Share> shares;  // One for each rank under it.
  };
  // One of the nodes above a rank, and the rank's share there.
  struct Step {
    const Node* node;
    Share share;
  };

  explicit Tree(std::span<const Locality> localities);
  Tree(const Tree&) = delete;
  Tree& operator=(const Tree&) = delete;

  bool flat() const { return nodes_.size() == 1; }
  const Node& root() const { return nodes_.back(); }
  std::span<const int> order() const { return order_; }  // The leaves, from left to right.
  int most_children() const { return most_children_; }
  int most_held() const { return most_held_; }  // By one rank, at all of its nodes.

  // From the rank's parent up to the root.
  std::vector<Step> PathOf(int rank) const;
  // Null if the rank relays for none.
  const Node* RelayedBy(int rank) const;
  // As "((0 1) (2 3))".
  std::string Describe() const { return Describe(root()); }

 private:
  Child Build(std::span<const Locality> localities, const std::vector<int>& ranks, size_t level);
  Child Join(std::vector<Child> children);
  void Number(Node& node, std::vector<int>& held);
  static std::string Describe(const Node& node);

  std::vector<Node> nodes_;  // Children before their parents.
  std::vector<int> order_;
  int most_children_ = 0;
  int most_held_ = 0;
};

}  // namespace plait::shm

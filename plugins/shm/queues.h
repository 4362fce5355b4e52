// Intrusive containers, so that holding a transfer allocates nothing. A node has the fields `next`,
// `previous` and `key`, and is in one container at a time.
#pragma once

#include <bit>
#include <cstdint>
#include <new>
#include <utility>
#include <vector>

namespace plait::shm {

// First in, first out.
template <typename Node>
class Queue {
 public:
  bool empty() const { return first_ == nullptr; }
  Node& front() const { return *first_; }

  void Push(Node& node) {
    node.next = nullptr;
    node.previous = std::exchange(last_, &node);
    (node.previous != nullptr ? node.previous->next : first_) = &node;
  }
  Node& Remove(Node& node) {
    (node.previous != nullptr ? node.previous->next : first_) = node.next;
    (node.next != nullptr ? node.next->previous : last_) = node.previous;
    return node;
  }
  Node& Pop() { return Remove(*first_); }
  Node* Find(uint64_t key) const {
    Node* node = first_;
    while (node != nullptr && node->key != key) node = node->next;
    return node;
  }

 private:
  Node* first_ = nullptr;
  Node* last_ = nullptr;
};

// A hash table in which the nodes of one key are first in, first out. A few nodes need no buckets.
template <typename Node>
class KeyedQueue {
 public:
  bool empty() const { return size_ == 0; }
  // The oldest with this key, or null.
  Node* Find(uint64_t key) { return empty() ? nullptr : BucketOf(key).Find(key); }

  void Push(Node& node) {
    if (++size_ > kFew + buckets_.size()) [[unlikely]] {
      Grow();
    }
    BucketOf(node.key).Push(node);
  }
  Node& Remove(Node& node) {
    --size_;
    return BucketOf(node.key).Remove(node);
  }
  Queue<Node> TakeAll() {
    Queue<Node> all = std::exchange(few_, {});
    for (Queue<Node>& bucket : buckets_) {
      while (!bucket.empty()) all.Push(bucket.Pop());
    }
    size_ = 0;
    return all;
  }

 private:
  static constexpr size_t kFew = 8;
  static constexpr uint64_t kGoldenRatio = 0x9e3779b97f4a7c15;

  Queue<Node>& BucketOf(uint64_t key) {
    if (buckets_.empty()) return few_;
    return buckets_[key * kGoldenRatio >> (64 - std::countr_zero(buckets_.size()))];
  }

  [[gnu::noinline]] void Grow() {
    const size_t size = size_;
    std::vector<Queue<Node>> larger;
    try {
      larger.resize(2 * std::bit_ceil(size));
    } catch (const std::bad_alloc&) {
      return;  // Longer chains still work.
    }
    Queue<Node> all = TakeAll();
    buckets_ = std::move(larger);
    size_ = size;
    while (!all.empty()) {
      Node& node = all.Pop();
      BucketOf(node.key).Push(node);
    }
  }

  Queue<Node> few_;
  std::vector<Queue<Node>> buckets_;
  size_t size_ = 0;
};

}  // namespace plait::shm

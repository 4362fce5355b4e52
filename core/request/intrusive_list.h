// A doubly linked list whose links are in its elements, so that no operation on it can fail.
#pragma once

namespace plait::core {

// A base class of the elements. `Tag` lets one element be in several lists.
template <typename Tag>
struct ListNode {
  ListNode* previous;
  ListNode* next;
};

template <typename T, typename Tag>
class IntrusiveList {
 public:
  IntrusiveList() = default;
  IntrusiveList(const IntrusiveList&) = delete;
  IntrusiveList& operator=(const IntrusiveList&) = delete;

  bool empty() const { return head_.next == &head_; }
  // These four give null at the ends.
  T* front() const { return Element(head_.next); }
  T* back() const { return Element(head_.previous); }
  T* After(const ListNode<Tag>& node) const { return Element(node.next); }
  T* Before(const ListNode<Tag>& node) const { return Element(node.previous); }

  void PushBack(ListNode<Tag>& node) {
    node = {head_.previous, &head_};
    head_.previous->next = &node;
    head_.previous = &node;
  }
  static void Remove(const ListNode<Tag>& node) {
    node.previous->next = node.next;
    node.next->previous = node.previous;
  }

 private:
  T* Element(ListNode<Tag>* node) const { return node != &head_ ? static_cast<T*>(node) : nullptr; }

  ListNode<Tag> head_{&head_, &head_};
};

}  // namespace plait::core

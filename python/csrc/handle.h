// A group that any thread may close while others use it.
#pragma once

#include <memory>
#include <utility>

#include "python/csrc/interpreter.h"

namespace plait::python {

class Handle {
 public:
  // Marks a group as being made from this one. That borrows this one for long, so Close aborts it.
  class MakingChild {
   public:
    explicit MakingChild(Handle& parent) : count_(parent.making_children_) { ++count_; }
    MakingChild(const MakingChild&) = delete;
    ~MakingChild() { --count_; }

   private:
    int& count_;
  };

  explicit Handle(Group group)
      : rank_(group.rank()),
        size_(group.size()),
        group_(std::make_shared<Group>(std::move(group))) {}
  Handle(Handle&&) = default;
  ~Handle() { Release(); }

  // Destroying a group can take seconds, so drop this without the GIL.
  std::shared_ptr<const Group> Borrow() const {
    if (!group_) Fail("the group is closed");
    return group_;
  }

  // Calls `body` with the group, and without the GIL.
  template <typename Body>
  auto Use(Body body) const {
    std::shared_ptr<const Group> borrowed = Borrow();
    const GilReleased released;
    const std::shared_ptr<const Group> group = std::move(borrowed);
    return body(*group);
  }

  // The last borrower destroys the group.
  void Close() {
    if (making_children_ > 0) TryAbort("it closed the group while making another");
    Release();
  }

  // For a call that gives up. It does nothing once the group is closed, or in a forked child.
  void TryAbort(const char* reason) const {
    if (group_) Use([&](const Group& group) { plait_group_abort(group.get(), reason); });
  }

  // Has the core refuse a collective. That uses up its number, so that this rank's next one cannot
  // pair with the one that it skipped.
  void SkipCollective() const {
    if (group_) Use([](const Group& group) { plait_group_run(group.get(), nullptr, nullptr); });
  }

  bool closed() const { return group_ == nullptr; }
  int rank() const { return rank_; }
  int size() const { return size_; }

 private:
  void Release() {
    if (!group_) return;
    std::shared_ptr<const Group> group = std::move(group_);
    const GilReleased released;
    group.reset();
  }

  int rank_;
  int size_;
  int making_children_ = 0;
  std::shared_ptr<const Group> group_;
};

}  // namespace plait::python

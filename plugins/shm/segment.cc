#include "plugins/shm/segment.h"

#include <bit>
#include <utility>

namespace plait::shm {

Segment::Segment(int rank, const Layout& layout, Attachment& attachment)
    : rank_(rank),
      size_(static_cast<int>(attachment.contacts.size())),
      layout_(layout),
      memory_(std::move(attachment.segment)),
      doorbell_(std::move(attachment.doorbell)) {}

void Segment::WakeSleepers() {
  marked_[rank_ / 64] &= ~(uint64_t{1} << (rank_ % 64));
  for (int word = 0; word * 64 < size_; ++word) {
    Atomic<uint64_t>& bits = sleepers().bits[word];
    uint64_t asleep = bits.load(std::memory_order_relaxed) & marked_[word];
    if (asleep == 0) continue;
    for (asleep &= bits.fetch_and(~asleep); asleep != 0; asleep &= asleep - 1) {
      doorbell_.Ring(word * 64 + std::countr_zero(asleep));
    }
  }
}

bool Segment::Armed() const {
  // First. Otherwise a writer could clear the bit and ring in between, and the ring would be lost.
  doorbell_.Clear();
  return (sleepers().bits[rank_ / 64].load() >> (rank_ % 64) & 1) != 0;
}

void Segment::Arm() {
  sleepers().bits[rank_ / 64].fetch_or(uint64_t{1} << (rank_ % 64));
  Fence(std::memory_order_seq_cst);
}

}  // namespace plait::shm

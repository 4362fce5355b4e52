// The two ends of a FIFO: a queue of records, with a ring beside it for longer payloads.
#pragma once

#include "plugins/shm/copy.h"
#include "plugins/shm/layout.h"

namespace plait::shm {

// Both ends place payloads in the same way: on cache lines, and never across the ring's end.
class FifoEnd {
 public:
  FifoEnd(Fifo& fifo, const Layout& layout) : fifo_(&fifo), ring_bytes_(layout.ring_bytes) {}

  // What a message counts against its sender's credit until it is matched.
  static uint64_t Cost(uint64_t bytes) { return bytes + kLine; }

 protected:
  Record& record() const { return fifo_->records[records_ % Fifo::kRecords]; }
  // The ring's position after a payload of this length.
  uint64_t PositionAfter(uint64_t bytes) const {
    if (bytes <= Record::kCapacity) return position_;
    const uint64_t to_end = ring_bytes_ - (position_ & (ring_bytes_ - 1));
    return position_ + (bytes > to_end ? to_end : 0) + RoundUp(bytes, 64);
  }
  std::byte* Payload(uint64_t bytes) const {
    if (bytes <= Record::kCapacity) return record().payload.data();
    const uint64_t start = PositionAfter(bytes) - RoundUp(bytes, 64);
    return reinterpret_cast<std::byte*>(fifo_ + 1) + (start & (ring_bytes_ - 1));
  }

  Fifo* fifo_;
  uint64_t ring_bytes_;
  uint32_t records_ = 0;
  uint64_t position_ = 0;
  uint64_t credit_ = 0;
};

class FifoWriter : public FifoEnd {
 public:
  FifoWriter(Fifo& fifo, const Layout& layout)
      : FifoEnd(fifo, layout), credit_limit_(layout.credit_bytes) {}

  using FifoEnd::Payload;

  // The next record, if there is room for it and its payload.
  Record* Reserve(uint64_t payload_bytes = 0) {
    const auto fits = [&] {
      return records_ - records_read_ < Fifo::kRecords &&
             PositionAfter(payload_bytes) - ring_read_ <= ring_bytes_;
    };
    if (!fits()) Refresh();
    return fits() ? &record() : nullptr;
  }
  void PrefetchNext() const { PrefetchPairForWrite(&record()); }
  void Commit(uint64_t payload_bytes = 0) {
    Record& written = record();
    position_ = PositionAfter(payload_bytes);
    written.sequence.store(++records_, std::memory_order_release);
  }

  bool HasCredit(uint64_t bytes) {
    const auto has = [&] { return credit_ + Cost(bytes) - credit_returned_ <= credit_limit_; };
    if (!has()) Refresh();
    return has();
  }
  void SpendCredit(uint64_t bytes) { credit_ += Cost(bytes); }
  // Comes before the caller gets its buffers back. Pairs with WriterAborted.
  void MarkAborted() {
    fifo_->aborted.store(1, std::memory_order_relaxed);
    Fence(std::memory_order_seq_cst);
  }

 private:
  // Called only when the cached values leave no room, since it takes a line from the reader's core.
  void Refresh() {
    records_read_ = fifo_->records_read.load(std::memory_order_acquire);
    ring_read_ = fifo_->ring_read.load(std::memory_order_acquire);
    credit_returned_ = fifo_->credit_returned.load(std::memory_order_relaxed);
  }

  uint64_t credit_limit_;
  uint32_t records_read_ = 0;
  uint64_t ring_read_ = 0;
  uint64_t credit_returned_ = 0;
};

class FifoReader : public FifoEnd {
 public:
  using FifoEnd::FifoEnd;
  using FifoEnd::Payload;

  const Record* Peek() const {
    const Record& next = record();
    __builtin_prefetch(reinterpret_cast<const std::byte*>(&next) + 64);
    return next.sequence.load(std::memory_order_acquire) == records_ + 1 ? &next : nullptr;
  }
  void Pop(uint64_t payload_bytes) {
    position_ = PositionAfter(payload_bytes);
    fifo_->ring_read.store(position_, std::memory_order_release);
    fifo_->records_read.store(++records_, std::memory_order_release);
  }

  void ReturnCredit(uint64_t bytes) {
    fifo_->credit_returned.store(credit_ += Cost(bytes), std::memory_order_relaxed);
  }
  // Asked after reading from the sender's memory. If true, what was read may have been overwritten.
  bool WriterAborted() const {
    Fence(std::memory_order_acquire);
    return fifo_->aborted.load(std::memory_order_relaxed) != 0;
  }
};

}  // namespace plait::shm

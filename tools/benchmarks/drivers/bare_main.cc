// Allreduce as a bare loop over one shared mapping, to show what the machine allows. It has no API,
// checks, deadlines or sleep. tools/race runs it under `plait run --pin`; Plait only starts it.
#include <algorithm>
#include <atomic>
#include <cstdio>
#include <cstring>
#include <vector>

#include "plait/plait.hpp"
#include "tools/plait/bench/benchmark.h"
#include "tools/plait/bench/distance.h"

#if defined(__x86_64__)
#define WIDEST_VECTORS __attribute__((target_clones("avx512f", "avx2", "default")))
#else
#define WIDEST_VECTORS
#endif

namespace {

constexpr uint64_t kLineFloats = 16;
constexpr uint64_t kOneTripFloats = 256;
constexpr uint64_t kStagingFloats = 32 << 10;

WIDEST_VECTORS void Add(float* __restrict sum, const float* __restrict other, uint64_t count) {
  for (uint64_t i = 0; i < count; ++i) sum[i] += other[i];
}

WIDEST_VECTORS void AddToBoth(float* __restrict sum, float* __restrict other, uint64_t count) {
  for (uint64_t i = 0; i < count; ++i) sum[i] = other[i] = sum[i] + other[i];
}

// What one rank publishes. Calls alternate between two messages, so none needs an acknowledgment.
struct alignas(4096) Mailbox {
  struct alignas(128) Message {
    std::atomic<uint32_t> step;
    float data[kOneTripFloats];
  };

  alignas(128) std::atomic<uint32_t> step;
  Message messages[2];
  alignas(4096) float staging[kStagingFloats];
};

class BareLoop final : public plait::bench::Library {
 public:
  BareLoop(plait::Group group, bool shared)
      : Library(group.rank(), group.size()),
        group_(std::move(group)),
        shared_(shared),
        mailboxes_(std::static_pointer_cast<Mailbox[]>(
            plait::bench::MapOnAllRanks(*this, size() * sizeof(Mailbox)))) {}

  std::shared_ptr<float[]> Allocate(uint64_t count) override {
    if (!shared_) return Library::Allocate(count);
    stride_ = (count / 1024 + 1) * 1024;
    const auto all = plait::bench::MapOnAllRanks(*this, size() * stride_ * sizeof(float));
    return {all, static_cast<float*>(all.get()) + rank() * stride_};
  }

  void Run(plait_kind kind, const float* /*in*/, float* data, uint64_t count,
           int /*peer*/) override {
    if (kind != PLAIT_ALLREDUCE) return Barrier();
    if (count * (size() - 1) <= kOneTripFloats) return InOneTrip(data, count);
    if (shared_) return InPlace(data, count);
    for (uint64_t at = 0; at < count; at += kStagingFloats) {
      Staged(data + at, std::min(kStagingFloats, count - at));
    }
  }

  double Max(double value) override {
    group_.Run(plait::Allreduce(&value, &value, 1, PLAIT_MAX));
    return value;
  }

 private:
  int Peer(int offset) const { return (rank() + offset) % size(); }

  void Barrier() {
    mailboxes_[rank()].step.store(++barriers_, std::memory_order_release);
    for (int i = 1; i < size(); ++i) {
      while (mailboxes_[Peer(i)].step.load(std::memory_order_acquire) < barriers_) {
      }
    }
  }

  // Every rank sums all of the data.
  void InOneTrip(float* data, uint64_t count) {
    Mailbox::Message& own = mailboxes_[rank()].messages[++messages_ % 2];
    std::memcpy(own.data, data, count * sizeof(float));
    own.step.store(messages_, std::memory_order_release);
    for (int i = 1; i < size(); ++i) {
      const Mailbox::Message& theirs = mailboxes_[Peer(i)].messages[messages_ % 2];
      while (theirs.step.load(std::memory_order_acquire) != messages_) {
        __builtin_prefetch(theirs.data + kLineFloats - 1);
      }
      Add(data, theirs.data, count);
    }
  }

  // This rank's share of `count` elements, in whole lines.
  std::pair<uint64_t, uint64_t> Share(uint64_t count) const {
    const uint64_t each = (count + size() * kLineFloats - 1) / (size() * kLineFloats) * kLineFloats;
    return {std::min(count, rank() * each), std::min(count, (rank() + 1) * each)};
  }

  // Sums this rank's share of every rank's array, and writes it back to them all.
  template <typename ArrayOf>
  void ReduceShare(float* data, uint64_t count, ArrayOf array_of) {
    constexpr uint64_t kPieceFloats = 2048;  // Stays in the level-1 cache between the passes.
    const auto [begin, end] = Share(count);
    Barrier();
    for (uint64_t at = begin; at < end; at += kPieceFloats) {
      const uint64_t piece = std::min(kPieceFloats, end - at);
      for (int i = 2; i < size(); ++i) Add(data + at, array_of(Peer(i)) + at, piece);
      AddToBoth(data + at, array_of(Peer(1)) + at, piece);
      for (int i = 2; i < size(); ++i) std::copy_n(data + at, piece, array_of(Peer(i)) + at);
    }
    Barrier();
  }

  void InPlace(float* data, uint64_t count) {
    float* const first = data - rank() * stride_;
    ReduceShare(data, count, [&](int peer) { return first + peer * stride_; });
  }

  void Staged(float* data, uint64_t count) {
    const auto [begin, end] = Share(count);
    float* const staging = mailboxes_[rank()].staging;
    std::copy(data, data + begin, staging);
    std::copy(data + end, data + count, staging + end);
    ReduceShare(data, count, [&](int peer) { return &mailboxes_[peer].staging[0]; });
    std::copy(staging, staging + begin, data);
    std::copy(staging + end, staging + count, data + end);
  }

  plait::Group group_;
  bool shared_;
  std::shared_ptr<Mailbox[]> mailboxes_;
  uint64_t stride_ = 0;  // Between the ranks' shared buffers.
  uint32_t barriers_ = 0;
  uint32_t messages_ = 0;
};

}  // namespace

int main(int argc, char** argv) try {
  const plait::bench::Settings settings = plait::bench::PeerSettings({argv, argv + argc});
  BareLoop library(plait::Group::Create({.backend = "shm"}), settings.shared);
  return RunBenchmark(library, settings) ? 0 : 1;
} catch (const std::exception& error) {
  std::fprintf(stderr, "%s\n", error.what());
  return 1;
}

// Buffers whose address is reused for other pages. A backend that caches registrations or mappings
// by address must notice.
#include <sys/mman.h>
#include <unistd.h>

#include <system_error>

#include "testing/conformance/age/support.h"

namespace plait::conformance {
namespace {

// A multiple of any page size.
constexpr uint64_t kPages = 64 * kKiB;

// Room for a call on two ranks with blocks of `bytes`.
uint64_t RoomFor(uint64_t bytes) { return (2 * bytes + 128 + kPages - 1) / kPages * kPages; }

enum Change : uint8_t { kUnmap, kMapOver, kDiscard, kMove, kMapOverTheEnd, kResize, kChanges };

constexpr std::array<const char*, kChanges> kChangeNames{
    "munmap and mmap",  "mmap with MAP_FIXED",           "madvise with MADV_DONTNEED",
    "mremap over them", "mmap over all but their start", "shrinking and growing in place"};

class Mapping {
 public:
  explicit Mapping(uint64_t bytes) : bytes_(bytes), start_(Map(nullptr, bytes, 0)) {}
  Mapping(const Mapping&) = delete;
  Mapping& operator=(const Mapping&) = delete;
  ~Mapping() { munmap(start_, bytes_); }

  std::span<std::byte> span() const { return {start_, bytes_}; }

  // Leaves only the first `bytes` accessible. The rest gets new pages when it grows again.
  void Resize(uint64_t bytes) {
    if (bytes < bytes_) Map(start_ + bytes, bytes_ - bytes, MAP_FIXED, PROT_NONE);
    mprotect(start_, bytes, PROT_READ | PROT_WRITE);
  }

  void ReplacePages(Change change) {
    const uint64_t page = sysconf(_SC_PAGESIZE);
    if (change == kUnmap) {
      munmap(start_, bytes_);
      start_ = Map(start_, bytes_, 0);  // Only a hint, since another thread may take the place.
    } else if (change == kMapOver) {
      Map(start_, bytes_, MAP_FIXED);
    } else if (change == kDiscard) {
      madvise(start_, bytes_, MADV_DONTNEED);
    } else if (change == kMove) {
      mremap(Map(nullptr, bytes_, 0), bytes_, bytes_, MREMAP_MAYMOVE | MREMAP_FIXED, start_);
    } else if (change == kMapOverTheEnd && page < bytes_) {
      Map(start_ + page, bytes_ - page, MAP_FIXED);
    }
  }

 private:
  static std::byte* Map(void* place, uint64_t bytes, int flags,
                        int access = PROT_READ | PROT_WRITE) {
    void* const start = mmap(place, bytes, access, MAP_PRIVATE | MAP_ANONYMOUS | flags, -1, 0);
    if (start == MAP_FAILED) throw std::system_error(errno, std::generic_category(), "mmap");
    return static_cast<std::byte*>(start);
  }

  uint64_t bytes_;
  std::byte* start_;
};

// Each call is made four times: first as it is, then after a change of pages on rank 0, on rank 1,
// and on both.
constexpr int kRepeats = 4;
bool Changes(const Rank& rank, int repeat) { return (repeat >> rank.number() & 1) != 0; }

std::string WhoChanged(int repeat) {
  return repeat == 0 ? "no rank" : repeat == 3 ? "both ranks" : Named(repeat - 1);
}

// Below the full level, only messages and allreduce meet every size and every change.
bool IsChosen(const Rank& rank, plait_kind kind, uint64_t turn) {
  const bool is_main = kind == PLAIT_SEND || kind == PLAIT_ALLREDUCE;
  const uint64_t one_in = is_main ? ByLevel(rank, 3, 1, 1) : ByLevel(rank, 100, 3, 1);
  return Scramble(Scramble(rank.seed(), kind), turn) % one_in == 0;
}

constexpr auto kReusedBytes = std::to_array<uint64_t>({9000, 150'000, 1'100'000});

CONFORMANCE_TEST(AGE_8, AddressesAreMappedAgain, .fewest_ranks = 2, .most_ranks = 2,
                 .where = Where::kHost) {
  Workload work(rank, rank.world());
  uint64_t number = 0;
  for (uint64_t turn = 0; turn < kReusedBytes.size() * kChanges; ++turn) {
    const uint64_t most = kReusedBytes[turn / kChanges];
    const auto change = static_cast<Change>(turn % kChanges);
    Mapping inputs(RoomFor(most));
    Mapping outputs(RoomFor(most));
    for (const plait_kind kind : SendAndCollectives()) {
      for (int repeat = 0; repeat < kRepeats && IsChosen(rank, kind, turn); ++repeat) {
        rank.NoteProgress();
        const uint64_t bytes = change == kResize && repeat % 2 == 0 ? most / 3 : most;
        for (Mapping* mapping : {&inputs, &outputs}) {
          if (change == kResize) mapping->Resize(RoomFor(bytes));
          if (Changes(rank, repeat)) mapping->ReplacePages(change);
        }
        work.UseArenas(inputs.span(), outputs.span());
        AddCall(work, rank.world(), kind, ++number, bytes);
        ASSERT_TRUE(work.Finish()) << "at addresses that earlier calls had used, where "
                                   << WhoChanged(change == kResize ? 3 : repeat)
                                   << " then put other pages, by " << kChangeNames[change];
      }
    }
  }
}

const char* AllocatorName() { return accelerator != nullptr ? "the provider" : "plait_alloc"; }

// An allocator tends to give the same address again, here also for another length.
CONFORMANCE_TEST(AGE_8, BuffersAreAllocatedAgain, .fewest_ranks = 2, .most_ranks = 2) {
  Workload work(rank, rank.world());
  uint64_t number = 0;
  for (uint64_t turn = 0; turn < kReusedBytes.size(); ++turn) {
    const uint64_t bytes = kReusedBytes[turn];
    for (const plait_kind kind : SendAndCollectives()) {
      std::shared_ptr<std::byte[]> memory;
      for (int repeat = 0; repeat < 2 * kRepeats && IsChosen(rank, kind, turn); ++repeat) {
        rank.NoteProgress();
        const uint64_t room = RoomFor(bytes);
        if (!memory || Changes(rank, repeat)) {
          memory.reset();
          memory = AllocateArena(2 * room + repeat / kRepeats * repeat * kPages, true);
        }
        work.UseArenas({memory.get(), room}, {memory.get() + room, room});
        AddCall(work, rank.world(), kind, ++number, bytes);
        ASSERT_TRUE(work.Finish())
            << "when " << WhoChanged(repeat % kRepeats)
            << " had freed the last call's buffers and taken new ones from " << AllocatorName();
      }
    }
  }
}

// More buffers than a registration cache holds, so each is evicted and then used again.
CONFORMANCE_TEST(AGE_8, ManyBuffersInTurn, .fewest_ranks = 2, .most_ranks = 2) {
  constexpr uint64_t kRoom = kRendezvousBytes + kKiB;
  Workload work(rank, rank.world());
  std::vector<std::shared_ptr<std::byte[]>> buffers(ByLevel(rank, 20, 300, 4200));
  for (auto& buffer : buffers) buffer = AllocateArena(2 * kRoom, true);
  for (uint64_t number = 0; number < 3 * buffers.size(); ++number) {
    rank.NoteProgress();
    const bool in_order = number < 2 * buffers.size();
    const uint64_t index = (in_order ? number : Scramble(number, rank.number())) % buffers.size();
    work.UseArenas({buffers[index].get(), kRoom}, {buffers[index].get() + kRoom, kRoom});
    for (const plait_kind kind : {PLAIT_ALLREDUCE, PLAIT_SEND}) {
      AddCall(work, rank.world(), kind, number, kRendezvousBytes + number % 500);
      ASSERT_TRUE(work.Finish()) << "with " << buffers.size() << " buffers from " << AllocatorName()
                                 << " in turn";
    }
  }
}

}  // namespace
}  // namespace plait::conformance

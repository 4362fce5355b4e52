#include "testing/conformance/cases/support.h"

namespace plait::conformance {
namespace {

CONFORMANCE_TEST(COL_1, BarrierWaitsForEveryRank) {
  const Group& world = rank.world();
  for (int late = 0; late < rank.size(); ++late) {
    const std::string meeting = "early " + std::to_string(late);
    if (rank.number() == late) {
      rank.StoreBarrier(meeting);
      world.Barrier();
      continue;
    }
    Request barrier = world.Post(Op(PLAIT_BARRIER));
    EXPECT_FALSE(barrier.WaitFor(5ms))
        << "the barrier ended before " << Named(late) << " called it";
    rank.StoreBarrier(meeting);
    barrier.Wait();
  }
}

CONFORMANCE_TEST(COL_10, EveryRoot) {
  for (const plait_kind kind : {PLAIT_BROADCAST, PLAIT_REDUCE, PLAIT_GATHER, PLAIT_GATHERV,
                                PLAIT_SCATTER, PLAIT_SCATTERV}) {
    for (int root = 0; root < rank.size(); ++root) {
      for (const uint64_t count : {3, 5000}) {
        ASSERT_TRUE(Works(rank.world(), {.kind = kind, .count = count, .root = root}));
      }
    }
  }
}

CONFORMANCE_TEST(COL_11, InPlace) {
  for (const plait_kind kind : kCollectives) {
    if (kind == PLAIT_ALLTOALL || kind == PLAIT_ALLTOALLV) continue;
    for (const uint64_t count : kSmallAndLarge) {
      for (const Memory memory : {Memory::kPlain, Memory::kShared}) {
        ASSERT_TRUE(Works(rank.world(), {.kind = kind,
                                         .count = count,
                                         .root = rank.size() / 2,
                                         .in_place = true,
                                         .memory = memory}));
      }
    }
  }
}

CONFORMANCE_TEST(COL_12, BlocksAtOffsets) {
  for (const plait_kind kind :
       {PLAIT_ALLGATHERV, PLAIT_GATHERV, PLAIT_SCATTERV, PLAIT_REDUCE_SCATTERV, PLAIT_ALLTOALLV}) {
    for (const uint64_t count : kSmallAndLarge) {
      for (const Memory memory : {Memory::kPlain, Memory::kShared}) {
        ASSERT_TRUE(Works(rank.world(), {.kind = kind,
                                         .count = count,
                                         .root = rank.size() - 1,
                                         .memory = memory,
                                         .scattered = true}));
      }
    }
  }
}

CONFORMANCE_TEST(EDG_1, ZeroElementsAndNullPointers) {
  for (const plait_kind kind : kCollectives) {
    ASSERT_TRUE(Works(rank.world(), {.kind = kind, .count = 0}));
  }
  ASSERT_TRUE(PassesAround(rank.world(), 0));
  ASSERT_TRUE(IsUsable(rank.world()));
}

CONFORMANCE_TEST(EDG_2, UnalignedBuffers) {
  for (const plait_kind kind : kCollectives) {
    for (const uint64_t count : {19, 20011}) {
      ASSERT_TRUE(Works(rank.world(), {.kind = kind,
                                       .count = count,
                                       .type = PLAIT_INT64,
                                       .memory = kind % 2 == 0 ? Memory::kPlain : Memory::kShared,
                                       .skew = 1 + 2 * (rank.number() % 8)}));
    }
  }
}

CONFORMANCE_TEST(EDG_3, SharedAndMixedMemory, .most_ranks = 4, .where = Where::kHost) {
  for (const plait_kind kind : kCollectives) {
    for (const Memory memory : {Memory::kShared, Memory::kMixed}) {
      for (const uint64_t count : {7, 3001, 150001}) {
        ASSERT_TRUE(Works(rank.world(), {.kind = kind,
                                         .count = count,
                                         .type = PLAIT_INT32,
                                         .root = rank.size() - 1,
                                         .memory = memory,
                                         .salt = count}));
      }
    }
  }
  ASSERT_TRUE(Works(rank.world(), {.count = 3000017, .memory = Memory::kShared}));
}

void WithGuardPages(Rank& rank, bool read_only) {
  for (const plait_kind kind : kCollectives) {
    for (const Guard guard : {Guard::kBefore, Guard::kAfter}) {
      for (const uint64_t count : kSmallAndLarge) {
        const Spec spec{.kind = kind,
                        .count = count,
                        .type = PLAIT_INT16,
                        .guard = guard,
                        .read_only = read_only};
        rank.NoteCall(spec, rank.size());
        ASSERT_TRUE(Works(rank.world(), spec));
      }
    }
  }
}

CONFORMANCE_TEST(EDG_5, BuffersEndAtInaccessiblePages, .most_ranks = 3, .where = Where::kHost) {
  WithGuardPages(rank, false);
}
CONFORMANCE_TEST(EDG_6, InputsAreReadOnly, .most_ranks = 3, .where = Where::kHost) {
  WithGuardPages(rank, true);
}

// One buffer a rank, of a little over 2 or 4 GiB.
CONFORMANCE_TEST(EDG_4, MoreThanTwoBillionElements, .most_ranks = 2, .only = Only::kInAFullRun) {
  constexpr uint64_t kCount = (uint64_t{1} << 31) + 12345;
  const Group& world = rank.world();
  Spec spec{.count = kCount, .type = PLAIT_UINT8, .root = rank.size() - 1, .in_place = true};
  for (const plait_kind kind : {PLAIT_ALLREDUCE, PLAIT_BROADCAST, PLAIT_REDUCE, PLAIT_ALLGATHER,
                                PLAIT_GATHER, PLAIT_SCATTER, PLAIT_REDUCE_SCATTER}) {
    spec.kind = kind;
    ASSERT_TRUE(Works(world, spec));
  }
  ASSERT_TRUE(Works(
      world, {.count = kCount, .type = PLAIT_UINT16, .in_place = true, .memory = Memory::kShared}));
  ASSERT_TRUE(
      Works(world, {.kind = PLAIT_ALLTOALL, .count = kCount / rank.size(), .type = PLAIT_BYTE}));
  ASSERT_TRUE(PassesAround(world, kCount));
}

}  // namespace
}  // namespace plait::conformance

#include "testing/conformance/generator/shrink.h"

#include <algorithm>
#include <bit>
#include <map>
#include <vector>

#include "testing/conformance/reference.h"

namespace plait::conformance {
namespace {

// The count of float32 elements in as many bytes.
uint64_t AsFloats(const Spec& spec) { return (spec.count * BytesOf(spec.type) + 3) / 4; }

class Shrinker {
 public:
  Shrinker(const Trial& failing, const std::function<bool(const Trial&)>& fails)
      : best_(failing), fails_(fails) {}

  Trial Run() {
    // A trial that hangs is slow, so first try to drop everything at once.
    Try([](Trial& trial) { trial.spec = {trial.spec.kind, AsFloats(trial.spec)}; });
    for (Trial before{}; before != best_;) {
      before = best_;
      DropFeatures();
      DropValues();
      DropRanks();
      DropElements();
    }
    return best_;
  }

 private:
  // Returns whether the changed call fails too, and then keeps it.
  bool Try(const std::function<void(Trial&)>& change) {
    Trial next = best_;
    change(next);
    if (next == best_) return true;
    if (std::ranges::count(passing_, next) != 0) return false;
    if (!fails_(next)) {
      passing_.push_back(next);
      return false;
    }
    best_ = next;
    return true;
  }

  template <typename Field>
  void TryDefault(Field Spec::* field) {
    Try([&](Trial& trial) { trial.spec.*field = Spec().*field; });
  }

  void DropFeatures() {
    for (const auto field : {&Spec::posted, &Spec::reuse_input, &Spec::read_only, &Spec::scattered,
                             &Spec::in_place, &Spec::any_source}) {
      TryDefault(field);
    }
    TryDefault(&Spec::guard);
    for (const Guard side : {Guard::kAfter, Guard::kBefore}) {
      if (best_.spec.guard == Guard::kAlternating) Try([&](Trial& t) { t.spec.guard = side; });
    }
    TryDefault(&Spec::room);
    TryDefault(&Spec::tag);
    TryDefault(&Spec::skew);
    TryDefault(&Spec::memory);
    TryDefault(&Spec::scale);
    TryDefault(&Spec::root);
    TryDefault(&Spec::salt);
    if (best_.spec.type != PLAIT_BYTE) TryDefault(&Spec::reduction);
    // The cause may lie in the count or in the bytes.
    for (const bool same_bytes : {true, false}) {
      Try([&](Trial& trial) {
        Spec& spec = trial.spec;
        if (same_bytes) spec.count = AsFloats(spec);
        if (spec.reduction > PLAIT_AVERAGE) spec.reduction = PLAIT_SUM;
        spec.type = PLAIT_FLOAT32;
      });
    }
  }

  void DropValues() {
    for (const ValueClass alone : {kExact, kRounding, kSpecial, kNans, kSubnormal}) {
      if ((best_.spec.values & alone) == 0) continue;
      if (Try([&](Trial& trial) { trial.spec.values = alone; })) return;
    }
  }

  void DropRanks() {
    for (int ranks = 1; ranks < best_.ranks; ranks += 1 + ranks / 8) {
      Try([&](Trial& trial) {
        trial.ranks = ranks;
        trial.spec.root = std::min(trial.spec.root, ranks - 1);
      });
    }
  }

  // A fault often needs a remainder, so the first probes keep the count's low bits.
  void DropElements() {
    const auto fails_at = [&](uint64_t count) {
      return Try([&](Trial& trial) { trial.spec.count = count; });
    };
    const uint64_t first = best_.spec.count;
    for (uint64_t power = 1; power < best_.spec.count; power *= 2) {
      if (!fails_at(power) && power + first % power < first) fails_at(power + first % power);
    }
    for (uint64_t step = std::bit_floor(best_.spec.count) / 2; step > 0; step /= 2) {
      if (step < best_.spec.count) fails_at(best_.spec.count - step);
    }
  }

  Trial best_;
  const std::function<bool(const Trial&)>& fails_;
  std::vector<Trial> passing_;
};

const char* RequirementOf(plait_kind kind) {
  static const std::map<plait_kind, const char*> kRequirements{
      {PLAIT_BARRIER, "COL-1"},  {PLAIT_BROADCAST, "COL-2"},      {PLAIT_ALLREDUCE, "COL-3"},
      {PLAIT_REDUCE, "COL-4"},   {PLAIT_ALLGATHER, "COL-5"},      {PLAIT_ALLGATHERV, "COL-5"},
      {PLAIT_GATHER, "COL-6"},   {PLAIT_GATHERV, "COL-6"},        {PLAIT_SCATTER, "COL-7"},
      {PLAIT_SCATTERV, "COL-7"}, {PLAIT_REDUCE_SCATTER, "COL-8"}, {PLAIT_REDUCE_SCATTERV, "COL-8"},
      {PLAIT_ALLTOALL, "COL-9"}, {PLAIT_ALLTOALLV, "COL-9"},      {PLAIT_SEND, "P2P-1"}};
  return kRequirements.at(kind);
}

}  // namespace

Trial Shrink(Trial failing, const std::function<bool(const Trial&)>& fails) {
  return Shrinker(failing, fails).Run();
}

std::string BrokenRequirement(const Spec& spec) {
  const bool reduces = Reduces(spec.kind);
  const bool compares = spec.reduction == PLAIT_MIN || spec.reduction == PLAIT_MAX;
  const bool unusual_values = (spec.values & kExact) == 0;
  // The first that holds. What says most about the cause comes first.
  const auto causes = std::to_array<std::pair<bool, const char*>>({
      {spec.count == 0, "EDG-1"},
      {spec.read_only, "EDG-6"},
      {spec.reuse_input, "REQ-3"},
      {spec.guard != Guard::kNone, "EDG-5"},
      {spec.any_source, "P2P-8"},
      {spec.room == Room::kSmaller, "P2P-7"},
      {spec.room == Room::kLarger, "P2P-6"},
      {spec.tag != 0, "P2P-3"},
      {unusual_values && !reduces, "NUM-1"},
      {spec.values == kSubnormal, "NUM-11"},
      {spec.values == kNans && compares, "NUM-5"},
      {spec.values == kRounding, "NUM-7"},
      {unusual_values && spec.type == PLAIT_BOOL, "NUM-3"},
      {unusual_values && IsFloat(spec.type), "NUM-12"},
      {unusual_values, compares || spec.reduction > PLAIT_AVERAGE ? "NUM-2" : "NUM-4"},
      {spec.skew != 0, "EDG-2"},
      {spec.memory != Memory::kPlain, "EDG-3"},
      {spec.scale.has_value(), "NUM-6"},
      {spec.scattered, "COL-12"},
      {spec.in_place, "COL-11"},
      {spec.type != PLAIT_FLOAT32 || spec.reduction != PLAIT_SUM, reduces ? "NUM-2" : "NUM-1"},
      {spec.root != 0 && spec.kind != PLAIT_SEND, "COL-10"},
      {true, RequirementOf(spec.kind)},
  });
  return std::ranges::find(causes, true, &std::pair<bool, const char*>::first)->second;
}

}  // namespace plait::conformance

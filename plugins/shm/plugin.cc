// The shm backend: collectives, send and receive between the processes of one host.
#include "plait/plugin.h"

#include <algorithm>
#include <atomic>
#include <bit>
#include <span>
#include <string_view>
#include <utility>
#include <vector>

#include "core/operation/traits.h"
#include "core/transport/shm_extension.h"
#include "plugins/shm/collectives.h"
#include "plugins/shm/p2p.h"

using namespace plait;
using namespace plait::shm;

namespace {

// A rank works on about eight chunks at a time, which should stay in the smallest cache. On Intel's
// processors the next level is so much slower that half of that cache is left to the caller's
// buffers.
uint64_t ChunkBytes(const plait_setup& setup, std::span<const Contact> contacts) {
  if (const uint64_t chosen = setup.option_number(&setup, "lane_bytes")) return chosen;
  const uint64_t cache = std::ranges::min(contacts, {}, &Contact::cache_bytes).cache_bytes;
  if (cache == 0) return 64 * kKiB;
  const uint64_t chunks = CopyPolicy::DefaultMode() == CopyPolicy::Mode::kPrefetched ? 16 : 8;
  return std::clamp(std::bit_floor(cache / chunks), 32 * kKiB, Layout::kLargestChunk);
}

CopyPolicy CopyPolicyOf(const plait_setup& setup) {
  using enum CopyPolicy::Mode;
  if (setup.option_number(&setup, "steer_lines") != 0) return CopyPolicy(kSteered);
  return CopyPolicy(setup.option_number(&setup, "prefetch_lines") != 0 ? kPrefetched : kPlain);
}

Collectives::Settings SettingsOf(const plait_setup& setup, std::span<const Contact> contacts) {
  const uint64_t threads =
      std::min<uint64_t>(setup.option_number(&setup, "threads"), Area::kStripes);
  return {{ChunkBytes(setup, contacts), static_cast<uint32_t>(threads), CopyPolicyOf(setup)},
          setup.option_number(&setup, "inline_bytes"),
          std::string_view(setup.option_text(&setup, "check")) == "strict"};
}

template <typename Field>
auto Each(std::span<const Contact> contacts, Field field) {
  std::vector<decltype(field(contacts.front()))> values(contacts.size());
  std::ranges::transform(contacts, values.begin(), field);
  return values;
}

}  // namespace

struct plait_transport {
  plait_transport(const plait_setup& setup, const Layout& layout)
      : attachment(Attach(setup, layout.segment_bytes, token)),
        segment(setup.rank, layout, attachment),
        tree(
            Each(attachment.contacts, [](const Contact& each) { return each.placement.locality; })),
        peers(attachment.contacts, std::move(attachment.heaps),
              setup.option_number(&setup, "cma") != 0),
        collectives(segment, tree, peers, SettingsOf(setup, attachment.contacts)),
        p2p(segment, peers, CopyPolicyOf(setup), setup.option_number(&setup, "cma_bytes")) {
    Settle(Each(attachment.contacts, [](const Contact& each) { return each.placement; }),
           setup.rank, segment.own_area());
    if (setup.rank == 0 && !tree.flat()) {
      host->log(PLAIT_LOG_DEBUG, ("shm's tree of ranks is " + tree.Describe()).c_str());
    }
    attachment = {};
  }

  [[gnu::cold, gnu::noinline]] void FailAll(plait_status status, const char* why) {
    collectives.Fail(status, why);
    p2p.Fail(status, why);
  }

  uint64_t token = 0;
  Attachment attachment;  // Only while it is being constructed.
  Segment segment;
  Tree tree;
  PeerMemory peers;
  Collectives collectives;
  PointToPoint p2p;
  std::atomic<bool> aborted = false;
  bool drained = false;  // Progress has failed what was pending at the abort.
  bool quiet = false;    // Progress has found nothing to do since the last post or arming.
};

namespace {

// Runs a step of the collectives or of point-to-point, and returns whether anything happened. An
// exception belongs to no single task, so it fails all of that part's.
template <typename Part, typename Step>
bool RunOrFail(Part& part, Step step) noexcept {
  try {
    return step();
  } catch (const std::exception& error) {
    part.Fail(StatusOf(error), ReasonOf(error));
    return true;
  }
}

plait_status Probe() {
  if (File(memfd_create("plait-probe", MFD_CLOEXEC))) return PLAIT_OK;
  if (LimitBehind(errno) != nullptr) return PLAIT_OK;  // Opening will name the limit.
  return host->fail(PLAIT_ERROR_UNAVAILABLE, "this kernel or sandbox refuses memfd_create");
}

plait_status Open(const plait_setup* setup, plait_transport** transport) {
  if (setup->size > kMaxRanks) return host->fail(PLAIT_ERROR_LIMIT, "shm takes at most 256 ranks");
  if (setup->option_number(setup, "inline_bytes") > Cell::kCapacity) {
    return host->fail(PLAIT_ERROR_INVALID, "option inline_bytes is too large; use at most 16K");
  }
  const uint64_t chunk = setup->option_number(setup, "lane_bytes");
  if (chunk > Layout::kLargestChunk || chunk % 64 != 0) {
    return host->fail(PLAIT_ERROR_INVALID,
                      "option lane_bytes must be a multiple of 64, up to 256K");
  }
  return Guard([&] { *transport = new plait_transport(*setup, Layout(setup->size)); });
}

void Post(plait_transport* self, const plait_task* const* tasks, uint64_t count) {
  self->quiet = false;
  for (const plait_task* task : std::span(tasks, count)) {
    if (self->aborted.load(std::memory_order_relaxed)) {
      CompleteWithFailure(*task, PLAIT_ERROR_ABORTED, -1, "aborted");
      continue;
    }
    const auto start = [&](auto& part) {
      RunOrFail(part, [&] { return part.Start(*task), true; });
    };
    core::IsPointToPoint(task->kind) ? start(self->p2p) : start(self->collectives);
    self->segment.WakeMarked();
  }
}

int32_t Progress(plait_transport* self) {
  if (self->aborted.load(std::memory_order_relaxed)) {
    self->FailAll(PLAIT_ERROR_ABORTED, "aborted");
    self->quiet = true;
    return std::exchange(self->drained, true) ? 0 : 1;
  }
  const auto progress = [](auto& part) { return RunOrFail(part, [&] { return part.Progress(); }); };
  bool moved = progress(self->collectives);
  moved |= progress(self->p2p);
  self->segment.WakeMarked();
  self->quiet = !moved;
  return moved ? 1 : 0;
}

// Sleeping takes two calls. The first asks to be woken. The second, once progress has looked again
// and found nothing, gives the descriptor.
int32_t Arm(plait_transport* self) {
  if (self->segment.Armed() && self->quiet) return self->segment.doorbell();
  self->segment.Arm();
  self->quiet = false;
  return -1;
}

void Cancel(plait_transport* self, const plait_task* task) {
  core::IsPointToPoint(task->kind) ? self->p2p.Cancel(*task)
                                   : self->collectives.Fail(PLAIT_ERROR_ABORTED, "cancelled");
}

constexpr ShmExtension kExtension{
    .open = Open,
    .join_group = [](plait_transport* self, std::span<const int> ranks,
                     ShmExtension::Claim claim) { self->p2p.JoinGroup(ranks, claim); },
    .end_peer =
        [](plait_transport* self, int peer, uint32_t announcements) {
          PointToPoint& p2p = self->p2p;
          RunOrFail(p2p, [&] { return p2p.EndPeer(p2p.MemberOf(peer), announcements), true; });
        },
    .last_finished = [](plait_transport* self, int rank) -> std::atomic<int64_t>& {
      return self->segment.area(self->p2p.MemberOf(rank)).last_finished;
    },
};

constexpr plait_option kInlineBytes{
    sizeof(plait_option), PLAIT_OPTION_SIZE, "inline_bytes", "8K",
    "A collective up to this size, at most 16K, takes one exchange. For a reduction, the inputs "
    "that one rank combines may have twice this size in all."};
constexpr plait_option kLaneBytes{sizeof(plait_option), PLAIT_OPTION_SIZE, "lane_bytes", "0",
                                  "The most of one block that a large collective stages at a "
                                  "time, up to 256K. 0 follows the level-2 cache."};
constexpr plait_option kTopology{
    sizeof(plait_option), PLAIT_OPTION_SWITCH, "topology", "on",
    "Reduce within level-3 caches and NUMA nodes first, if ranks are bound to them. When off, a "
    "result's bits do not depend on where the ranks run."};

// An option on which the ranks need not agree.
constexpr plait_option PerRank(plait_option_type type, const char* name, const char* default_value,
                               const char* help) noexcept {
  return {sizeof(plait_option), type, name, default_value, help, 1};
}
const char* OnIfDefault(CopyPolicy::Mode mode) noexcept {
  return CopyPolicy::DefaultMode() == mode ? "on" : "off";
}

constexpr plait_option kThreads =
    PerRank(PLAIT_OPTION_NUMBER, "threads", "0",
            "The most threads for a large collective, up to 8. 0 follows the rank's "
            "share of the processors, or the application's pool.");
constexpr plait_option kCma = PerRank(
    PLAIT_OPTION_SWITCH, "cma", "off",
    "Read large messages straight from the sender, where a probe shows that the kernel allows it.");
constexpr plait_option kCmaBytes =
    PerRank(PLAIT_OPTION_SIZE, "cma_bytes", "1M", "The smallest message to read in that way.");
const plait_option kSteerLines =
    PerRank(PLAIT_OPTION_SWITCH, "steer_lines", OnIfDefault(CopyPolicy::Mode::kSteered),
            "Copy in ways that keep cores from sharing the staged cache lines. "
            "It needs AVX2, and is on by default on AMD's processors.");
const plait_option kPrefetchLines =
    PerRank(PLAIT_OPTION_SWITCH, "prefetch_lines", OnIfDefault(CopyPolicy::Mode::kPrefetched),
            "Unless lines are steered, fetch both sides of a copy ahead of time. "
            "It needs AVX2, and is on by default on Intel's processors.");
constexpr std::array<const plait_option*, 9> kOptions{&kInlineBytes, &kLaneBytes,     &kTopology,
                                                      &kThreads,     &kCma,           &kCmaBytes,
                                                      &kSteerLines,  &kPrefetchLines, nullptr};

constexpr plait_plugin kPlugin{
    .struct_size = sizeof(plait_plugin),
    .abi_major = PLAIT_ABI_MAJOR,
    .abi_minor = PLAIT_ABI_MINOR,
    .name = "shm",
    .version = "0.1.0",
    .wire_version = kWireVersion,
    .capabilities = PLAIT_CAPABILITY_TAGGED | PLAIT_CAPABILITY_ANY_SOURCE |
                    PLAIT_CAPABILITY_PEER_ISOLATION | PLAIT_CAPABILITY_NAN_WINS |
                    PLAIT_CAPABILITY_REPRODUCIBLE | PLAIT_CAPABILITY_SUBNORMALS |
                    PLAIT_CAPABILITY_CLOSE_ON_EXEC | PLAIT_CAPABILITY_SELF_CHECKING,
    .options = kOptions.data(),
    .open = Open,
    .close = [](plait_transport* self) { delete self; },
    .post = Post,
    .progress = Progress,
    .abort = [](plait_transport* self) { self->aborted = true; },
    .probe = Probe,
    .supports = [](plait_transport* /*self*/, const plait_task* task) -> int32_t {
      return task->provider == nullptr && Collectives::Supports(task->kind) ? 1 : 0;
    },
    .arm = Arm,
    .cancel = Cancel,
    .fail_peer =
        [](plait_transport* self, int32_t peer) {
          self->p2p.FailPeer(self->p2p.MemberOf(peer), PLAIT_ERROR_ABORTED, "aborted");
        },
    .extension = [](const char* name) -> const void* {
      return std::string_view(name) == ShmExtension::kName ? &kExtension : nullptr;
    },
};

}  // namespace

const plait_plugin* plait_plugin_entry(const plait_host* table) {
  host = table;
  heap = static_cast<const plait_shared_heap*>(host->extension(PLAIT_SHARED_HEAP_EXTENSION));
  shm_host = static_cast<const ShmHost*>(host->extension(ShmHost::kName));
  if (heap != nullptr && shm_host != nullptr) return &kPlugin;
  host->fail(PLAIT_ERROR_UNAVAILABLE, "shm is not this core's own; install them together");
  return nullptr;
}

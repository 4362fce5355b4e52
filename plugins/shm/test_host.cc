#include "plugins/shm/test_host.h"

#include <fcntl.h>
#include <sys/mman.h>

#include <cstring>

#include "plugins/shm/peer_memory.h"
#include "plugins/shm/test_memory_model.h"

namespace plait::shm {
namespace {

TestHost* test_host = nullptr;
const plait_plugin* table = nullptr;

constexpr plait_shared_heap kNoHeap{};
constexpr ShmHost kShmHost{
    .wide_kernel =
        [](plait_type type, plait_reduction reduction) {
          return test_host->wide_kernel != nullptr ? test_host->wide_kernel(type, reduction)
                                                   : nullptr;
        },
    .threads = [](uint32_t /*wanted*/) { return test_host->threads; },
    .run =
        [](uint32_t count, void (*work)(void* argument, uint32_t index), void* argument) {
          while (count-- > 0) work(argument, count);
        },
};
constexpr plait_host kHost{
    .log =
        [](plait_log_level level, const char* message) {
          if (level == PLAIT_LOG_WARNING) model::Fail(message);
        },
    .fail = [](plait_status /*status*/, const char* why) -> plait_status { model::Fail(why); },
    .complete =
        [](const plait_task* posted, const plait_outcome* outcome) {
          const Task& task = *static_cast<const Task*>(posted);
          task.status = outcome != nullptr ? outcome->status : PLAIT_OK;
          if (task.status != PLAIT_OK) task.blamed = outcome->peer;
          test_host->on_complete();
        },
    .reduce_kernel =
        [](plait_type type, plait_reduction reduction) {
          return test_host->reduce_kernel(type, reduction);
        },
    .extension = [](const char* name) -> const void* {
      if (std::string_view(name) == ShmHost::kName) return &kShmHost;
      return &kNoHeap;
    },
};

Bytes MapSegment(size_t ranks) {
  const uint64_t bytes = Layout(ranks).segment_bytes;
  return {static_cast<std::byte*>(mmap(nullptr, bytes, PROT_READ | PROT_WRITE,
                                       MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0)),
          bytes};
}

}  // namespace

TestHost::TestHost(std::vector<Locality> of_ranks)
    : localities(std::move(of_ranks)), segment(MapSegment(localities.size())) {
  test_host = this;
  table = plait_plugin_entry(&kHost);
}

TestHost::~TestHost() {
  test_host = nullptr;
  munmap(segment.data(), segment.size());
}

TestRank::TestRank(int rank) : rank_(rank) {
  const plait_setup setup{
      .rank = rank,
      .size = test_host->ranks(),
      .option_text = [](const plait_setup* /*setup*/, const char* /*name*/) { return "on"; },
      .option_number = [](const plait_setup* /*setup*/,
                          const char* name) { return test_host->options.at(name); }};
  table->open(&setup, &transport_);
}

TestRank::~TestRank() { table->close(transport_); }

void TestRank::Post(const plait_task& task) {
  const plait_task* const one = &task;
  table->post(transport_, &one, 1);
}

bool TestRank::Progress() { return table->progress(transport_) != 0; }
bool TestRank::Arm() { return table->arm(transport_) >= 0; }
void TestRank::Abort() { table->abort(transport_); }

Attachment Attach(const plait_setup& /*setup*/, uint64_t /*segment_bytes*/, uint64_t& /*token*/) {
  Attachment attachment{.segment = {std::shared_ptr<void>(), test_host->segment.data()}};
  for (const Locality& locality : test_host->localities) {
    attachment.contacts.push_back({.cache_bytes = kMiB, .placement = {.locality = locality}});
  }
  // A descriptor, so that `arm` can say that the rank may sleep.
  attachment.doorbell.socket = File(open("/dev/null", O_RDONLY | O_CLOEXEC));
  return attachment;
}

void Settle(std::span<const Placement> /*placements*/, int /*rank*/, Bytes /*own_area*/) {}

void Doorbell::Ring(int rank) const { model::Ring(rank); }
void Doorbell::Clear() const { model::ClearRings(); }

Location Locate(const void* buffer, uint64_t /*bytes*/) {
  const Bytes all = test_host->heap;
  const uint64_t start =
      reinterpret_cast<uintptr_t>(buffer) - reinterpret_cast<uintptr_t>(all.data());
  return start < all.size() ? Location{0, all.size(), start} : Location{};
}

MappedBuffer PeerMemory::Map(int /*rank*/, const Location& location) const {
  if (location.allocation_bytes == 0) return nullptr;
  return {std::shared_ptr<void>(), &test_host->heap[location.start]};
}

// NOLINTNEXTLINE(performance-unnecessary-value-param): as the header declares it.
PeerMemory::PeerMemory(std::vector<Contact> contacts, std::vector<File> /*heaps*/, bool use_cma)
    : contacts_(std::move(contacts)),
      access_(contacts_.size(), use_cma ? Access::kAllowed : Access::kDenied) {}

bool PeerMemory::CanRead(int rank) { return access_[rank] == Access::kAllowed; }

bool PeerMemory::Read(int rank, uint64_t address, void* to, uint64_t bytes) const {
  test_host->on_cross_memory_read(rank);
  std::memcpy(to, std::bit_cast<const void*>(address), bytes);
  return true;
}

}  // namespace plait::shm

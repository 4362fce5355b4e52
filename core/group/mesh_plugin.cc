// A built-in plugin that sends over the control mesh. It carries the mismatch checks of a group
// whose own plugin moves only device memory, and host memory for "auto" if nothing better is there.
#include <algorithm>
#include <atomic>
#include <list>
#include <utility>

#include "core/abi/guard.h"
#include "core/group/opening.h"
#include "core/net/wire.h"
#include "core/os/descriptor.h"
#include "core/os/per_process.h"
#include "core/os/process.h"
#include "core/registry/registry.h"
#include "core/settings/settings.h"

namespace plait::core {
namespace {

struct SlowPathWarning {
  Mutex mutex;
  std::string problems PLAIT_GUARDED_BY(mutex);
  bool given PLAIT_GUARDED_BY(mutex) = false;
};

void WarnOfSlowPath() {
  SlowPathWarning& warning = PerProcess<SlowPathWarning>();
  const MutexLock lock(warning.mutex);
  if (warning.problems.empty() || std::exchange(warning.given, true)) return;
  Warn(
      Cat("host memory goes between hosts over the control connections, which is slow; to be fast ",
          "it takes ucx or gloo on every rank, but\n  ", warning.problems));
}

uint64_t BytesOf(const plait_task& task) { return task.count * task.element_bytes; }

class MeshTransport {
 public:
  static MeshTransport& Of(plait_transport* self) {
    return *reinterpret_cast<MeshTransport*>(self);
  }

  explicit MeshTransport(Membership& membership) : membership_(membership) {
    const MutexLock lock(membership_.mutex());
    membership_.mailbox().Listen([this] {
      if (!has_work_.exchange(true)) bell_.Ring();
    });
  }
  ~MeshTransport() {
    const MutexLock lock(membership_.mutex());
    membership_.mailbox().Listen(nullptr);
  }

  void Post(const plait_task& task) {
    if (aborted_) return Task::Of(&task).Complete({.status = PLAIT_ERROR_ABORTED});
    const plait_status status = Guard([&] {
      if (task.kind == PLAIT_RECV) {
        receives_.push_back(&task);
        has_work_ = true;
      } else {
        if (BytesOf(task) > kMaxQuietMeshBytes) WarnOfSlowPath();
        const MutexLock lock(membership_.mutex());
        membership_.mailbox().Send(
            task.peer, Cat(KeyOf(task),
                           std::string_view(static_cast<const char*>(task.input), BytesOf(task))));
      }
    });
    if (status != PLAIT_OK || task.kind == PLAIT_SEND) {
      Task::Of(&task).Complete({.status = status, .message = LastError().c_str()});
    }
  }

  bool Progress() {
    if (!has_work_.load(std::memory_order_relaxed) && !aborted_) return false;
    has_work_ = false;
    for (const plait_task* task : receives_) {
      const MutexLock lock(membership_.mutex());
      while (auto message = membership_.mailbox().Take(task->peer)) {
        arrived_.emplace_back(task->peer, *std::move(message));
      }
    }
    return std::erase_if(receives_, [&](const plait_task* task) { return TryReceive(*task); }) != 0;
  }

  int Arm() {
    bell_.Clear();
    return has_work_ ? -1 : bell_.fd();
  }
  void Abort() { aborted_ = true; }

 private:
  static std::string KeyOf(const plait_task& task) { return Encode(task.channel, task.tag); }

  bool TryReceive(const plait_task& task) {
    if (aborted_) {
      Task::Of(&task).Complete({.status = PLAIT_ERROR_ABORTED});
      return true;
    }
    const std::string key = KeyOf(task);
    const auto found = std::ranges::find_if(arrived_, [&](const auto& each) {
      return each.first == task.peer && each.second.starts_with(key);
    });
    if (found == arrived_.end()) return false;
    found->second.copy(static_cast<char*>(task.output), BytesOf(task), key.size());
    Task::Of(&task).Complete({.peer = task.peer, .bytes = found->second.size() - key.size()});
    arrived_.erase(found);
    return true;
  }

  Membership& membership_;
  Doorbell bell_;
  std::atomic<bool> has_work_ = false;
  std::atomic<bool> aborted_ = false;
  std::list<const plait_task*> receives_;
  std::list<std::pair<int, std::string>> arrived_;
};

constexpr plait_plugin kPlugin{
    .struct_size = sizeof(plait_plugin),
    .abi_major = PLAIT_ABI_MAJOR,
    .abi_minor = PLAIT_ABI_MINOR,
    .name = "mesh",
    .capabilities = PLAIT_CAPABILITY_TAGGED,
    .open =
        [](const plait_setup* setup, plait_transport** opened) {
          return Guard([&] {
            *opened = reinterpret_cast<plait_transport*>(
                new MeshTransport(Setup::Of(setup).bootstrap.membership()));
          });
        },
    .close = [](plait_transport* self) { delete &MeshTransport::Of(self); },
    .post =
        [](plait_transport* self, const plait_task* const* tasks, uint64_t count) {
          for (const plait_task* task : std::span(tasks, count)) {
            MeshTransport::Of(self).Post(*task);
          }
        },
    .progress = [](plait_transport* self) -> int32_t {
      return MeshTransport::Of(self).Progress() ? 1 : 0;
    },
    .abort = [](plait_transport* self) { MeshTransport::Of(self).Abort(); },
    .arm = [](plait_transport* self) -> int32_t { return MeshTransport::Of(self).Arm(); },
};

}  // namespace

void ExplainMeshUse(std::string problems) {
  SlowPathWarning& warning = PerProcess<SlowPathWarning>();
  const MutexLock lock(warning.mutex);
  warning.problems = std::move(problems);
}

const Backend& ShmOverMesh() {
  static const auto* const mesh = new Backend([](const plait_host*) { return &kPlugin; }, "");
  return CombineWithShm(mesh);
}

}  // namespace plait::core

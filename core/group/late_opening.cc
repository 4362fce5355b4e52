#include <future>
#include <thread>

#include "core/abi/guard.h"
#include "core/group/opening.h"
#include "core/os/process.h"
#include "core/registry/registry.h"
#include "core/text/hash.h"

namespace plait::core {
namespace {

DeviceTransport Open(Membership& membership, const std::string& name, const DeviceChoice& choice) {
  Bootstrap bootstrap(membership, Deadline::In(PLAIT_NO_TIMEOUT));
  DeviceTransport opened;
  try {
    const Backend& backend = LoadDeviceBackend(name);
    backend.Probe();
    const Options options = backend.DefaultOptions();
    CheckAgreement(backend, options, bootstrap);
    opened = OpenDeviceTransport(backend, options, choice, bootstrap);
    bootstrap.Finish();
    return opened;
  } catch (...) {
    const Error error = CurrentError();
    bootstrap.Abort(error);
    opened.Close();
    Fail(error.status(), "every rank must open ", name, " for the group's first operation on ",
         "device memory, but: ", error.what());
  }
}

// Runs on a thread, with a membership of its own, so that the group's other operations go on. It
// has no deadline, since each operation that waits for it has one.
class LateOpening final : public Opening {
 public:
  LateOpening(const Membership& group, const std::string& backend, const DeviceChoice& choice)
      : membership_(group.mesh(), Mix(group.id(), Hash("device")), group.members()),
        open_([this, backend, choice] { return Open(membership_, backend, choice); }) {}
  ~LateOpening() override {
    Guard([&] { membership_.Leave("left the group"); });
    thread_.join();
    if (opened_.valid()) Guard([&] { opened_.get().Close(); });
  }

  std::optional<DeviceTransport> Take() override {
    if (opened_.wait_for(0s) != std::future_status::ready) return std::nullopt;
    return opened_.get();
  }

 private:
  Membership membership_;
  std::packaged_task<DeviceTransport()> open_;
  std::future<DeviceTransport> opened_ = open_.get_future();
  std::thread thread_ = StartThread("plait-open", [this] { open_(); });
};

}  // namespace

std::unique_ptr<Opening> OpenDeviceLate(const Membership& group, const std::string& backend,
                                        const DeviceChoice& choice) {
  return std::make_unique<LateOpening>(group, backend, choice);
}

}  // namespace plait::core

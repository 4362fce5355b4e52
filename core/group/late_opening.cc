#include "core/group/late_opening.h"

#include <utility>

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

}  // namespace

LateOpening::LateOpening(const Membership& group, std::string backend, DeviceChoice choice)
    : membership_(group.mesh(), Mix(group.id(), Hash("device")), group.members()) {
  const auto open = std::make_shared<std::packaged_task<DeviceTransport()>>(
      [this, name = std::move(backend), choice] { return Open(membership_, name, choice); });
  opened_ = open->get_future();
  thread_ = StartThread("plait-open", [open] { (*open)(); });
}

LateOpening::~LateOpening() {
  Guard([&] { membership_.Leave("left the group"); });
  thread_.join();
  if (opened_.valid()) Guard([&] { opened_.get().Close(); });
}

std::optional<DeviceTransport> LateOpening::Take() {
  if (opened_.wait_for(0s) != std::future_status::ready) return std::nullopt;
  return opened_.get();
}

}  // namespace plait::core

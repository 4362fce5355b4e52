#include <algorithm>
#include <future>
#include <thread>
#include <utility>
#include <vector>

#include "core/abi/guard.h"
#include "core/group/opening.h"
#include "core/os/process.h"
#include "core/registry/registry.h"
#include "core/text/hash.h"

namespace plait::core {
namespace {

struct Order {
  std::string backend;
  std::optional<Options> options;
  DeviceChoice choice;
  std::string purpose;  // Begins an error.
};

DeviceTransport Open(Membership& membership, const Order& order) {
  Bootstrap bootstrap(membership, Deadline::In(PLAIT_NO_TIMEOUT));
  DeviceTransport opened;
  try {
    const Backend& backend = LoadDeviceBackend(order.backend);
    backend.Probe();
    const Options options = order.options.value_or(backend.DefaultOptions());
    CheckAgreement(backend, options, bootstrap);
    opened = OpenDeviceTransport(backend, options, order.choice, bootstrap);
    bootstrap.Finish();
    return opened;
  } catch (...) {
    const Error error = CurrentError();
    bootstrap.Abort(error);
    opened.Close();
    Fail(error.status(), order.purpose, ", but: ", error.what());
  }
}

// Runs on a thread, with a membership of its own, so that the group's other operations go on. It
// has no deadline, since each operation that waits for it has one.
class LateOpening final : public Opening {
 public:
  LateOpening(const Membership& group, uint64_t id, std::vector<int> members, Order order)
      : membership_(group.mesh(), Mix(group.id(), id), std::move(members)),
        open_([this, order = std::move(order)] { return Open(membership_, order); }) {}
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
                                        const std::optional<Options>& options,
                                        const DeviceChoice& choice, std::optional<int> peer) {
  Order order{backend, options, choice};
  if (!peer) {
    order.purpose =
        Cat("every rank must open ", backend, " for the group's first operation on device memory");
    return std::make_unique<LateOpening>(group, Hash("device"), group.members(), std::move(order));
  }
  const int low = std::min(group.rank(), *peer);
  const int high = std::max(group.rank(), *peer);
  order.purpose = Cat("ranks ", low, " and ", high, " must open ", backend,
                      " as its ranks 0 and 1, for their first message on device memory");
  return std::make_unique<LateOpening>(group, Mix(Mix(Hash("device pair"), low), high),
                                       std::vector{group.members()[low], group.members()[high]},
                                       std::move(order));
}

}  // namespace plait::core

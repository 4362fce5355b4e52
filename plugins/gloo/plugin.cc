// The gloo backend: tagged send and receive on Gloo's TCP transport, and those of Gloo's
// collectives that beat the core's.
#include "plugins/boundary/table.h"
#include "plugins/gloo/collectives.h"
#include "plugins/gloo/p2p.h"

namespace plait::gloo_plugin {
namespace {

using namespace plait::plugin;

class Transport {
 public:
  explicit Transport(const plait_setup& setup)
      : pairs_(setup),
        // Without the mismatch check, ranks could disagree on a length, which Gloo answers by
        // ending the process.
        native_(setup.option_number(&setup, "check") != 0 && setup.size > 1),
        native_bytes_(setup.option_number(&setup, "native_bytes")) {}
  ~Transport() {
    if (!aborted_) p2p_.Flush();
    FailAll(PLAIT_ERROR_ABORTED, "closed");
  }

  bool Supports(const plait_task& task) const { return native_ && BytesOf(task) >= native_bytes_; }

  void Post(const plait_task& task) {
    if (aborted_) FailAll(PLAIT_ERROR_ABORTED, "aborted");
    if (status_ != PLAIT_OK) return CompleteWithFailure(task, status_, lost_peer_, why_.c_str());
    task.fingerprint == nullptr ? p2p_.Post(task) : collectives_.Start(task);
  }

  bool Progress() {
    if (!notifier_.Take() || status_ != PLAIT_OK) return false;
    if (aborted_) {
      FailAll(PLAIT_ERROR_ABORTED, "aborted");
    } else if (const Interruption* failure = collectives_.Progress()) {
      lost_peer_ = failure->peer;
      FailAll(lost_peer_ >= 0 ? PLAIT_ERROR_PEER_LOST : PLAIT_ERROR_SYSTEM, failure->why.c_str());
    } else if (!collectives_.running()) {
      // Not during a collective, which may be using a pair that this would close.
      p2p_.Progress();
    }
    return true;
  }

  int Arm() { return notifier_.Arm(); }
  void Cancel(const plait_task& task) {
    if (task.fingerprint == nullptr) p2p_.Cancel(task);
  }
  void FailPeer(int peer) { p2p_.FailPeer(peer, PLAIT_ERROR_ABORTED, "aborted"); }
  void Abort() {
    aborted_ = true;
    notifier_.Notify();
  }

  void FailAll(plait_status status, const char* why) {
    if (status_ != PLAIT_OK) return;
    status_ = status;
    why_ = why;
    collectives_.Stop();
    pairs_.CloseAll();
    collectives_.Fail(status, lost_peer_, why);
    p2p_.FailAll(status, why_);
  }

 private:
  Pairs pairs_;  // First, since it checks that there are descriptors for the rest.
  Notifier notifier_;
  PointToPoint p2p_{pairs_, notifier_};
  Collectives collectives_{pairs_, notifier_};
  bool native_;
  uint64_t native_bytes_;
  std::atomic<bool> aborted_ = false;
  plait_status status_ = PLAIT_OK;
  int lost_peer_ = -1;
  std::string why_;
};

int32_t Supports(plait_transport* self, const plait_task* task) {
  if (task->provider != nullptr || !Collectives::CanRun(*task)) return 0;
  return self == nullptr || Table<Transport>::Of(self).Supports(*task) ? 1 : 0;
}

constexpr plait_option kNativeBytes{
    sizeof(plait_option), PLAIT_OPTION_SIZE, "native_bytes", "64K",
    "Gloo's own collectives take over from the core's at this size, if check is on."};
constexpr std::array<const plait_option*, 2> kOptions{&kNativeBytes, nullptr};

constexpr plait_plugin kPlugin = Table<Transport>::Fill({
    .name = "gloo",
    .version = "0.1.0",
    .wire_version = 4,
    .capabilities = PLAIT_CAPABILITY_TAGGED | PLAIT_CAPABILITY_ANY_SOURCE |
                    PLAIT_CAPABILITY_PEER_ISOLATION | PLAIT_CAPABILITY_NAN_WINS |
                    PLAIT_CAPABILITY_REPRODUCIBLE | PLAIT_CAPABILITY_SUBNORMALS,
    .options = kOptions.data(),
    .supports = Supports,
});

}  // namespace
}  // namespace plait::gloo_plugin

const plait_plugin* plait_plugin_entry(const plait_host* host) {
  plait::plugin::host = host;
  return &plait::gloo_plugin::kPlugin;
}

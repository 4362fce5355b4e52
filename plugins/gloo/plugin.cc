// The gloo backend: tagged send and receive on Gloo's TCP transport, and those of Gloo's
// collectives that beat the core's.
#include "plugins/boundary/table.h"
#include "plugins/gloo/collectives.h"
#include "plugins/gloo/transfers.h"

namespace plait::gloo_plugin {
namespace {

using namespace plait::plugin;

class Transport {
 public:
  explicit Transport(const plait_setup& setup)
      : pairs_(setup),
        // Unchecked, ranks could disagree on a length, which Gloo answers by ending the process.
        native_(setup.option_number(&setup, "check") != 0 && setup.size > 1),
        native_bytes_(setup.option_number(&setup, "native_bytes")) {}
  Transport(const Transport&) = delete;
  Transport& operator=(const Transport&) = delete;
  ~Transport() {
    if (!aborted_) transfers_.Flush();
    Shut(PLAIT_ERROR_ABORTED, "closed");
  }

  bool Supports(const plait_task& task) const { return native_ && BytesOf(task) >= native_bytes_; }

  void Post(const plait_task& task) {
    if (aborted_) Shut(PLAIT_ERROR_ABORTED, "aborted");
    if (status_ != PLAIT_OK) return CompleteWithFailure(task, status_, lost_peer_, why_.c_str());
    task.fingerprint == nullptr ? transfers_.Post(task) : collectives_.Start(task);
  }

  bool Progress() {
    if (!news_.Take() || status_ != PLAIT_OK) return false;
    if (aborted_) {
      Shut(PLAIT_ERROR_ABORTED, "aborted");
    } else if (const Interruption* failure = collectives_.Progress()) {
      lost_peer_ = failure->peer;
      Shut(lost_peer_ >= 0 ? PLAIT_ERROR_PEER_LOST : PLAIT_ERROR_SYSTEM, failure->why.c_str());
    } else if (!collectives_.running()) {
      // Not meanwhile, since it closes the pair of a peer that has left.
      transfers_.Progress();
    }
    return true;
  }

  int Arm() { return news_.Arm(); }
  void Cancel(const plait_task& task) {
    if (task.fingerprint == nullptr) transfers_.Cancel(task);
  }
  void FailPeer(int peer) { transfers_.FailPeer(peer, PLAIT_ERROR_ABORTED, "aborted"); }
  void Abort() {
    aborted_ = true;
    news_.Tell();
  }

  void Shut(plait_status status, const char* why) {
    if (status_ != PLAIT_OK) return;
    status_ = status;
    why_ = why;
    collectives_.Stop();
    pairs_.CloseAll();
    collectives_.Fail(status, lost_peer_, why);
    transfers_.FailAll(status, why_);
  }

 private:
  Pairs pairs_;  // First, since it checks that there are descriptors for the rest.
  News news_;
  Transfers transfers_{pairs_, news_};
  Collectives collectives_{pairs_, news_};
  bool native_;
  uint64_t native_bytes_;
  std::atomic<bool> aborted_ = false;
  plait_status status_ = PLAIT_OK;
  int lost_peer_ = -1;
  std::string why_;
};

int32_t Supports(plait_transport* self, const plait_task* task) {
  return task->provider == nullptr && Collectives::CanRun(*task) &&
                 (self == nullptr || Table<Transport>::Of(self).Supports(*task))
             ? 1
             : 0;
}

constexpr plait_option kNativeBytes{
    sizeof(plait_option), PLAIT_OPTION_SIZE, "native_bytes", "64K",
    "Gloo's own collectives take over from the core's at this size, if check is on."};
constexpr std::array<const plait_option*, 2> kOptions{&kNativeBytes, nullptr};

constexpr plait_plugin kPlugin = Table<Transport>::Fill({
    .name = "gloo",
    .version = "0.1.0",
    .wire_version = 2,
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

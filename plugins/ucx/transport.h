// One group's links, and the workers under them.
#pragma once

#include <atomic>
#include <functional>
#include <memory>
#include <optional>
#include <vector>

#include "plugins/boundary/timer.h"
#include "plugins/ucx/link.h"
#include "plugins/ucx/listener.h"

namespace plait::ucx {

class Transport {
 public:
  // If it cannot connect, it throws PLAIT_ERROR_UNAVAILABLE on every rank, after the same number of
  // allgathers. So "auto" can go on to another backend.
  explicit Transport(const plait_setup& setup);
  ~Transport();

  void Post(const plait_task& task);
  // Writes the sends of one post together, so that those to one peer can share a packet.
  void EndPost();
  bool Progress();
  int Arm();
  void Cancel(const plait_task& task);
  void FailPeer(int peer);
  void Abort() { aborted_ = true; }
  // Fails every task, pending or new.
  void FailAll(plait_status status, const char* why);

 private:
  // In open.cc.
  void Open(const plait_setup& setup);
  void Connect(const plait_setup& setup, const std::function<ucp_context_h()>& context,
               const std::vector<int>& partners);
  // Returns a partner that has not answered yet, if there is one.
  std::optional<int> AwaitHellos(const plait_setup& setup, const std::vector<int>& partners);

  Link& LinkTo(int peer);
  void Receive(P2pOp& receive);
  void OnPacket(std::span<const std::byte> packet);
  // Calls FailAll if `step` throws.
  template <typename Step>
  void RunOrFail(Step step);
  bool Poll();
  bool ServeLinks(bool reading);
  bool ReadMailbox();
  void Sleep(std::chrono::milliseconds most);
  void Flush();
  void Disconnect(plait_status status, const std::string& why);

  plugin::Timer timer_;
  SharedState shared_;
  std::optional<Listener> listener_;
  std::vector<Contact> contacts_;
  std::vector<std::unique_ptr<Link>> links_;
  std::vector<Link*> local_links_;

  int polls_until_all_ = 0;
  Clock::time_point mail_due_;
  int failed_arms_ = 0;
  bool timer_set_ = false;
  bool posted_sends_ = false;
  std::atomic<bool> aborted_ = false;
  plait_status status_ = PLAIT_OK;
  std::string why_;
};

}  // namespace plait::ucx

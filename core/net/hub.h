// A listener, its links, and the thread that serves them. A server derives from it, guards its own
// state with the same `mutex`, and calls Stop in its destructor. `changed` follows every event.
#pragma once

#include <cstdint>
#include <map>
#include <string_view>
#include <thread>

#include "core/net/address.h"
#include "core/net/link.h"
#include "core/os/descriptor.h"
#include "core/os/monitor.h"

namespace plait::core {

using LinkId = uint64_t;

class Hub : public virtual Monitor {
 public:
  const Address& address() const { return address_; }

 protected:
  // Listens at once. Connections wait until Start.
  explicit Hub(const Address& address);
  ~Hub() = default;

  void Start(Credentials credentials);
  // Gives queued frames a moment to leave, then closes everything.
  void Stop() PLAIT_EXCLUDES(mutex);

  LinkId Dial(const Address& address) PLAIT_REQUIRES(mutex);
  // If the link has ended, the first two do nothing and Find returns null.
  void SendFrame(LinkId link, std::string_view frame) PLAIT_REQUIRES(mutex);
  void Drop(LinkId link) PLAIT_REQUIRES(mutex);
  Link* Find(LinkId link) PLAIT_REQUIRES(mutex);
  void AwaitFlush(MutexLock& lock) PLAIT_REQUIRES(mutex);

 private:
  struct Entry {
    Link link;
    Time handshake_deadline;  // kNever for a link that this side dialed.
  };

  // These three run on the hub's thread. If OnFrame throws, the link is dropped.
  virtual void OnFrame(LinkId link, std::string_view frame) PLAIT_REQUIRES(mutex) = 0;
  virtual void OnClose(LinkId /*id*/, const Link& /*link*/) PLAIT_REQUIRES(mutex) {}
  // Runs after every event. Returns when it next wants to run.
  virtual Time OnTick(Time /*now*/) PLAIT_REQUIRES(mutex) { return kNever; }

  void Serve();
  void Accept(const Descriptor& listener, Time now) PLAIT_REQUIRES(mutex);
  void ReadFrames(LinkId id, Link& link) PLAIT_REQUIRES(mutex);
  Time Sweep(Time now) PLAIT_REQUIRES(mutex);

  ClockKeeper clock_keeper_;
  Descriptor listener_;
  Address address_;
  Descriptor local_listener_;
  Doorbell bell_;
  Credentials credentials_;
  std::map<LinkId, Entry> links_ PLAIT_GUARDED_BY(mutex);
  LinkId next_id_ PLAIT_GUARDED_BY(mutex) = 1;
  Time accept_after_ PLAIT_GUARDED_BY(mutex);
  bool stopping_ PLAIT_GUARDED_BY(mutex) = false;
  std::thread thread_;
};

}  // namespace plait::core

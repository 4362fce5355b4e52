// Watches the socket on which a worker takes TCP connections. When UCX's own thread fails to accept
// one, it closes that socket for good, and tells only its log.
#pragma once

#include <sys/types.h>

#include <optional>
#include <span>
#include <string>

#include "plugins/boundary/timer.h"

namespace plait::ucx {

class Listener {
 public:
  // From any thread: some listener of this process is about to close.
  static void OnAcceptFailure(std::string why);
  static bool AnyFailed();

  // The socket is among `descriptors`, if there is one. `alarm` rings after a failure.
  Listener(std::span<const int> descriptors, const plugin::Timer& alarm);
  Listener(const Listener&) = delete;
  Listener& operator=(const Listener&) = delete;
  ~Listener();

  // Why the socket has closed, if it has. Costs nothing until there has been a failure.
  std::optional<std::string> Failure() const;
  // Whether the socket has closed, or a failure is so recent that it may yet close.
  bool NeedsPolling() const;

 private:
  const plugin::Timer& alarm_;
  int socket_ = -1;
  ino_t inode_ = 0;
};

}  // namespace plait::ucx

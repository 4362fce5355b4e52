// A context in which Gloo's collectives can be stopped. They ignore a wait that was aborted, so
// this stands between them and the transport, keeps track of their buffers, and throws instead.
#pragma once

#include <gloo/context.h>

#include <set>
#include <string>

#include "plait/mutex.hpp"
#include "plugins/gloo/pairs.h"

namespace plait::gloo_plugin {

// What a collective throws in this context when a connection fails or it is aborted.
struct Interruption {
  int peer;
  std::string why;
};

class AbortableContext final : public gloo::Context {
 public:
  explicit AbortableContext(Pairs& pairs);

  // Thread-safe. Every later collective throws too.
  void Abort();

 private:
  class Transport;
  class WatchedBuffer;

  Mutex mutex_;
  std::set<gloo::transport::UnboundBuffer*> buffers_ PLAIT_GUARDED_BY(mutex_);
  bool aborted_ PLAIT_GUARDED_BY(mutex_) = false;
};

}  // namespace plait::gloo_plugin

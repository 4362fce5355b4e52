#include "core/net/shortage.h"

#include <cerrno>

#include "core/net/address.h"
#include "core/os/per_process.h"
#include "core/settings/settings.h"
#include "plait/mutex.hpp"

namespace plait::core {
namespace {

struct Shortage {
  Mutex mutex;
  Time first PLAIT_GUARDED_BY(mutex);
  Time last PLAIT_GUARDED_BY(mutex);
  std::string description PLAIT_GUARDED_BY(mutex);
};

}  // namespace

std::optional<std::string> NoteShortage(int error) {
  if (error != EMFILE && error != ENFILE && error != EADDRNOTAVAIL) return std::nullopt;
  Shortage& shortage = PerProcess<Shortage>();
  const MutexLock lock(shortage.mutex);
  const Time now = Clock::now();
  if (now - shortage.last > kShortageGap) shortage.first = now;
  shortage.last = now;
  return shortage.description =
             Cat("cannot connect to another rank: ",
                 error == EADDRNOTAVAIL ? std::string(kOutOfPorts) : ErrorText(error));
}

std::optional<std::string> LastingShortage() {
  Shortage& shortage = PerProcess<Shortage>();
  const MutexLock lock(shortage.mutex);
  if (shortage.last - shortage.first < kLastingShortage) return std::nullopt;
  if (Clock::now() - shortage.last > kShortageGap) return std::nullopt;
  return shortage.description;
}

}  // namespace plait::core

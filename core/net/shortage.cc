#include "core/net/shortage.h"

#include <mutex>

#include "core/net/address.h"
#include "core/os/per_process.h"

namespace plait::core {
namespace {

// Tries come more often than this while a shortage goes on.
constexpr auto kShortageGap = 500ms;
constexpr auto kShortagePatience = 1s;

struct Shortage {
  std::mutex mutex;
  Time first;
  Time last;
  std::string description;
};

}  // namespace

std::optional<std::string> NoteShortage(int error) {
  if (error != EMFILE && error != ENFILE && error != EADDRNOTAVAIL) return std::nullopt;
  Shortage& shortage = PerProcess<Shortage>();
  const std::lock_guard lock(shortage.mutex);
  const Time now = Clock::now();
  if (now - shortage.last > kShortageGap) shortage.first = now;
  shortage.last = now;
  return shortage.description =
             Cat("cannot connect to another rank: ",
                 error == EADDRNOTAVAIL ? std::string(kOutOfPorts) : ErrorText(error));
}

std::optional<std::string> LastingShortage() {
  Shortage& shortage = PerProcess<Shortage>();
  const std::lock_guard lock(shortage.mutex);
  if (shortage.last - shortage.first < kShortagePatience) return std::nullopt;
  if (Clock::now() - shortage.last > kShortageGap) return std::nullopt;
  return shortage.description;
}

}  // namespace plait::core

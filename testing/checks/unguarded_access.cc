#include "plait/mutex.hpp"

struct Counter {
  void IncrementWithoutTheLock() { ++count; }

  plait::Mutex mutex;
  int count PLAIT_GUARDED_BY(mutex) = 0;
};

// Gloo installs its tcp/pair.h, but not this header, which that one includes. These declarations
// let it compile. The plugin uses neither type, and no member of a pair that comes after one.
#pragma once

#include <memory>

namespace gloo {

template <typename T>
class NonOwningPtr;

template <typename T>
class WeakNonOwningPtr {
  std::weak_ptr<T> target_;
};

}  // namespace gloo

#include "pytorch/csrc/store.h"

#include <algorithm>
#include <thread>

namespace plait::pytorch {
namespace {

using Value = std::vector<uint8_t>;
using StoreHandle = c10::intrusive_ptr<c10d::Store>;

thread_local std::string last_store_error;

Value ValueOf(const void* data, uint64_t bytes) {
  const auto* const first = static_cast<const uint8_t*>(data);
  return {first, first + bytes};
}

template <typename Body>
plait_status UseStore(void* self, Body body) noexcept {
  try {
    return body(**static_cast<StoreHandle*>(self));
  } catch (const c10::Error& error) {
    last_store_error = error.what_without_backtrace();
  } catch (const std::exception& error) {
    last_store_error = error.what();
  }
  return PLAIT_ERROR_SYSTEM;
}

// PyTorch's get waits for a missing key. Its compare-and-set answers with what was expected.
plait_status GetNow(c10d::Store& store, const char* key, plait_sink sink, void* context) {
  constexpr std::string_view kAbsent = "no value of Plait's";
  const Value absent = ValueOf(kAbsent.data(), kAbsent.size());
  const Value value = store.compareSet(key, absent, absent);
  if (value == absent) return PLAIT_ERROR_NOT_FOUND;
  sink(context, value.data(), value.size());
  return PLAIT_OK;
}

// PyTorch's wait would keep every other thread from the store.
plait_status Poll(c10d::Store& store, const char* key, uint64_t timeout_ms) {
  using namespace std::chrono;
  const nanoseconds start = Deadline();
  const nanoseconds end(plait_deadline_ns(timeout_ms));
  while (!store.check({key})) {
    const nanoseconds now = Deadline();
    if (now >= end) return PLAIT_ERROR_TIMEOUT;
    std::this_thread::sleep_for(std::clamp<nanoseconds>((now - start) / 8, 200us, 200ms));
  }
  return PLAIT_OK;
}

constexpr plait_store_functions kStoreFunctions{
    .struct_size = sizeof(plait_store_functions),
    .set =
        [](void* self, const char* key, const void* value, uint64_t bytes) {
          return UseStore(self, [&](c10d::Store& store) {
            store.set(key, ValueOf(value, bytes));
            return PLAIT_OK;
          });
        },
    .get =
        [](void* self, const char* key, plait_sink sink, void* context) {
          return UseStore(self,
                          [&](c10d::Store& store) { return GetNow(store, key, sink, context); });
        },
    .add =
        [](void* self, const char* key, int64_t amount, int64_t* total) {
          return UseStore(self, [&](c10d::Store& store) {
            *total = store.add(key, amount);
            return PLAIT_OK;
          });
        },
    .compare_set =
        [](void* self, const char* key, const void* expected, uint64_t expected_bytes,
           const void* value, uint64_t bytes, int32_t* swapped) {
          return UseStore(self, [&](c10d::Store& store) {
            const Value wanted = ValueOf(value, bytes);
            *swapped =
                store.compareSet(key, ValueOf(expected, expected_bytes), wanted) == wanted ? 1 : 0;
            return PLAIT_OK;
          });
        },
    .wait =
        [](void* self, const char* key, uint64_t timeout_ms) {
          return UseStore(self, [&](c10d::Store& store) { return Poll(store, key, timeout_ms); });
        },
    .remove =
        [](void* self, const char* key) {
          return UseStore(self, [&](c10d::Store& store) {
            store.deleteKey(key);
            return PLAIT_OK;
          });
        },
    .error_message = [](void* /*self*/) { return last_store_error.c_str(); },
    .destroy = [](void* self) { delete static_cast<StoreHandle*>(self); },
};

}  // namespace

Store WrapStore(c10::intrusive_ptr<c10d::Store> store) {
  auto owned = std::make_unique<StoreHandle>(std::move(store));
  plait_store* wrapped = nullptr;
  Check(plait_store_wrap(&kStoreFunctions, owned.get(), &wrapped));
  std::ignore = owned.release();
  return Store(wrapped);
}

}  // namespace plait::pytorch

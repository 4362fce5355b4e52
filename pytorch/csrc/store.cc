// Wraps PyTorch's store as Plait's.
#include <algorithm>
#include <thread>

#include "pytorch/csrc/backend.h"

namespace plait::pytorch {
namespace {

using Value = std::vector<uint8_t>;
using StoreHandle = c10::intrusive_ptr<c10d::Store>;

thread_local std::string last_store_error;

Value ValueOf(const void* data, uint64_t bytes) {
  const auto* const first = static_cast<const uint8_t*>(data);
  return {first, first + bytes};
}

// `Function`, whose first argument is PyTorch's store, as an entry of plait_store_functions.
template <auto Function, typename... Arguments>
plait_status OnStore(void* self, Arguments... arguments) noexcept {
  try {
    return Function(**static_cast<StoreHandle*>(self), arguments...);
  } catch (const c10::Error& error) {
    last_store_error = error.what_without_backtrace();
  } catch (const std::exception& error) {
    last_store_error = error.what();
  }
  return PLAIT_ERROR_SYSTEM;
}

plait_status Set(c10d::Store& store, const char* key, const void* value, uint64_t bytes) {
  store.set(key, ValueOf(value, bytes));
  return PLAIT_OK;
}

plait_status Add(c10d::Store& store, const char* key, int64_t amount, int64_t* total) {
  *total = store.add(key, amount);
  return PLAIT_OK;
}

plait_status CompareSet(c10d::Store& store, const char* key, const void* expected,
                        uint64_t expected_bytes, const void* value, uint64_t bytes,
                        int32_t* swapped) {
  const Value wanted = ValueOf(value, bytes);
  *swapped = store.compareSet(key, ValueOf(expected, expected_bytes), wanted) == wanted ? 1 : 0;
  return PLAIT_OK;
}

plait_status Remove(c10d::Store& store, const char* key) {
  store.deleteKey(key);
  return PLAIT_OK;
}

// PyTorch's get waits for a missing key, but its compareSet returns the expected value at once.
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
    .set = OnStore<Set>,
    .get = OnStore<GetNow>,
    .add = OnStore<Add>,
    .compare_set = OnStore<CompareSet>,
    .wait = OnStore<Poll>,
    .remove = OnStore<Remove>,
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

// The plait_store_ functions.
#include "core/abi/handles.h"
#include "core/abi/sized.h"
#include "core/registry/options.h"

using namespace plait::core;

namespace {

constexpr uint64_t kDefaultTimeoutMs = uint64_t{5} * 60 * 1000;

uint64_t TimeoutOrDefault(uint64_t ms) { return ms != 0 ? ms : kDefaultTimeoutMs; }

Store& StoreOf(plait_store* store) { return *Use(store, "the store").store; }

std::string_view Value(const void* data, uint64_t bytes) {
  CheckValueSize(bytes);
  return bytes == 0 ? ""
                    : std::string_view(static_cast<const char*>(NotNull(data, "value")), bytes);
}

template <typename Make>
plait_status MakeStore(plait_store** out, Make make) {
  return Guard([&] {
    NotNull(out, "the store's out-parameter");
    const std::shared_ptr<Store> store = make();
    *out = new plait_store{.store = store, .url = store->url()};
  });
}

}  // namespace

plait_status plait_store_open(const plait_store_config* config, plait_store** store) {
  return MakeStore(store, [&] {
    const plait_store_config fields = ReadSized(config, "plait_store_config");
    return OpenStore(StoreUrl::Parse(NotNull(fields.url, "url")),
                     {.timeout_ms = TimeoutOrDefault(fields.timeout_ms),
                      .serve = fields.serve != 0,
                      .secret = Secret(CoreOptionFromEnvironment("auth") != 0)});
  });
}

plait_status plait_store_wrap(const plait_store_functions* functions, void* self,
                              plait_store** store) {
  return MakeStore(store, [&] {
    return WrapStore(ReadSized(functions, "plait_store_functions", UnknownFields::kIgnore), self);
  });
}

plait_status plait_store_prefix(plait_store* base, const char* prefix, plait_store** store) {
  return MakeStore(
      store, [&] { return PrefixStore(Use(base, "the store").store, NotNull(prefix, "prefix")); });
}

void plait_store_destroy(plait_store* store) { Destroy(store); }

const char* plait_store_url(const plait_store* store) {
  return store != nullptr ? store->url.c_str() : "";
}

plait_status plait_store_set(plait_store* store, const char* key, const void* value,
                             uint64_t bytes) {
  return Guard([&] { StoreOf(store).Set(NotNull(key, "key"), Value(value, bytes)); });
}

plait_status plait_store_get(plait_store* store, const char* key, plait_sink sink, void* context) {
  return Guard([&] {
    const std::optional<std::string> value = StoreOf(store).Get(NotNull(key, "key"));
    if (!value) Fail(PLAIT_ERROR_NOT_FOUND, "the store has no key ", Quote(key));
    NotNull(sink, "sink")(context, value->data(), value->size());
  });
}

plait_status plait_store_add(plait_store* store, const char* key, int64_t amount, int64_t* total) {
  return Guard([&] {
    const int64_t sum = StoreOf(store).Add(NotNull(key, "key"), amount);
    if (total != nullptr) *total = sum;
  });
}

plait_status plait_store_compare_set(plait_store* store, const char* key, const void* expected,
                                     uint64_t expected_bytes, const void* value, uint64_t bytes,
                                     int32_t* swapped) {
  return Guard([&] {
    NotNull(swapped, "swapped");
    std::optional<std::string_view> before;
    if (expected != nullptr || expected_bytes != 0) before = Value(expected, expected_bytes);
    *swapped = StoreOf(store).CompareSet(NotNull(key, "key"), before, Value(value, bytes)) ? 1 : 0;
  });
}

plait_status plait_store_wait(plait_store* store, const char* key, uint64_t timeout_ms) {
  return Guard([&] {
    if (StoreOf(store).Wait(NotNull(key, "key"), TimeoutOrDefault(timeout_ms))) return;
    Fail(PLAIT_ERROR_TIMEOUT, "nobody set the store's key ", Quote(key), " within ",
         TimeoutOrDefault(timeout_ms), " ms");
  });
}

plait_status plait_store_remove(plait_store* store, const char* key) {
  return Guard([&] { StoreOf(store).Remove(NotNull(key, "key")); });
}

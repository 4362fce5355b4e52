// A header-only C++20 view of plait.h, which documents the behavior. Failures throw plait::Error.
#ifndef PLAIT_PLAIT_HPP_
#define PLAIT_PLAIT_HPP_

#include <array>
#include <chrono>
#include <cstdint>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <type_traits>
#include <vector>

#include "plait/error.hpp"
#include "plait/plait.h"

namespace plait {

inline void Check(plait_status status) {
  if (status != PLAIT_OK) throw Error(status, plait_error_message());
}

// See plait_deadline_ns.
inline std::chrono::nanoseconds Deadline(std::chrono::milliseconds timeout = {}) {
  return std::chrono::nanoseconds(plait_deadline_ns(timeout.count() > 0 ? timeout.count() : 0));
}

namespace detail {

template <typename T, auto Destroy>
using Handle = std::unique_ptr<T, std::integral_constant<decltype(Destroy), Destroy>>;

inline void AssignString(void* context, const void* data, uint64_t bytes) {
  *static_cast<std::string*>(context) = std::string_view(static_cast<const char*>(data), bytes);
}

// Zero would mean the default, so a duration that has run out becomes the shortest one.
inline uint64_t Timeout(std::chrono::milliseconds duration) {
  return duration.count() < 1 ? 1 : static_cast<uint64_t>(duration.count());
}

}  // namespace detail

// The element type of a C++ arithmetic type, or of std::byte.
template <typename T>
constexpr plait_type TypeOf() {
  if constexpr (std::is_same_v<T, std::byte>) {
    return PLAIT_BYTE;
  } else if constexpr (std::is_same_v<T, bool>) {
    return PLAIT_BOOL;
  } else if constexpr (std::is_same_v<T, float>) {
    return PLAIT_FLOAT32;
  } else if constexpr (std::is_same_v<T, double>) {
    return PLAIT_FLOAT64;
  } else {
    static_assert(std::is_integral_v<T> && sizeof(T) <= 8, "move other types as bytes");
    constexpr plait_type kSigned = sizeof(T) == 1   ? PLAIT_INT8
                                   : sizeof(T) == 2 ? PLAIT_INT16
                                   : sizeof(T) == 4 ? PLAIT_INT32
                                                    : PLAIT_INT64;
    return std::is_signed_v<T> ? kSigned : kSigned + 1;
  }
}

// Fills in a plait_op: Op(PLAIT_REDUCE).Buffers(in, out, n).Peer(0).Reduction(PLAIT_MAX).
struct Op : plait_op {
  explicit Op(plait_kind op_kind) : plait_op{sizeof(plait_op), op_kind} {}

  template <typename T>
  Op& Buffers(const T* in, T* out, uint64_t elements) {
    return Buffers(in, out, elements, TypeOf<T>());
  }
  Op& Buffers(const void* in, void* out, uint64_t elements, plait_type element_type) {
    input = in;
    output = out;
    count = elements;
    type = element_type;
    return *this;
  }
  Op& Reduction(plait_reduction value) {
    reduction = value;
    return *this;
  }
  Op& Peer(int32_t rank) {
    peer = rank;
    return *this;
  }
  Op& Tag(uint32_t value) {
    tag = value;
    return *this;
  }
  Op& InputBlocks(const uint64_t* counts, const uint64_t* offsets = nullptr) {
    input_counts = counts;
    input_offsets = offsets;
    return *this;
  }
  Op& OutputBlocks(const uint64_t* counts, const uint64_t* offsets = nullptr) {
    output_counts = counts;
    output_offsets = offsets;
    return *this;
  }
  Op& On(const plait_memory_provider* memory, int32_t device_number, void* device_stream) {
    provider = memory;
    device = device_number;
    stream = device_stream;
    return *this;
  }
  Op& Timeout(std::chrono::milliseconds duration) {
    timeout_ms = detail::Timeout(duration);
    return *this;
  }
};

template <typename T>
Op Allreduce(const T* input, T* output, uint64_t count, plait_reduction reduction = PLAIT_SUM) {
  return Op(PLAIT_ALLREDUCE).Buffers(input, output, count).Reduction(reduction);
}
template <typename T>
Op Broadcast(T* data, uint64_t count, int32_t root) {
  return Op(PLAIT_BROADCAST).Buffers(data, data, count).Peer(root);
}
template <typename T>
Op Allgather(const T* input, T* output, uint64_t count) {
  return Op(PLAIT_ALLGATHER).Buffers(input, output, count);
}
template <typename T>
Op Send(const T* data, uint64_t count, int32_t peer, uint32_t tag = 0) {
  return Op(PLAIT_SEND).Buffers<T>(data, nullptr, count).Peer(peer).Tag(tag);
}
template <typename T>
Op Recv(T* data, uint64_t count, int32_t peer, uint32_t tag = 0) {
  return Op(PLAIT_RECV).Buffers<T>(nullptr, data, count).Peer(peer).Tag(tag);
}

// Destroying a pending request lets its operation go on.
class Request {
 public:
  explicit Request(plait_request* request) : handle_(request) {}

  plait_result Wait() {
    plait_result result{sizeof(plait_result)};
    Check(plait_request_wait(get(), &result));
    return result;
  }
  // Nothing if the operation is still under way.
  std::optional<plait_result> WaitFor(std::chrono::milliseconds patience) {
    plait_result result{sizeof(plait_result)};
    const uint64_t ms = patience.count() < 0 ? 0 : static_cast<uint64_t>(patience.count());
    const plait_status status = plait_request_wait_for(get(), ms, &result);
    if (status == PLAIT_PENDING) return std::nullopt;
    Check(status);
    return result;
  }
  std::optional<plait_result> Test() { return WaitFor({}); }
  void WaitEnqueued() { Check(plait_request_wait_enqueued(get(), PLAIT_NO_TIMEOUT, nullptr)); }
  // From now.
  void SetTimeout(std::chrono::milliseconds timeout) {
    Check(plait_request_set_timeout(get(), detail::Timeout(timeout)));
  }

  plait_request* get() const { return handle_.get(); }

 private:
  detail::Handle<plait_request, plait_request_destroy> handle_;
};

class Store {
 public:
  explicit Store(plait_store* store) : handle_(store) {}

  static Store Open(const std::string& url) { return Make({sizeof(plait_store_config), 0}, url); }
  static Store Serve(const std::string& url) { return Make({sizeof(plait_store_config), 1}, url); }

  Store Prefix(const std::string& prefix) const {
    plait_store* store = nullptr;
    Check(plait_store_prefix(get(), prefix.c_str(), &store));
    return Store(store);
  }
  void Set(const std::string& key, std::string_view value) {
    Check(plait_store_set(get(), key.c_str(), value.data(), value.size()));
  }
  std::optional<std::string> Get(const std::string& key) {
    std::string value;
    const plait_status status = plait_store_get(get(), key.c_str(), detail::AssignString, &value);
    if (status == PLAIT_ERROR_NOT_FOUND) return std::nullopt;
    Check(status);
    return value;
  }
  int64_t Add(const std::string& key, int64_t amount) {
    int64_t total = 0;
    Check(plait_store_add(get(), key.c_str(), amount, &total));
    return total;
  }
  bool CompareSet(const std::string& key, const std::optional<std::string>& expected,
                  std::string_view value) {
    int32_t swapped = 0;
    Check(plait_store_compare_set(get(), key.c_str(), expected ? expected->data() : nullptr,
                                  expected ? expected->size() : 0, value.data(), value.size(),
                                  &swapped));
    return swapped != 0;
  }
  void Wait(const std::string& key, std::chrono::milliseconds timeout) {
    Check(plait_store_wait(get(), key.c_str(), detail::Timeout(timeout)));
  }
  void Remove(const std::string& key) { Check(plait_store_remove(get(), key.c_str())); }

  std::string url() const { return plait_store_url(get()); }
  plait_store* get() const { return handle_.get(); }

 private:
  static Store Make(plait_store_config config, const std::string& url) {
    config.url = url.c_str();
    plait_store* store = nullptr;
    Check(plait_store_open(&config, &store));
    return Store(store);
  }

  detail::Handle<plait_store, plait_store_destroy> handle_;
};

// As plait_group_config. Empty and zero fields take their defaults.
struct GroupConfig {
  std::string name{};
  std::string backend{};
  std::string options{};
  std::chrono::milliseconds timeout{};
  std::string rendezvous{};
  const Store* store = nullptr;
  int32_t rank = 0;
  int32_t size = 0;
};

class Group {
 public:
  explicit Group(plait_group* group) : handle_(group) {}

  static Group Create(const GroupConfig& config = {}) { return Make(config, plait_group_create); }
  Group Subgroup(const std::vector<int32_t>& ranks, const GroupConfig& config = {}) const {
    return Make(config, plait_group_subgroup, get(), ranks.data(),
                static_cast<int32_t>(ranks.size()));
  }
  // False when the color is PLAIT_NO_COLOR.
  Group Split(int32_t color, int32_t key, const GroupConfig& config = {}) const {
    return Make(config, plait_group_split, get(), color, key);
  }
  Group Shrink(const GroupConfig& config = {}) const {
    return Make(config, plait_group_shrink, get());
  }

  void Listen(const GroupConfig& config = {}) const {
    const plait_group_config fields = Fields(config);
    Check(plait_group_listen(get(), &fields));
  }
  static Group Join(const GroupConfig& config = {}) { return Make(config, plait_group_join); }
  Group Merge(const GroupConfig& config) const { return Make(config, plait_group_merge, get()); }
  int32_t Waiting(std::chrono::milliseconds patience = {}) const {
    int32_t count = 0;
    Check(plait_group_waiting(get(), patience.count() > 0 ? patience.count() : 0, &count));
    return count;
  }
  // False when nobody waits.
  [[nodiscard]] Group Admit(std::chrono::milliseconds timeout = {}) const {
    plait_group* group = nullptr;
    Check(plait_group_admit(get(), timeout.count() == 0 ? 0 : detail::Timeout(timeout), &group));
    return Group(group);
  }

  plait_result Run(const plait_op& op) const {
    plait_result result{sizeof(plait_result)};
    Check(plait_group_run(get(), &op, &result));
    return result;
  }
  [[nodiscard]] Request Post(const plait_op& op) const {
    plait_request* request = nullptr;
    Check(plait_group_post(get(), &op, &request));
    return Request(request);
  }
  [[nodiscard]] std::vector<Request> PostBatch(std::span<const Op> ops) const {
    std::vector<const plait_op*> pointers;
    pointers.reserve(ops.size());
    for (const Op& op : ops) pointers.push_back(&op);
    std::vector<plait_request*> handles(ops.size());
    Check(plait_group_post_batch(get(), pointers.data(), ops.size(), handles.data()));
    return {handles.begin(), handles.end()};
  }
  void Barrier() const { Run(Op(PLAIT_BARRIER)); }
  void Abort(const std::string& reason = {}) const {
    Check(plait_group_abort(get(), reason.c_str()));
  }

  // The number in `to` of this group's `rank`; nothing if it is not a member there.
  std::optional<int32_t> Translate(int32_t rank, const Group& to) const {
    int32_t translated = 0;
    const plait_status status = plait_group_translate(get(), rank, to.get(), &translated);
    if (status == PLAIT_ERROR_NOT_MEMBER) return std::nullopt;
    Check(status);
    return translated;
  }

  std::vector<int32_t> LostRanks() const {
    std::vector<int32_t> ranks(size());
    int32_t count = 0;
    Check(plait_group_lost_ranks(get(), ranks.data(), &count));
    ranks.resize(count);
    return ranks;
  }

  std::array<uint8_t, PLAIT_KEY_BYTES> Key() const {
    std::array<uint8_t, PLAIT_KEY_BYTES> key{};
    Check(plait_group_key(get(), key.data()));
    return key;
  }

  int32_t Device(const plait_memory_provider* provider) const {
    int32_t device = 0;
    Check(plait_group_device(get(), provider, &device));
    return device;
  }

  int32_t rank() const { return plait_group_rank(get()); }
  int32_t size() const { return plait_group_size(get()); }
  std::string backend() const { return plait_group_backend(get()); }
  uint64_t capabilities() const { return plait_group_capabilities(get()); }
  plait_group* get() const { return handle_.get(); }
  explicit operator bool() const { return handle_ != nullptr; }

 private:
  static plait_group_config Fields(const GroupConfig& config) {
    return {.struct_size = sizeof(plait_group_config),
            .reserved = 0,
            .name = config.name.c_str(),
            .backend = config.backend.c_str(),
            .options = config.options.c_str(),
            .timeout_ms = config.timeout.count() == 0 ? 0 : detail::Timeout(config.timeout),
            .rendezvous = config.rendezvous.c_str(),
            .store = config.store != nullptr ? config.store->get() : nullptr,
            .rank = config.rank,
            .size = config.size};
  }
  template <typename Function, typename... Arguments>
  static Group Make(const GroupConfig& config, Function function, Arguments... arguments) {
    const plait_group_config fields = Fields(config);
    plait_group* group = nullptr;
    Check(function(arguments..., &fields, &group));
    return Group(group);
  }

  detail::Handle<plait_group, plait_group_destroy> handle_;
};

// The one that a backend has; its functions are in plugin.h.
inline const plait_memory_provider* MemoryProviderOf(const std::string& backend) {
  const void* table = nullptr;
  Check(plait_backend_extension(backend.c_str(), PLAIT_MEMORY_PROVIDER_EXTENSION, &table));
  return static_cast<const plait_memory_provider*>(table);
}

// Owns memory from plait_alloc.
template <typename T>
using SharedArray = std::unique_ptr<T[], std::integral_constant<decltype(&plait_free), plait_free>>;

template <typename T>
SharedArray<T> Allocate(uint64_t count) {
  static_assert(std::is_trivially_copyable_v<T>);
  void* memory = nullptr;
  Check(plait_alloc(count > UINT64_MAX / sizeof(T) ? UINT64_MAX : count * sizeof(T), &memory));
  return SharedArray<T>(static_cast<T*>(memory));
}

}  // namespace plait

#endif  // PLAIT_PLAIT_HPP_

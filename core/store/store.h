// The key-value stores through which ranks find each other; see plait.h for their behavior.
#pragma once

#include <cstdint>
#include <memory>
#include <optional>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "core/net/link.h"
#include "plait/plait.h"

namespace plait::core {

constexpr size_t kMaxKeyBytes = 4096;
constexpr uint64_t kMaxValueBytes = uint64_t{64} << 20;

struct StoreRequest {
  enum class Verb : uint8_t { kSet, kGet, kAdd, kCompareSet, kWait, kRemove };

  Verb verb;
  std::string_view key;
  std::string_view value{};
  std::optional<std::string_view> expected{};
  int64_t amount = 0;
  uint64_t timeout_ms = 0;
};

struct StoreReply {
  bool ok = true;  // The key was found, swapped, or came in time.
  std::string value{};
  int64_t total = 0;
};

// A dialer that a listener rejected for having the wrong secret.
struct AuthFailure {
  // Nothing unless that is why `link` ended. Loopback means another user, who is never a rank.
  static std::optional<AuthFailure> Of(const Link& link) {
    if (link.close_reason() != CloseReason::kWrongSecret || link.kind() == LinkKind::kLoopback)
      return {};
    return AuthFailure{link.dialer(), Clock::now(), link.Explain()};
  }

  DialerId dialer;
  Time time;
  std::string reason;
};

// Thread-safe.
class Store {
 public:
  using Verb = StoreRequest::Verb;

  virtual ~Store() = default;

  void Set(std::string_view key, std::string_view value) { Execute({Verb::kSet, key, value}); }
  std::optional<std::string> Get(std::string_view key) {
    StoreReply reply = Execute({Verb::kGet, key});
    return reply.ok ? std::optional(std::move(reply.value)) : std::nullopt;
  }
  int64_t Add(std::string_view key, int64_t amount) {
    return Execute({.verb = Verb::kAdd, .key = key, .amount = amount}).total;
  }
  bool CompareSet(std::string_view key, std::optional<std::string_view> expected,
                  std::string_view value) {
    return Execute({Verb::kCompareSet, key, value, expected}).ok;
  }
  // False if the key did not come in time.
  bool Wait(std::string_view key, uint64_t timeout_ms) {
    return Execute({.verb = Verb::kWait, .key = key, .timeout_ms = timeout_ms}).ok;
  }
  void Remove(std::string_view key) { Execute({Verb::kRemove, key}); }

  // Checks the limits, then carries the request out.
  StoreReply Execute(const StoreRequest& request);

  virtual std::string url() const { return {}; }
  // The address of this host on its way to the store, if the store is on the network.
  virtual std::optional<Address> route() const { return std::nullopt; }
  // The latest few, if this process serves the store.
  virtual std::vector<AuthFailure> auth_failures() const { return {}; }

 private:
  virtual StoreReply Perform(const StoreRequest& request) = 0;
};

void CheckValueSize(uint64_t bytes);

struct StoreUrl {
  static StoreUrl Parse(std::string_view url);

  std::optional<HostPort> tcp;
  std::string path;
};

// All but the timeout are for tcp:// only.
struct StoreSettings {
  uint64_t timeout_ms;
  bool serve = false;
  // Whether other hosts must reach a store that is served at "localhost".
  bool serve_everywhere = false;
  // Whether to give up if nothing listens yet, for a caller that tries again by itself.
  bool dial_once = false;
  Secret secret{};
  DialerId dialer{};
};

// The first of the name's addresses that is this host's, or else every address.
Address AddressToServe(const HostPort& name, bool everywhere);

std::shared_ptr<Store> OpenStore(const StoreUrl& url, const StoreSettings& settings);
std::shared_ptr<Store> OpenTcpStore(const HostPort& address, const StoreSettings& settings);
std::shared_ptr<Store> OpenFileStore(const std::string& path, uint64_t timeout_ms);
std::shared_ptr<Store> WrapStore(const plait_store_functions& functions, void* self);
std::shared_ptr<Store> PrefixStore(std::shared_ptr<Store> base, std::string_view prefix);

}  // namespace plait::core

#include "core/store/store.h"

#include <utility>

namespace plait::core {
namespace {

class Prefixed : public Store {
 public:
  Prefixed(std::shared_ptr<Store> base, std::string_view prefix)
      : base_(std::move(base)), prefix_(Cat(prefix, "/")) {}

  std::string url() const override { return base_->url(); }
  std::optional<Address> route() const override { return base_->route(); }
  std::vector<AuthFailure> auth_failures() const override { return base_->auth_failures(); }

 private:
  StoreReply Perform(const StoreRequest& request) override {
    const std::string key = Cat(prefix_, request.key);
    StoreRequest prefixed = request;
    prefixed.key = key;
    return base_->Execute(prefixed);
  }

  std::shared_ptr<Store> base_;
  std::string prefix_;
};

}  // namespace

void CheckValueSize(uint64_t bytes) {
  if (bytes > kMaxValueBytes) {
    Fail(PLAIT_ERROR_LIMIT, "a store value of ", bytes, " bytes is over the limit of ",
         kMaxValueBytes, "; send it through a group");
  }
}

StoreReply Store::Execute(const StoreRequest& request) {
  if (request.key.empty()) Fail(PLAIT_ERROR_INVALID, "the store key is empty; give it a name");
  if (request.key.size() > kMaxKeyBytes) {
    Fail(PLAIT_ERROR_LIMIT, "a store key of ", request.key.size(),
         " bytes, with its prefixes, is over the limit of ", kMaxKeyBytes);
  }
  CheckValueSize(std::max(request.value.size(), request.expected.value_or("").size()));
  return Perform(request);
}

StoreUrl StoreUrl::Parse(std::string_view url) {
  url = Trim(url);
  const size_t mark = url.find("://");
  const std::string scheme = mark == std::string_view::npos ? "" : Fold(url.substr(0, mark));
  std::string_view rest = url.substr(scheme.empty() ? 0 : mark + 3);
  if (scheme == "tcp") {
    if (rest.ends_with('/')) rest.remove_suffix(1);
    return {.tcp = HostPort::Parse(rest)};
  }
  if (scheme == "file" && !rest.empty()) return {.path = std::string(rest)};
  Fail(PLAIT_ERROR_INVALID, Quote(url),
       " is not a store's address; write tcp://HOST:PORT or file://PATH, or env:// for a group");
}

std::shared_ptr<Store> OpenStore(const StoreUrl& url, const StoreSettings& settings) {
  return url.tcp ? OpenTcpStore(*url.tcp, settings) : OpenFileStore(url.path, settings.timeout_ms);
}

std::shared_ptr<Store> PrefixStore(std::shared_ptr<Store> base, std::string_view prefix) {
  return std::make_shared<Prefixed>(std::move(base), prefix);
}

}  // namespace plait::core

// A store that the caller supplies as a table of C functions.
#include "core/net/wire.h"
#include "core/operation/traits.h"
#include "core/store/store.h"

namespace plait::core {
namespace {

class Wrapped : public Store {
 public:
  Wrapped(const plait_store_functions& functions, void* self) : call_(functions), self_(self) {}
  Wrapped(const Wrapped&) = delete;
  Wrapped& operator=(const Wrapped&) = delete;
  ~Wrapped() override {
    if (call_.destroy != nullptr) call_.destroy(self_);
  }

 private:
  StoreReply Perform(const StoreRequest& request) override {
    const std::string key(request.key);
    StoreReply reply;
    const plait_status status = Dispatch(request, key.c_str(), reply);
    if (status == PLAIT_OK) return reply;
    if ((request.verb == Verb::kGet && status == PLAIT_ERROR_NOT_FOUND) ||
        (request.verb == Verb::kWait && status == PLAIT_ERROR_TIMEOUT)) {
      return {false};
    }
    const char* why = call_.error_message != nullptr ? call_.error_message(self_) : nullptr;
    Fail(KnownFailure(status), "the caller's store failed on the key ", Quote(key), ": ",
         why != nullptr ? why : kStatuses[KnownFailure(status)].name);
  }

  plait_status Dispatch(const StoreRequest& request, const char* key, StoreReply& reply) const {
    const std::string_view value = request.value;
    switch (request.verb) {
      case Verb::kSet:
        return call_.set(self_, key, value.data(), value.size());
      case Verb::kGet:
        return call_.get(
            self_, key,
            [](void* context, const void* data, uint64_t bytes) {
              static_cast<StoreReply*>(context)->value =
                  std::string_view(static_cast<const char*>(data), bytes);
            },
            &reply);
      case Verb::kAdd:
        return call_.add(self_, key, request.amount, &reply.total);
      case Verb::kCompareSet: {
        const std::string_view expected = request.expected.value_or(std::string_view());
        int32_t swapped = 0;
        const plait_status status = call_.compare_set(self_, key, expected.data(), expected.size(),
                                                      value.data(), value.size(), &swapped);
        reply.ok = swapped != 0;
        return status;
      }
      case Verb::kWait:
        return call_.wait(self_, key, request.timeout_ms);
      case Verb::kRemove:
        return call_.remove(self_, key);
    }
    Reader::Malformed();
  }

  plait_store_functions call_;
  void* self_;
};

}  // namespace

std::shared_ptr<Store> WrapStore(const plait_store_functions& functions, void* self) {
  const auto require = [](auto function, const char* name) {
    if (function != nullptr) return;
    Fail(PLAIT_ERROR_INVALID, "plait_store_functions.", name, " is null; a store needs it");
  };
  require(functions.set, "set");
  require(functions.get, "get");
  require(functions.add, "add");
  require(functions.compare_set, "compare_set");
  require(functions.wait, "wait");
  require(functions.remove, "remove");
  return std::make_shared<Wrapped>(functions, self);
}

}  // namespace plait::core

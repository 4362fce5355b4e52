#include "rpc/replier.h"

#include <utility>

#include "rpc/worker.h"

namespace plait::rpc::detail {
namespace {

class MessageValue final : public Value {
 public:
  explicit MessageValue(Message message) : message_(std::move(message)) {}
  Message Encode() const override { return message_; }

 private:
  Message message_;
};

}  // namespace

Replier::Replier(Worker& worker, int32_t caller, const Frame& request, std::shared_ptr<Owned> owned)
    : worker_(worker.weak_from_this()),
      caller_(caller),
      call_(request.call),
      context_(request.is_constant != 0 ? 0 : request.context),
      owned_(std::move(owned)) {}

Replier::~Replier() {
  if (!is_answered_) {
    Fail({PLAIT_ERROR_SYSTEM, "", "the function dropped its reply without answering"});
  }
}

std::shared_ptr<Worker> Replier::Claim() {
  return is_answered_.exchange(true) ? nullptr : worker_.lock();
}

void Replier::Send(Message result) {
  if (is_answered_) return;
  Send(std::make_shared<MessageValue>(std::move(result)));
}

void Replier::Send(std::shared_ptr<const Value> result) {
  const std::shared_ptr<Worker> worker = Claim();
  if (!worker) return;
  try {
    if (!result) throw Error(PLAIT_ERROR_INVALID, "the function answered with a null value");
    if (owned_) {
      worker->references.Resolve(*std::exchange(owned_, nullptr), std::move(result), std::nullopt);
      return worker->Tell(caller_, {.kind = Kind::kReply, .call = call_});
    }
    const ContextScope scope(context_);
    worker->Send(caller_, {.kind = Kind::kReply, .call = call_, .context = context_},
                 result->Encode());
  } catch (...) {
    Refuse(*worker, Failure::Of(std::current_exception()).On(worker->NameOf(worker->self)));
  }
}

void Replier::Refuse(Worker& worker, const Failure& failure) {
  if (owned_) {
    worker.references.Resolve(*std::exchange(owned_, nullptr), nullptr, failure);
    return worker.Tell(caller_, {.kind = Kind::kReply, .call = call_});
  }
  Frame frame = failure.ToFrame(Kind::kFailure);
  frame.call = call_;
  worker.Tell(caller_, frame);
}

void Replier::Forward(const Failure& failure) {
  if (const std::shared_ptr<Worker> worker = Claim()) Refuse(*worker, failure);
}

void Replier::Fail(const Failure& failure) {
  if (const std::shared_ptr<Worker> worker = Claim()) {
    Refuse(*worker, failure.On(worker->NameOf(worker->self)));
  }
}

}  // namespace plait::rpc::detail

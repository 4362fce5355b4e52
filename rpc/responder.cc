#include "rpc/responder.h"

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

Responder::Responder(Worker& worker, int32_t caller, const Frame& request,
                     std::shared_ptr<OwnedValue> owned)
    : worker_(worker.weak_from_this()),
      caller_(caller),
      call_(request.call),
      context_(request.is_constant != 0 ? 0 : request.context),
      owned_(std::move(owned)) {}

Responder::~Responder() {
  if (!is_answered_) {
    Fail({PLAIT_ERROR_SYSTEM, "", "the function dropped its reply without answering"});
  }
}

std::shared_ptr<Worker> Responder::Claim() {
  return is_answered_.exchange(true) ? nullptr : worker_.lock();
}

void Responder::Send(Message result) {
  if (is_answered_) return;
  Send(std::make_shared<MessageValue>(std::move(result)));
}

void Responder::Send(std::shared_ptr<const Value> result) {
  const std::shared_ptr<Worker> worker = Claim();
  if (!worker) return;
  try {
    if (!result) throw Error(PLAIT_ERROR_INVALID, "the function answered with a null value");
    if (owned_) {
      worker->references.Resolve(*std::exchange(owned_, nullptr), std::move(result), std::nullopt);
      return worker->SendOneWay(caller_, {.kind = Kind::kReply, .call = call_});
    }
    const ContextScope scope(context_);
    worker->Send(caller_, {.kind = Kind::kReply, .call = call_, .context = context_},
                 result->Encode());
  } catch (...) {
    SendFailure(*worker, Failure::Current().On(worker->NameOf(worker->self)));
  }
}

void Responder::SendFailure(Worker& worker, const Failure& failure) {
  if (owned_) {
    worker.references.Resolve(*std::exchange(owned_, nullptr), nullptr, failure);
    return worker.SendOneWay(caller_, {.kind = Kind::kReply, .call = call_});
  }
  Frame frame = failure.ToFrame(Kind::kFailure);
  frame.call = call_;
  worker.SendOneWay(caller_, frame);
}

void Responder::Forward(const Failure& failure) {
  if (const std::shared_ptr<Worker> worker = Claim()) SendFailure(*worker, failure);
}

void Responder::Fail(const Failure& failure) {
  if (const std::shared_ptr<Worker> worker = Claim()) {
    SendFailure(*worker, failure.On(worker->NameOf(worker->self)));
  }
}

}  // namespace plait::rpc::detail

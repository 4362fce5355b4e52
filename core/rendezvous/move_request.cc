#include "core/rendezvous/move_request.h"

#include "core/os/process.h"

namespace plait::core {

void AskToMove(const JoinRequest& request, const ServerRecord& record) {
  if (!record.address.loopback() || record.host == HostIdentity()) return;
  MoveRequest move{record.job, DialerIdOf(request.name, request.launch), HostIdentity(), {}};
  for (const Address& address :
       request.host.loopback() ? Address::Outward() : std::vector{request.host}) {
    move.addresses.push_back(address.ToString());
  }
  move.signature = Sign(request.secret.For(LinkKind::kNetwork), move.Signed());
  Store& store = *request.store;
  if (store.Get(MoveRequest::RefusalKey(request.name)) == move.signature) {
    Fail(PLAIT_ERROR_MISMATCH, "rank 0 is on another host, and the two have no secret in common; ",
         kSecretAdvice);
  }
  // One request at a time. Rank 0 removes those that it refuses.
  const std::string key = MoveRequest::Key(request.name);
  const std::optional<std::string> earlier = store.Get(key);
  if (!earlier || !earlier->starts_with(Encode(record.job))) {
    store.CompareSet(key, earlier, move.Text());
  }
}

MoveLookup LookForMoveRequest(const JoinRequest& request, uint64_t job) {
  const std::string key = MoveRequest::Key(request.name);
  const std::optional<std::string> text = request.store->Get(key);
  if (!text || !text->starts_with(Encode(job))) return {};
  std::optional<MoveRequest> move;
  std::string reason = Cat("the two have no secret in common; ", kSecretAdvice);
  try {
    move = MoveRequest::Decode(*text);
    // A forged record can make a rank of this host ask.
    if (move->host == HostIdentity()) {
      request.store->Remove(key);
      return {};
    }
    if (Verify(request.secret.For(LinkKind::kNetwork), move->Signed(), move->signature))
      return {move};
  } catch (const Error& error) {
    reason = error.what();
  }
  if (move) request.store->Set(MoveRequest::RefusalKey(request.name), move->signature);
  request.store->Remove(key);
  return {.auth_failure = AuthFailure{move ? move->dialer : DialerId{}, Clock::now(), reason}};
}

std::optional<Address> NetworkHost(const JoinRequest& request, const MoveRequest& move) {
  if (!request.host.loopback()) return request.host;
  // Skip an address that this host has too, as is common with container bridges.
  for (const std::string& text : move.addresses) {
    try {
      const HostPort theirs = Address::Parse(text).host_port();
      const Address route = Address::RouteTo(theirs);
      if (route.loopback()) continue;
      if (route.host_port().host != theirs.host || move.addresses.size() == 1) return route;
    } catch (const Error& error) {
      Debug(error.what());
    }
  }
  return std::nullopt;
}

}  // namespace plait::core

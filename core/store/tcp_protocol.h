// The frames between a TCP store and its clients.
#pragma once

#include <string>
#include <string_view>

#include "core/net/wire.h"
#include "core/operation/traits.h"
#include "core/store/store.h"

namespace plait::core {

inline Credentials StoreCredentials(const Secret& secret, DialerId dialer = {}) {
  return {"store", secret, dialer, /*any_address=*/true};
}

inline std::string EncodeRequest(const StoreRequest& request) {
  return Encode(request.verb, request.key, request.value, request.expected.has_value(),
                request.expected.value_or(""), request.amount, request.timeout_ms);
}

// The result points into `frame`.
inline StoreRequest DecodeRequest(std::string_view frame) {
  Reader reader(frame);
  StoreRequest request{reader.Number<StoreRequest::Verb>(), reader.Bytes(), reader.Bytes()};
  const bool expects = reader.Number<bool>();
  if (const std::string_view expected = reader.Bytes(); expects) request.expected = expected;
  request.amount = reader.Number<int64_t>();
  request.timeout_ms = reader.Number();
  if (request.key.size() > kMaxKeyBytes || request.value.size() > kMaxValueBytes) {
    Reader::Malformed();
  }
  return request;
}

inline std::string EncodeReply(const StoreReply& reply) {
  return Encode(PLAIT_OK, reply.value, reply.ok, reply.total);
}

inline std::string EncodeReply(const Error& error) { return Encode(error.status(), error.what()); }

// Throws the server's error, if that is what it sent.
inline StoreReply DecodeReply(std::string_view frame) {
  Reader reader(frame);
  const auto status = reader.Number<plait_status>();
  const std::string_view text = reader.Bytes();
  if (status != PLAIT_OK) Fail(KnownFailure(status), text);
  return {reader.Number<bool>(), std::string(text), reader.Number<int64_t>()};
}

}  // namespace plait::core

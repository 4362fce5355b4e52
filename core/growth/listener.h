// A member's part in listening for newcomers, during one epoch.
#pragma once

#include <memory>
#include <optional>
#include <string_view>
#include <vector>

#include "core/growth/admission_server.h"
#include "core/growth/join_point.h"
#include "core/growth/publisher.h"

namespace plait::core {

class Listener {
 public:
  // `interface` is the option. If `checked`, it throws unless newcomers can find the group at once.
  Listener(const JoinPoint& point, std::shared_ptr<Membership> membership,
           const std::vector<MemberNumber>& numbers, GroupTerms terms, std::string_view interface,
           bool checked);
  ~Listener() { membership_->OnFirstNotice(nullptr); }

  // Only rank 0 has one.
  AdmissionServer* server() { return server_ ? &*server_ : nullptr; }

 private:
  std::shared_ptr<Membership> membership_;
  std::optional<AdmissionServer> server_;
  std::optional<Publisher> publisher_;
};

}  // namespace plait::core

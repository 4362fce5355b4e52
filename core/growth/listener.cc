#include "core/growth/listener.h"

#include <algorithm>
#include <span>
#include <utility>

#include "core/os/process.h"

namespace plait::core {
namespace {

bool IsFirstOnItsHost(const Membership& membership) {
  const std::vector<std::string>& addresses = membership.mesh()->job().addresses;
  const auto host = [&](int job_rank) { return HostOf(addresses[job_rank]); };
  const auto earlier = std::span(membership.members()).first(membership.rank());
  return std::ranges::count(earlier, host(membership.mesh()->rank()), host) == 0;
}

Address ServerHost(const JoinPoint& point, const Mesh& mesh, std::string_view interface) {
  const Address own = Address::OfInterface(interface.empty() ? mesh.host() : interface);
  const bool stays = !own.loopback() || !interface.empty() || point.network_host.empty();
  return stays ? own : Address::OfInterface(point.network_host);
}

}  // namespace

Listener::Listener(const JoinPoint& point, std::shared_ptr<Membership> membership,
                   const std::vector<MemberNumber>& numbers, GroupTerms terms,
                   std::string_view interface, bool checked)
    : membership_(std::move(membership)) {
  const Mesh& mesh = *membership_->mesh();
  if (membership_->rank() == 0) {
    server_.emplace(
        ServerHost(point, mesh, interface), point.secret, membership_, numbers,
        Welcome{std::move(terms), point.lineage, membership_->id(), point.launch, mesh.job().id});
    publisher_.emplace(point, /*is_rank_zero=*/true);
    if (checked) publisher_->PublishNow(server_->record());
    publisher_->Start(server_->record());
  } else if (point.url.tcp && IsFirstOnItsHost(*membership_)) {
    publisher_.emplace(point, /*is_rank_zero=*/false);
    membership_->OnFirstNotice([this](const Notice& notice) {
      try {
        publisher_->Start(AdmissionRecord::Decode(notice.record));
      } catch (const std::exception& error) {
        Warn(Cat("newcomers cannot find the group at this host: ", error.what()));
      }
    });
  }
}

}  // namespace plait::core

#include "core/growth/admission_server.h"

#include <algorithm>
#include <utility>

#include "core/os/process.h"
#include "core/settings/settings.h"

namespace plait::core {

AdmissionServer::AdmissionServer(const Address& host, const Secret& secret,
                                 std::shared_ptr<Membership> membership,
                                 std::vector<MemberNumber> numbers, Welcome welcome)
    : Hub(host),
      membership_(std::move(membership)),
      numbers_(std::move(numbers)),
      welcome_(std::move(welcome)),
      record_{welcome_.lineage, membership_->epoch(), address(), HostIdentity()} {
  {
    const MutexLock lock(mutex);
    TellMembers();
  }
  Start(record_.credentials(secret));
}

AdmissionServer::Selection AdmissionServer::Select() {
  MutexLock lock(mutex);
  const std::map<LinkId, MemberNumber> asked = Admissible(Stage::kReady);
  Selection selection{.host = membership_->mesh()->host()};
  for (const auto& [link, first] : asked) {
    if (parties_.at(link).needs_network) selection.host = address().host_port().host;
  }
  for (const auto& [link, first] : asked) {
    parties_.at(link).stage = Stage::kAsked;
    SendFrame(link, Encode(ToParty::kListen, selection.host));
  }
  const auto is_silent = [](const auto& item) { return item.second.stage == Stage::kAsked; };
  Await(lock, Clock::now() + kNewcomerReplyWait,
        [&]() PLAIT_REQUIRES(mutex) { return std::ranges::none_of(parties_, is_silent); });
  for (const auto& item : parties_) {
    if (is_silent(item)) Drop(item.first);
  }
  std::erase_if(parties_, is_silent);

  for (const auto& [link, first] : Admissible(Stage::kAnswered, &selection.members)) {
    const Party& party = parties_.at(link);
    for (int i = 0; i < party.request.size; ++i) {
      selection.newcomers.push_back(
          {{first.value + i, first.lent}, party.addresses[i], party.identities[i]});
    }
    ++selection.parties;
  }
  TellMembers();
  return selection;
}

void AdmissionServer::SendOffer(const Offer& offer) {
  const std::string frame = Cat(Encode(ToParty::kOffer), offer.Text());
  const MutexLock lock(mutex);
  for (const auto& [link, party] : parties_) {
    if (party.stage == Stage::kAnswered) SendFrame(link, frame);
  }
}

void AdmissionServer::OnFrame(LinkId link, std::string_view frame) {
  Reader reader(frame);
  const auto kind = reader.Number<FromParty>();
  if (kind == FromParty::kHello) {
    const int wanted = reader.Number<int>();
    if (wanted < PLAIT_ANY_RANK || wanted >= kMaxRanks) Reader::Malformed();
    if (!parties_.emplace(link, Party{{wanted}}).second) Reader::Malformed();
    return SendWelcome(link, wanted);
  }
  const auto found = parties_.find(link);
  if (found == parties_.end()) Reader::Malformed();
  Party& party = found->second;
  if (kind == FromParty::kReady && party.stage == Stage::kLoading) {
    const NumberRequest request{party.request.wanted, reader.Index(kMaxRanks) + 1,
                                reader.Number<bool>()};
    if (request.is_group ? request.wanted != PLAIT_ANY_RANK : request.size != 1) {
      Reader::Malformed();
    }
    party = {request, Stage::kReady, reader.Number<bool>()};
    return TellMembers();
  }
  if (kind != FromParty::kAddresses || party.stage != Stage::kAsked) Reader::Malformed();
  party.addresses = reader.List([&] { return Address::Parse(reader.Bytes()).ToString(); });
  party.identities = reader.List([&] { return reader.Number(); });
  if (std::ssize(party.addresses) != party.request.size ||
      party.identities.size() != party.addresses.size()) {
    Reader::Malformed();
  }
  party.stage = Stage::kAnswered;
}

void AdmissionServer::OnClose(LinkId id, const Link& link) {
  if (parties_.erase(id) != 0) return TellMembers();
  if (IsMismatch(link.close_reason())) Debug(Cat("turned a newcomer away: ", link.Explain()));
}

void AdmissionServer::SendWelcome(LinkId link, int wanted) {
  Welcome welcome = welcome_;
  if (const auto holder = std::ranges::find(numbers_, MemberNumber{wanted});
      holder != numbers_.end()) {
    const int rank = static_cast<int>(holder - numbers_.begin());
    if (!membership_->Read([&](const EventLog& log) { return log.Gone(rank); })) {
      welcome.holder = membership_->mesh()->job().addresses[membership_->members()[rank]];
    }
  }
  SendFrame(link, Cat(Encode(ToParty::kWelcome), welcome.Text()));
}

std::map<LinkId, MemberNumber> AdmissionServer::Admissible(
    Stage stage, std::vector<MemberNumber>* members) const {
  std::vector<LinkId> links;
  std::vector<NumberRequest> requests;
  for (const auto& [link, party] : parties_) {
    if (party.stage != stage) continue;
    links.push_back(link);
    requests.push_back(party.request);
  }
  std::map<LinkId, MemberNumber> admissible;
  if (links.empty()) return admissible;
  Numbering numbering = AssignNumbers(numbers_, requests);
  for (size_t i = 0; i < links.size(); ++i) {
    if (numbering.parties[i]) admissible.emplace(links[i], *numbering.parties[i]);
  }
  if (members != nullptr) *members = std::move(numbering.members);
  return admissible;
}

void AdmissionServer::TellMembers() {
  int waiting = 0;
  for (const auto& [link, first] : Admissible(Stage::kReady)) {
    waiting += parties_.at(link).request.size;
  }
  if (std::exchange(told_waiting_, waiting) != waiting) {
    membership_->AnnounceNotice(waiting, record_.Text());
  }
}

}  // namespace plait::core

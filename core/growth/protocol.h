// How newcomers reach a listening group. Its rank 0 runs an AdmissionServer, whose address it keeps
// in a store. Newcomers come in parties: one process, or a whole group that merges. The party's
// first rank speaks for it.
//
//   party                    server
//   kHello        ──────►
//                 ◄──────    kWelcome    The party checks that it fits, and loads its backend
//   kReady        ──────►                It now counts as waiting
//                 ◄──────    kListen     The members are admitting
//   kAddresses    ──────►                A party that is slow to answer is passed over
//                 ◄──────    kOffer      All set the new group up, on a new control mesh
//
// A server lasts for one epoch. When its connection closes, a party starts again from the store.
#pragma once

#include <cstdint>
#include <string>
#include <string_view>
#include <vector>

#include "core/growth/numbers.h"
#include "core/net/link.h"
#include "core/net/wire.h"
#include "core/rendezvous/join.h"

namespace plait::core {

// What the store holds, where anyone may be able to read and write it.
struct AdmissionRecord {
  // Throws if it is malformed.
  static AdmissionRecord Decode(std::string_view text) {
    Reader reader(text);
    return {reader.Number(), reader.Number<int>(), Address::Parse(reader.Bytes()),
            std::string(reader.Bytes())};
  }
  std::string Text() const { return Encode(lineage, epoch, address.ToString(), host); }
  Credentials credentials(const Secret& secret) const {
    return {Cat("admission ", lineage, " ", epoch), secret};
  }

  uint64_t lineage;  // The same for a listening group and all that succeed it.
  int epoch;
  Address address;
  std::string host;  // As HostIdentity gives it.
};

enum class FromParty : uint8_t {
  kHello,      // The member number that it wants, or PLAIT_ANY_RANK.
  kReady,      // Its size less one, whether it is a group, and whether it needs the network.
  kAddresses,  // Of each of its processes' new meshes, and their identities.
};

enum class ToParty : uint8_t {
  kWelcome,
  kListen,  // The IP address on which the group's rank 0 will listen.
  kOffer,
};

// What a newcomer must have in common with the members.
struct GroupTerms {
  std::string name;
  std::string backend;
  std::vector<std::string> options;   // Those that ranks share, as "key=value".
  std::vector<std::string> compared;  // All that start-up compares, in words.
  uint64_t timeout_ms;
};

struct Welcome {
  static Welcome Decode(Reader& reader) {
    const auto text = [&] { return std::string(reader.Bytes()); };
    return {{text(), text(), reader.Strings(), reader.Strings(), reader.Number()},
            reader.Number(),
            reader.Number(),
            {{}, reader.Number<bool>(), text(), reader.Number<HostCount>()},
            reader.Number(),
            text()};
  }
  std::string Text() const {
    return Encode(terms.name, terms.backend, terms.options, terms.compared, terms.timeout_ms,
                  lineage, group_id, launch.from_environment, launch.job_id, launch.hosts, mesh_id,
                  holder);
  }

  GroupTerms terms;
  uint64_t lineage;
  uint64_t group_id;
  Launch launch;  // The job's, without the place.
  uint64_t mesh_id;
  std::string holder{};  // The mesh address of the member that has the wanted number, if any.
};

// The new group. Each list has an entry for each rank.
struct Offer {
  static Offer Decode(Reader& reader) {
    const auto number = [&] { return reader.Number(); };
    Offer offer{
        {reader.Number(), reader.Strings(), std::string(reader.Bytes()), reader.List(number)},
        reader.List([&] { return MemberNumber::Decode(reader); }),
        reader.Number<int>(),
        reader.Number<int>(),
        reader.Number()};
    const size_t size = offer.numbers.size();
    if (offer.job.addresses.size() != size || offer.job.identities.size() != size) {
      Reader::Malformed();
    }
    return offer;
  }
  std::string Text() const {
    return Encode(job.id, job.addresses, job.key, job.identities, numbers, epoch, parties,
                  timeout_ms);
  }

  Job job;
  std::vector<MemberNumber> numbers;
  int epoch;
  int parties;
  uint64_t timeout_ms;  // For setting the group up.
};

}  // namespace plait::core

#include "testing/fuzz/parsers.h"

#include <sys/mman.h>
#include <unistd.h>

#include <array>
#include <utility>

#include "core/growth/protocol.h"
#include "core/membership/event_log.h"
#include "core/net/session.h"
#include "core/operation/fingerprint.h"
#include "core/registry/options.h"
#include "core/rendezvous/launcher.h"
#include "core/store/table.h"
#include "core/store/tcp_protocol.h"
#include "plugins/kit/frame.h"
#include "plugins/kit/test_ranks.h"
#include "rpc/wire.h"

namespace plait::fuzz {
namespace {

using namespace plait::core;
using Seeds = std::vector<std::string>;

Session Greeting(Role role) {
  Session session(role);
  session.Greet("realm");
  return session;
}

// First from a stranger, then from a peer that has proven itself.
void ParseSession(std::string_view input) {
  std::vector<std::string> frames;
  Session guarded = Greeting(Role::kListener);
  guarded.SetSecret("secret");
  guarded.Receive(input, frames);
  if (!frames.empty()) __builtin_trap();
  Session dialer = Greeting(Role::kDialer);
  Session listener = Greeting(Role::kListener);
  for (int turn = 0; turn < 2; ++turn) {
    dialer.Receive(std::exchange(listener.output(), {}), frames);
    listener.Receive(std::exchange(dialer.output(), {}), frames);
  }
  listener.Receive(input.substr(0, input.size() / 3), frames);
  listener.Receive(input.substr(input.size() / 3), frames);
}

// What is accepted must be written back the same.
void ParseRpc(std::string_view input) {
  namespace wire = rpc::detail;
  const wire::Envelope envelope = wire::DecodeEnvelope(input);
  wire::Packet packet{envelope.head};
  for (const uint64_t size : envelope.sizes) {
    packet.blobs.push_back({std::make_shared<char>(), size});
  }
  if (wire::Encode(wire::Decode(std::move(packet), 4)).head != envelope.head) __builtin_trap();
}

Seeds RpcSeeds() {
  namespace wire = rpc::detail;
  const auto data = std::make_shared<uint64_t>();
  const wire::Frame frame{.kind = wire::Kind::kCreate,
                          .numbers = {7},
                          .name = "f",
                          .bytes = "text",
                          .tensors = {{data, 8, "small"}, {data, 1 << 20, "large"}},
                          .tracked = {1},
                          .refs = {{3, 9}}};
  return {wire::Encode(wire::Envelope{1, false, {1 << 20}, wire::Encode(frame).head})};
}

// The frames come to a rank that has sends and receives of every kind pending, and posts more
// afterwards.
void ParseKitFrames(std::string_view input) {
  kit::RanksInMemory ranks(2);
  const kit::Task& idle = ranks.Receive(0, 1, UINT32_MAX, 0);
  for (const std::string_view half :
       {input.substr(0, input.size() / 2), input.substr(input.size() / 2)}) {
    for (const size_t bytes : {8, 1500}) {
      ranks.Send(0, 1, 0, std::string(bytes, 'x'));
      ranks.Receive(0, bytes == 8 ? 1 : PLAIT_ANY_SOURCE, 0, bytes);
    }
    ranks.Settle();
    ranks.end(0, 1).unread += half;
    ranks.Settle();
  }
  if (idle.status == PLAIT_ERROR_SYSTEM) Fail(idle.status, idle.reason);
}

Seeds KitSeeds() {
  std::string frames;
  for (const FrameHeader& header : {FrameHeader{.kind = FRAME_OFFER, .bytes = 32},
                                    {.kind = FRAME_ACCEPT, .bytes = 100},
                                    {.kind = FRAME_EAGER, .tag = 1, .bytes = 32},
                                    {.kind = FRAME_CREDIT, .credit = 8},
                                    {.kind = FRAME_DATA, .bytes = 8}}) {
    frames.append(reinterpret_cast<const char*>(&header), sizeof(header));
    if (header.kind == FRAME_EAGER || header.kind == FRAME_DATA) frames.append(header.bytes, 'x');
  }
  return {frames};
}

void ParseStoreFrames(std::string_view input) {
  Table table;
  Reader reader(input);
  for (const std::string& frame : reader.Strings()) table.Apply(DecodeRequest(frame));
  DecodeReply(reader.rest());
}

void ParseStoreFile(std::string_view input) {
  const Descriptor file([] { return memfd_create("store", MFD_CLOEXEC); });
  if (write(file.get(), input.data(), input.size()) < 0) return;
  OpenFileStore(Cat("/proc/self/fd/", file.get()), 1000)->Add("key", 1);
}

void ParseEvents(std::string_view input) {
  constexpr int kSize = 4;
  EventLog log(kSize);
  for (Reader reader(input); !reader.rest().empty();) {
    log.Add(DecodeEvent(reader, kSize));
    log.CollectiveCause(2);
    log.PointToPointCause(0, 1);
    log.GroupCause();
  }
}

void ParseFingerprint(std::string_view input) {
  plait_fingerprint fingerprint{};
  input.copy(reinterpret_cast<char*>(&fingerprint), sizeof(fingerprint));
  Describe(Unpack(fingerprint));
}

void ParseAdmission(std::string_view input) {
  Reader reader(input);
  AdmissionRecord::Decode(reader.Bytes());
  Welcome::Decode(reader);
  Offer::Decode(reader);
}

Seeds AdmissionSeeds() {
  return {Cat(Encode(AdmissionRecord{1, 2, Address::Parse("[::1]:3"), "host"}.Text()),
              Welcome{{"world", "shm", {"check=on"}, {"shm"}, 4}}.Text(),
              Offer{{5, {"address"}, "key", {6}}, {{7}}}.Text())};
}

void ParseSlurmHosts(std::string_view input) {
  setenv("SLURM_STEP_NODELIST", std::string(input).c_str(), 1);
  MasterHost();
}

constexpr auto kParsers = std::to_array<Parser>({
    {"session", ParseSession,
     [] {
       return Seeds{Encode("frame", ""), Greeting(Role::kDialer).output() + std::string(40, 'x')};
     }},
    {"store_frames", ParseStoreFrames,
     [] {
       const Seeds requests{
           EncodeRequest({StoreRequest::Verb::kCompareSet, "key", "12"}),
           EncodeRequest({.verb = StoreRequest::Verb::kAdd, .key = "key", .amount = 1})};
       return Seeds{Encode(requests) + EncodeReply(StoreReply{true, "value"})};
     }},
    {"store_file", ParseStoreFile,
     [] { return Seeds{"plait-store 1\n12345678" + Encode(Encode("key", true, "7"))}; }},
    {"events", ParseEvents,
     [] {
       return Seeds{EncodeEvent({Event::Kind::kTimedOut, 1}) +
                    EncodeEvent({Event::Kind::kLeft, 2}) +
                    EncodeEvent({.kind = Event::Kind::kProposal, .rank = 0, .ranks = {0, 3}})};
     }},
    {"admission", ParseAdmission, AdmissionSeeds},
    {"fingerprint", ParseFingerprint,
     [] { return Seeds{Encode(1, 2, 3, uint64_t{PLAIT_REDUCE} << 32)}; }},
    {"options",
     [](std::string_view input) { Options("core", CoreOptions()).Apply(input, "the input"); },
     [] { return Seeds{"check=off, piece_bytes = 64KiB,spin_us=7,interface=lo"}; }},
    {"url", [](std::string_view input) { StoreUrl::Parse(input); },
     [] { return Seeds{"tcp://[::1]:29500/", "FILE://store"}; }},
    {"slurm_hosts", ParseSlurmHosts, [] { return Seeds{"gpu[07-09,12]-ib,login"}; }},
    {"rpc", ParseRpc, RpcSeeds},
    {"kit", ParseKitFrames, KitSeeds},
});

}  // namespace

std::vector<Parser>& Parsers() {
  static std::vector<Parser> parsers(kParsers.begin(), kParsers.end());
  return parsers;
}

bool Feed(std::string_view input) {
  if (input.empty()) return false;
  try {
    Parsers()[static_cast<unsigned char>(input[0]) % Parsers().size()].parse(input.substr(1));
    return true;
  } catch (const Error&) {
    return false;
  }
}

}  // namespace plait::fuzz

// NOLINTNEXTLINE(readability-identifier-naming): libFuzzer's name.
extern "C" int LLVMFuzzerTestOneInput(const uint8_t* data, size_t size) {
  plait::fuzz::Feed({reinterpret_cast<const char*>(data), size});
  return 0;
}

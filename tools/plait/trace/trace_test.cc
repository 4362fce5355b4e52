// Real jobs go wrong, and their dumps are read.
#include "tools/plait/trace/trace.h"

#include <filesystem>
#include <fstream>
#include <iterator>
#include <map>
#include <thread>

#include <nlohmann/json.hpp>

#include "testing/harness/errors.h"
#include "testing/harness/ranks.h"

namespace plait::trace {
namespace {

using namespace std::chrono_literals;
using testing::Mentions;

class Trace : public ::testing::Test {
 protected:
  void RunJob(int size, const std::function<void(const Group&, Store&)>& body) {
    const std::string url = "file://" + testing::FreshPath();
    EXPECT_TRUE(testing::RunRanks(size, [&](const GroupConfig& config) {
      setenv("PLAIT_TRACE_DIR", directory.c_str(), 1);
      const Group world = Group::Create(config);
      Store store = Store::Open(url);
      world.Barrier();
      body(world, store);
      if (store.Add("finished", 1) == size) store.Set("end", "");
      store.Wait("end", 30s);
    }));
  }

  // By rank.
  std::vector<std::string> Files() const {
    std::map<std::string, std::string> by_name;
    for (const auto& entry : std::filesystem::directory_iterator(directory)) {
      std::ifstream file(entry.path());
      if (entry.path().extension() == ".json") {
        by_name[entry.path()] = {std::istreambuf_iterator(file), {}};
      }
    }
    std::vector<std::string> files;
    for (const auto& [name, text] : by_name) files.push_back(text);
    return files;
  }

  std::vector<Dump> Dumps() const {
    std::vector<Dump> dumps;
    for (const std::string& text : Files()) dumps.push_back(ParseDump(text));
    return dumps;
  }

  const std::string directory = testing::FreshPath();
};

void Fails(const Group& group, const plait_op& op) {
  EXPECT_NE(plait_group_run(group.get(), &op, nullptr), PLAIT_OK);
}

TEST_F(Trace, ShowsBothSidesOfAMismatch) {
  RunJob(4, [](const Group& world, Store&) {
    std::array<int, 2> data{};
    Fails(world, Allreduce(data.data(), data.data(), world.rank() == 3 ? 2 : 1));
  });
  EXPECT_TRUE(Mentions(Diagnose(Dumps()),
                       {"parted at collective #2", "ranks 0-2 called allreduce #2 (1 int32",
                        "rank 3 called allreduce #2 (2 int32", "different calls"}));
}

TEST_F(Trace, NamesARankThatIsStuckOutsidePlait) {
  RunJob(2, [&](const Group& world, Store&) {
    if (world.rank() == 0) return Fails(world, Op(PLAIT_BARRIER).Timeout(20ms));
    // It makes no call, and its dump comes by itself.
    while (!std::filesystem::exists(directory) || Files().size() < 2) std::this_thread::yield();
  });
  EXPECT_TRUE(Mentions(Diagnose(Dumps()),
                       {"rank 1 had got only as far as #1", "rank 1 did not make the call"}));
}

TEST_F(Trace, TellsARefusalFromAForgottenRecord) {
  RunJob(2, [](const Group& world, Store&) {
    if (world.rank() == 1) Fails(world, Op(PLAIT_BROADCAST).Peer(9));
    Fails(world, Op(PLAIT_BARRIER));
  });
  std::vector<Dump> dumps = Dumps();
  EXPECT_TRUE(Mentions(Diagnose(dumps), {"rank 1 passed bad arguments"}));
  dumps.at(1).complete = false;
  std::erase_if(dumps[1].operations, [](const Operation& each) { return each.sequence == 1; });
  EXPECT_TRUE(Mentions(Diagnose(dumps), {"rank 1 reached it, but the record is lost"}));
}

TEST_F(Trace, RingIsBoundedAndKeepsWhatIsPending) {
  RunJob(2, [](const Group& world, Store&) {
    int value = 0;
    const Request waiting = world.Post(Recv(&value, 1, world.rank(), 77));
    for (int call = 0; call < 2000; ++call) world.Barrier();
    Check(plait_group_dump(world.get(), nullptr));
    world.Run(Send(&value, 1, world.rank(), 77));
  });
  const std::vector<Dump> dumps = Dumps();
  EXPECT_EQ(dumps.at(0).operations.size(), 513U);
  EXPECT_FALSE(dumps[0].complete);
  EXPECT_TRUE(Mentions(Diagnose(dumps), {"Every recorded collective finished",
                                         "Rank 1 was waiting in recv", "tag 77"}));

  // No two slices on a track overlap.
  std::map<int, double> busy_until;
  int slices = 0;
  const auto timeline = nlohmann::json::parse(Timeline(dumps));
  for (const auto& event : timeline.at("traceEvents")) {
    if (event.at("ph") != "X") continue;
    ++slices;
    EXPECT_GE(event.at("ts").get<double>() + 1e-6, busy_until[event.at("tid")]);
    busy_until[event.at("tid")] = event.at("ts").get<double>() + event.at("dur").get<double>();
  }
  EXPECT_EQ(slices, 2 * 513);
}

TEST_F(Trace, DumpCutAnywhereKeepsItsWholeLines) {
  RunJob(1, [](const Group& world, Store&) {
    world.Barrier();
    world.Abort("a \"reason\"\n\xff");
  });
  const std::string text = Files().at(0);
  EXPECT_TRUE(Mentions(ParseDump(text).failure, {"a \"reason\"\n"}));
  const size_t header = text.find('\n');
  EXPECT_THROW(ParseDump(text.substr(0, header - 1)), std::runtime_error);
  for (size_t length = header; length < text.size() - 1; ++length) {
    const Dump dump = ParseDump(text.substr(0, length));
    EXPECT_TRUE(dump.truncated);
    EXPECT_EQ(dump.operations.size(),
              std::max<int64_t>(0, std::ranges::count(text.substr(0, length), '\n') - 1));
  }
}

// Every later release must still read this.
constexpr std::string_view kVersionOne =
    R"({"format":"plait-trace","version":1,"group":"world","group_id":"a1","backend":"shm","rank":0,)"
    R"("size":2,"pid":7,"dumped_ns":900,"last_called":1,"forgotten":0,"failure":"","operations":[)"
    R"json({"kind":"send","peer":1,"tag":4,"call":"send (8 byte, to rank 1)","status":"pending","start_ns":300},)json"
    R"({"kind":"barrier","sequence":1,"call":"barrier #1","status":"ok","start_ns":100,"end_ns":200}]})";

TEST(Format, ReadsVersionOneAndNamesANewerOne) {
  EXPECT_TRUE(
      Mentions(Diagnose({ParseDump(kVersionOne)}), {"No dump from rank 1", "waiting in send"}));
  std::string newer(kVersionOne);
  newer.replace(newer.find(":1,"), 3, ":2,");
  try {
    ParseDump(newer);
    ADD_FAILURE();
  } catch (const std::runtime_error& error) {
    EXPECT_TRUE(Mentions(error.what(), {"version is 2"}));
  }
}

}  // namespace
}  // namespace plait::trace

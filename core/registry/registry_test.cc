#include <algorithm>
#include <cstdlib>
#include <filesystem>
#include <fstream>

#include "plait/plugin.h"
#include "testing/harness/errors.h"
#include "testing/harness/ranks.h"

namespace plait::testing {
namespace {

Group Alone(const std::string& backend, const std::string& options = "") {
  return Group::Create(
      {.backend = backend, .options = options, .rendezvous = "tcp://127.0.0.1:0", .size = 1});
}

TEST(Registry, FindsBackendsByNameOrPath) {
  EXPECT_EQ(Alone(" SHM ").backend(), "shm");
  EXPECT_EQ(Alone("Auto").backend(), "shm");
  EXPECT_EQ(Alone("plugins/example/libplait_example.so").backend(), "example");
  EXPECT_EQ(Alone("").backend(), "shm");
  setenv("PLAIT_BACKEND", "example", 1);
  EXPECT_EQ(Alone("").backend(), "example");
  EXPECT_EQ(Alone("shm").Subgroup({0}, {.backend = "example"}).backend(), "example");
  unsetenv("PLAIT_BACKEND");
}

TEST(Registry, CombinesShmWithAnyOtherPlugin) {
  EXPECT_EQ(Alone(" SHM + Example ", "inline_bytes=1K").backend(), "shm+example");
  EXPECT_EQ(Alone("shm+plugins/example/libplait_example.so").backend(), "shm+example");
  for (const char* backend : {"shm+shm", "shm+auto", "shm+shm+example", "example+shm"}) {
    EXPECT_TRUE(FailsWith([&] { Alone(backend); }, PLAIT_ERROR_INVALID, {"is not a backend"}));
  }
  EXPECT_TRUE(FailsWith([] { Alone("shm+"); }, PLAIT_ERROR_NOT_FOUND, {"Choose from"}));
}

TEST(Registry, SaysWhyABackendCannotBeHad) {
  EXPECT_TRUE(FailsWith([] { Alone("smh"); }, PLAIT_ERROR_NOT_FOUND,
                        {"\"smh\"", "example, faulty, shm", "PLAIT_PLUGIN_PATH"}));
  EXPECT_TRUE(FailsWith([] { Alone("./absent.so"); }, PLAIT_ERROR_NOT_FOUND, {"absent.so"}));
  const std::string text = FreshPath();
  std::ofstream(text) << std::string(1000, 'x');
  EXPECT_TRUE(FailsWith([&] { Alone(text); }, PLAIT_ERROR_UNAVAILABLE, {text, "shared object"}));
  const std::string half = FreshPath();
  std::filesystem::copy_file("plugins/shm/libplait_shm.so", half);
  std::filesystem::permissions(half, std::filesystem::perms::owner_all);
  std::filesystem::resize_file(half, 20000);
  EXPECT_TRUE(FailsWith([&] { Alone(half); }, PLAIT_ERROR_UNAVAILABLE, {half, "not a whole"}));
  EXPECT_TRUE(FailsWith([] { Alone("core/libplait.so"); }, PLAIT_ERROR_UNAVAILABLE,
                        {"not a Plait plugin", "plait_plugin_entry"}));
}

TEST(Registry, RefusesAnotherAbiAndReportsAFailedProbe) {
  const auto refused = [](const char* fault, const std::vector<std::string>& words) {
    return Reap(Fork([&] {
      setenv("FAULT", fault, 1);
      EXPECT_TRUE(FailsWith([] { Alone("faulty"); }, PLAIT_ERROR_UNAVAILABLE, words));
    }));
  };
  EXPECT_EQ(refused("other_abi", {"ABI 7.", "ABI 1.", "rebuild"}), 0);
  EXPECT_EQ(refused("no_hardware", {"cannot run here: no card is fitted"}), 0);
}

TEST(Options, AreCheckedAndForgiving) {
  Alone("shm", " CMA = On ,, Inline_Bytes=2KiB, ");
  const auto refuses = [](const char* options, const std::vector<std::string>& words) {
    return FailsWith([&] { Alone("shm", options); }, PLAIT_ERROR_INVALID, words);
  };
  EXPECT_TRUE(refuses("cmaa=on", {"\"cmaa\"", "cma, cma_bytes"}));
  EXPECT_TRUE(refuses("cma", {"cma=VALUE"}));
  EXPECT_TRUE(refuses("cma=maybe", {"\"maybe\"", "on or off"}));
  EXPECT_TRUE(refuses("spin_us=-1", {"spin_us", "\"-1\""}));
  EXPECT_TRUE(refuses("piece_bytes=1.5M", {"piece_bytes", "\"1.5M\""}));
  EXPECT_TRUE(refuses("piece_bytes=0", {"from 8 to 64M"}));
  EXPECT_TRUE(refuses("inline_bytes=1M", {"at most 16K"}));
  EXPECT_TRUE(refuses("lane_bytes=100", {"a multiple of 64"}));
  EXPECT_TRUE(refuses("lane_bytes=1M", {"up to 256K"}));
  EXPECT_TRUE(refuses("interface=nonesuch0", {"\"nonesuch0\"", "lo"}));
  setenv("PLAIT_OPTIONS", "typo=1", 1);
  EXPECT_TRUE(refuses("", {"\"typo\" in PLAIT_OPTIONS"}));
  unsetenv("PLAIT_OPTIONS");
}

TEST(Options, AgreeHoweverTheyAreSpelled) {
  EXPECT_TRUE(RunRanks(3, [](GroupConfig config) {
    config.options = std::array{"piece_bytes=64k", "piece_bytes=64KiB,interface=lo",
                                "PIECE_BYTES=65536"}[config.rank];
    Group::Create(config).Barrier();
  }));
}

// Enough of a plugin for a group of one, with room for fields from a later version.
struct Table {
  plait_plugin plugin{
      .struct_size = sizeof(plait_plugin),
      .abi_major = PLAIT_ABI_MAJOR,
      .name = "built_in",
      .open = [](const plait_setup*, plait_transport** out) -> plait_status {
        *out = reinterpret_cast<plait_transport*>(out);
        return PLAIT_OK;
      },
      .close = [](plait_transport*) {},
      .post = [](plait_transport*, const plait_task* const*, uint64_t) {},
      .progress = [](plait_transport*) { return 0; },
      .abort = [](plait_transport*) {},
  };
  uint64_t later_field = 1;
};

// Each N is another entry point.
template <int N>
void Register(const std::function<void(plait_plugin&)>& adjust) {
  static Table table;
  adjust(table.plugin);
  Check(plait_backend_register(
      [](const plait_host*) -> const plait_plugin* { return &table.plugin; }));
}

TEST(Registry, TakesPluginsFromTheProgramWithOlderOrNewerTables) {
  EXPECT_EQ(Reap(Fork([] {
              Register<0>([](plait_plugin& table) { table.struct_size = sizeof(Table); });
              Register<1>([](plait_plugin& table) {
                table.name = "older";
                table.struct_size = offsetof(plait_plugin, probe);
                table.probe = []() -> plait_status { return PLAIT_ERROR_SYSTEM; };
              });
              Alone("Built_In").Barrier();
              Alone("older").Barrier();
              EXPECT_TRUE(FailsWith([] { Register<2>([](plait_plugin&) {}); }, PLAIT_ERROR_INVALID,
                                    {"registered as \"built_in\""}));
            })),
            0);
}

TEST(Registry, RefusesATableThatIsInvalid) {
  const auto refuses = [](const std::function<void(plait_plugin&)>& flaw, const char* words) {
    const auto adjust = [&](plait_plugin& table) { flaw(table = Table().plugin); };
    return FailsWith([&] { Register<3>(adjust); }, PLAIT_ERROR_UNAVAILABLE, {words});
  };
  EXPECT_TRUE(refuses([](plait_plugin& table) { table.post = nullptr; }, "post function is null"));
  EXPECT_TRUE(refuses([](plait_plugin& table) { table.name = "My Plugin"; }, "lower-case"));
  EXPECT_TRUE(refuses([](plait_plugin& table) { table.struct_size = 0; }, "struct_size is 0"));
  EXPECT_TRUE(
      refuses([](plait_plugin& table) { table.capabilities = PLAIT_CAPABILITY_PEER_ISOLATION; },
              "fail_peer"));
  EXPECT_TRUE(refuses(
      [](plait_plugin& table) { table.capabilities = PLAIT_CAPABILITY_SELF_CHECKING; }, "barrier"));
}

}  // namespace
}  // namespace plait::testing

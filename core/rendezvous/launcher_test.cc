#include "core/rendezvous/launcher.h"

#include <cstdlib>
#include <fstream>
#include <map>

#include "testing/harness/errors.h"

namespace plait::core {
namespace {

using testing::FailsWith;

using Variables = std::map<std::string, std::string>;

void SetOnly(const Variables& variables) {
  clearenv();
  for (const auto& [name, value] : variables) setenv(name.c_str(), value.c_str(), 1);
}

// "RANK/SIZE at HOST:PORT". Nothing is contacted.
std::string Read(const Variables& variables) {
  SetOnly(variables);
  const Launch launch = LaunchFromEnvironment();
  return Cat(launch.place.rank, "/", launch.place.size, " at ",
             StoreFromEnvironment(launch).ToString());
}

Variables operator+(Variables outer, const Variables& inner) {
  for (const auto& [name, value] : inner) outer[name] = value;
  return outer;
}

Variables Plain(const char* rank, const char* size) {
  return {{"RANK", rank}, {"WORLD_SIZE", size}, {"MASTER_ADDR", "pod"}, {"MASTER_PORT", "9"}};
}
Variables OpenMpi(const char* rank, const char* size) {
  return {{"OMPI_COMM_WORLD_RANK", rank},
          {"OMPI_COMM_WORLD_SIZE", size},
          {"OMPI_COMM_WORLD_LOCAL_SIZE", size},
          {"PMIX_NAMESPACE", "mpi"}};
}
Variables Slurm(const char* rank, const char* size) {
  return {{"SLURM_PROCID", rank},
          {"SLURM_STEP_NUM_TASKS", size},
          {"SLURM_STEP_NODELIST", "node"},
          {"SLURM_JOB_ID", "7"},
          {"SLURM_STEP_ID", "1"}};
}

TEST(Launcher, ReadsPlainVariables) {
  EXPECT_EQ(
      Read({{"RANK", " 1 "}, {"WORLD_SIZE", "2"}, {"MASTER_ADDR", "[::1]"}, {"MASTER_PORT", "99"}}),
      "1/2 at [::1]:99");
  EXPECT_EQ(Read({{"RANK", "0"}, {"WORLD_SIZE", "1"}}), "0/1 at 127.0.0.1:29500");
}

TEST(Launcher, LeavesTorchrunItsPort) {
  Variables torchrun{{"RANK", "3"},
                     {"WORLD_SIZE", "4"},
                     {"MASTER_ADDR", "head"},
                     {"MASTER_PORT", "29500"},
                     {"TORCHELASTIC_USE_AGENT_STORE", "True"},
                     {"SLURM_PROCID", "0"}};
  const std::string first = Read(torchrun);
  EXPECT_TRUE(first.starts_with("3/4 at head:")) << first;
  EXPECT_FALSE(first.ends_with(":29500"));
  torchrun["MASTER_PORT"] = "29501";
  EXPECT_NE(Read(torchrun), first);
  torchrun["TORCHELASTIC_USE_AGENT_STORE"] = "False";
  EXPECT_FALSE(Read(torchrun).ends_with(":29501")) << "PyTorch's rank 0 serves its store there";
  torchrun["PLAIT_STORE_PORT"] = "1234";
  EXPECT_EQ(Read(torchrun), "3/4 at head:1234");
}

TEST(Launcher, GivesEachOpenMpiJobItsOwnPort) {
  const auto job = [](const char* name) {
    return Read({{"OMPI_COMM_WORLD_RANK", "2"},
                 {"OMPI_COMM_WORLD_SIZE", "3"},
                 {"OMPI_COMM_WORLD_LOCAL_SIZE", "3"},
                 {"PMIX_NAMESPACE", name}});
  };
  EXPECT_TRUE(job("a").starts_with("2/3 at 127.0.0.1:"));
  EXPECT_NE(job("a"), job("b"));
}

TEST(Launcher, ReadsMpich) {
  EXPECT_EQ(Read({{"PMI_RANK", "1"}, {"PMI_SIZE", "2"}, {"MPI_LOCALNRANKS", "2"}}),
            "1/2 at 127.0.0.1:29500");
}

TEST(Launcher, FindsSlurmsFirstHost) {
  const Variables first_hosts{
      {"gpu[07-09,12],login", "gpu07"}, {"a,b", "a"}, {"r[1,2]n[03-04]-ib", "r1n03-ib"}};
  for (const auto& [list, host] : first_hosts) {
    const std::string place = Read({{"SLURM_PROCID", "5"},
                                    {"SLURM_NTASKS", "8"},
                                    {"SLURM_JOB_ID", "77"},
                                    {"SLURM_STEP_NODELIST", list}});
    EXPECT_TRUE(place.starts_with("5/8 at " + host + ":")) << place;
  }
}

TEST(Launcher, FindsRankZeroInSlurmsArbitraryLayout) {
  const Variables arbitrary = Slurm("0", "3") + Variables{{"SLURM_DISTRIBUTION", "arbitrary"},
                                                          {"SLURM_STEP_NODELIST", "n[1-2]"},
                                                          {"SLURM_STEP_TASKS_PER_NODE", "1,2"},
                                                          {"SLURMD_NODENAME", "n2"}};
  const std::string hostfile = ::testing::TempDir() + "hostfile";
  std::ofstream(hostfile) << "# The order of tasks.\n\nn2*2\nn1\n";
  EXPECT_TRUE(Read(arbitrary + Variables{{"SLURM_HOSTFILE", hostfile}}).starts_with("0/3 at n2:"));
  EXPECT_TRUE(Read(arbitrary + Variables{{"SLURMD_NODENAME", "n1"}}).starts_with("0/3 at n1:"));
  EXPECT_TRUE(FailsWith([&] { Read(arbitrary); }, PLAIT_ERROR_INVALID, {"set MASTER_ADDR=n2"}));
}

TEST(Launcher, TellsASlurmStepFromItsBatchScript) {
  Variables slurm{{"SLURM_PROCID", "0"}, {"SLURM_NTASKS", "8"}, {"SLURM_JOB_NODELIST", "a"}};
  SetOnly(slurm);
  EXPECT_FALSE(StartedByLauncher());
  for (const char* step : {"", "-5", "4294967291"}) {
    const Variables batch = slurm + Variables{{"SLURM_STEP_ID", step}};
    EXPECT_TRUE(FailsWith([&] { Read(batch); }, PLAIT_ERROR_INVALID, {"with srun"})) << step;
    EXPECT_TRUE(Read(batch + Variables{{"SLURM_NTASKS", "1"}}).starts_with("0/1 at 127.0.0.1"));
  }
  slurm.insert({{"SLURM_STEP_ID", "0"}, {"SLURM_STEP_NUM_TASKS", "4"}});
  EXPECT_TRUE(Read(slurm).starts_with("0/4 at a:"));
  EXPECT_TRUE(StartedByLauncher());
  setenv("SLURM_PTY_PORT", "1", 1);
  EXPECT_FALSE(StartedByLauncher());
  setenv("SLURM_STEP_ID", "1", 1);
  EXPECT_TRUE(StartedByLauncher()) << "a step inside that shell";
}

// No ancestor has any of these, so only the variables themselves can tell.
TEST(Launcher, TakesTheInnermostOfSeveral) {
  const Variables torchrun{{"TORCHELASTIC_RUN_ID", "run"}};
  EXPECT_EQ(Read(Plain("0", "1") + OpenMpi("1", "2")), "1/2 at 127.0.0.1:9");
  EXPECT_EQ(Read(Slurm("0", "1") + Plain("2", "3")), "2/3 at pod:9");
  EXPECT_TRUE(Read(Slurm("1", "2") + OpenMpi("5", "8")).starts_with("5/8"));
  EXPECT_TRUE(Read(OpenMpi("1", "2") + Plain("0", "1") + torchrun).starts_with("0/1"));
  EXPECT_TRUE(Read(Slurm("1", "2") + Plain("9", "16") + torchrun).starts_with("9/16"));
}

TEST(Launcher, SaysWhenTwoCannotBeReconciled) {
  EXPECT_TRUE(FailsWith([] { Read(Plain("1", "2") + OpenMpi("0", "8")); }, PLAIT_ERROR_INVALID,
                        {"RANK=1 WORLD_SIZE=2", "OMPI_COMM_WORLD_SIZE=8", "unset"}));
  EXPECT_TRUE(FailsWith([] { Read(Plain("0", "1") + Slurm("1", "2")); }, PLAIT_ERROR_INVALID,
                        {"SLURM_PROCID=1"}));
}

TEST(Launcher, NamesTheJobOnlyByALauncherThatStartedAllOfIt) {
  SetOnly(Slurm("1", "2") + Plain("1", "2"));
  EXPECT_EQ(LaunchFromEnvironment().job_id, "7.1");
  EXPECT_EQ(LaunchAt({1, 2}).job_id, "7.1");
  EXPECT_EQ(LaunchAt({1, 3}).job_id, "");
  SetOnly(Slurm("0", "1") + Plain("1", "2"));
  EXPECT_EQ(LaunchFromEnvironment().job_id, "") << "one element of a job array";
  setenv("PLAIT_JOB_ID", "mine", 1);
  EXPECT_EQ(LaunchFromEnvironment().job_id, "mine");
}

TEST(Launcher, TellsApartTorchrunsThatShareAnOuterLauncher) {
  const auto id = [](const char* port) {
    SetOnly(Plain("0", "2") + Variables{{"PLAIT_RUN_ID", "outer"},
                                        {"TORCHELASTIC_RUN_ID", "none"},
                                        {"MASTER_PORT", port}});
    return LaunchFromEnvironment().job_id;
  };
  EXPECT_NE(id("1"), id("2"));
}

TEST(Launcher, KeepsAJobOfOneHostOnLoopback) {
  EXPECT_EQ(Read(Plain("1", "2") + Variables{{"LOCAL_WORLD_SIZE", "2"}}), "1/2 at 127.0.0.1:9");
  EXPECT_EQ(Read(Plain("1", "2") + Variables{{"LOCAL_WORLD_SIZE", "1"}}), "1/2 at pod:9");
}

TEST(Launcher, MpirunUnderSlurmMeetsOnTheJobsFirstHost) {
  Variables rank{{"OMPI_COMM_WORLD_RANK", "1"},
                 {"OMPI_COMM_WORLD_SIZE", "3"},
                 {"PMIX_NAMESPACE", "job"},
                 {"SLURM_JOB_NODELIST", "n[1-3]"}};
  const std::string beside_mpirun = Read(rank);
  rank.insert({{"SLURM_STEP_NODELIST", "n[2-3]"}, {"SLURM_STEP_ID", "0"}});
  EXPECT_EQ(Read(rank), beside_mpirun);
}

TEST(Launcher, GivesEachSlurmStepItsOwnPortUnderPmi) {
  const auto step = [](const char* id) {
    return Read({{"PMI_RANK", "0"},
                 {"PMI_SIZE", "2"},
                 {"SLURM_STEP_NODELIST", "a"},
                 {"SLURM_STEP_ID", id}});
  };
  EXPECT_NE(step("0"), step("1"));
}

TEST(Launcher, NamesWhatIsMissingOrWrong) {
  const auto refuses = [](const Variables& variables, const char* words) {
    return FailsWith([&] { Read(variables); }, PLAIT_ERROR_INVALID, {words});
  };
  EXPECT_TRUE(refuses({}, "RANK is not set. Start the program with `plait run"));
  EXPECT_TRUE(refuses({{"RANK", "0"}}, "WORLD_SIZE is not set"));
  EXPECT_TRUE(refuses({{"RANK", "one"}, {"WORLD_SIZE", "2"}}, "RANK is \"one\""));
  EXPECT_TRUE(refuses({{"RANK", "2"}, {"WORLD_SIZE", "2"}}, "RANK is 2 but WORLD_SIZE is 2"));
  EXPECT_TRUE(refuses({{"RANK", "0"}, {"WORLD_SIZE", "2"}}, "MASTER_ADDR is not set"));
  EXPECT_TRUE(refuses({{"RANK", "0"}, {"WORLD_SIZE", "1"}, {"MASTER_PORT", "70000"}},
                      "MASTER_PORT is \"70000\""));
  EXPECT_TRUE(FailsWith([] { Read({{"RANK", "0"}, {"WORLD_SIZE", "9999999999"}}); },
                        PLAIT_ERROR_LIMIT, {"65536"}));
}

}  // namespace
}  // namespace plait::core

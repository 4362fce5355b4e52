#include "plugins/mpi/private_job.h"

#include <fcntl.h>
#include <poll.h>
#include <spawn.h>
#include <sys/stat.h>
#include <sys/wait.h>

#include <array>
#include <csignal>
#include <cstdlib>
#include <filesystem>
#include <fstream>
#include <future>
#include <string>

#include "plait/error.hpp"
#include "plugins/boundary/host.h"
#include "plugins/mpi/loopback.h"

namespace plait::mpi {
namespace {

using namespace plait::plugin;
using JobDirectory = std::array<char, 32>;

// Takes the directory, Open MPI's prefix, the size and the placeholder. It runs in the background
// so that the application has no child to reap, and prints only once mpirun has ended.
constexpr char kSupervisor[] = R"(
  trap "" PIPE
  (
    cd "$1" && HOME=${HOME:-$1} TMPDIR=$1 PMIX_MCA_gds=hash "${2:+$2/bin/}mpirun" -n "$3" \
      --host "localhost:$3" --bind-to none --allow-run-as-root --runtime-options recoverable \
      /bin/sh -c "$4" >log 2>&1
    cat "$1/log"
    rm -rf "$1"
  ) &
)";

// Every rank holds the lifeline, a FIFO, open for writing, so reading it ends with the last of
// them. Being a writer for a moment keeps the open from blocking if they have gone already.
constexpr char kPlaceholder[] = R"(
  exec 3<>lifeline 4<lifeline 3>&-
  env | grep ^PMIX_ >"$PMIX_RANK.new" && mv "$PMIX_RANK.new" "$PMIX_RANK" && exec cat <&4
)";

File HoldLifeline(const std::filesystem::path& directory) {
  return File(CheckErrno(open((directory / "lifeline").c_str(), O_RDWR | O_CLOEXEC),
                         "ranks that mpirun did not start must share one host and user"));
}

// Returns the descriptor on which mpirun asks for sockets. This confines the calling thread.
File SpawnSupervisor(const char* directory, int size, int output) {
  File requests = ConfineThisThread();
  const std::string count = std::to_string(size);
  const char* arguments[] = {"sh",           "-c",          kSupervisor,  "plait-mpi", directory,
                             PLAIT_MPI_ROOT, count.c_str(), kPlaceholder, nullptr};
  // Anything more could make mpirun take itself for a part of a launcher's job.
  std::vector<char*> variables;
  for (char** entry = environ; *entry; ++entry) {
    for (const char* name : {"PATH=", "HOME=", "LD_LIBRARY_PATH=", "OPAL_PREFIX="}) {
      if (std::string_view(*entry).starts_with(name)) variables.push_back(*entry);
    }
  }
  variables.push_back(nullptr);

  posix_spawn_file_actions_t files;
  posix_spawn_file_actions_init(&files);
  posix_spawn_file_actions_adddup2(&files, output, STDOUT_FILENO);
  posix_spawn_file_actions_adddup2(&files, output, STDERR_FILENO);
  posix_spawn_file_actions_addopen(&files, STDIN_FILENO, "/dev/null", O_RDONLY, 0);
  posix_spawn_file_actions_addclosefrom_np(&files, STDERR_FILENO + 1);
  posix_spawnattr_t attributes;
  posix_spawnattr_init(&attributes);
  sigset_t signals;
  sigemptyset(&signals);
  posix_spawnattr_setsigmask(&attributes, &signals);
  sigfillset(&signals);
  posix_spawnattr_setsigdefault(&attributes, &signals);
  // Open MPI ends a process that loses its mpirun, so that must not die with rank 0's group.
  posix_spawnattr_setflags(&attributes,
                           POSIX_SPAWN_SETSID | POSIX_SPAWN_SETSIGMASK | POSIX_SPAWN_SETSIGDEF);
  pid_t shell = 0;
  const int error = posix_spawn(&shell, "/bin/sh", &files, &attributes,
                                const_cast<char**>(arguments), variables.data());
  posix_spawnattr_destroy(&attributes);
  posix_spawn_file_actions_destroy(&files);
  if (error) throw std::system_error(error, std::generic_category(), "cannot start /bin/sh");
  TEMP_FAILURE_RETRY(waitpid(shell, nullptr, 0));
  return requests;
}

void AwaitPlaceholders(const plait_setup& setup, const std::filesystem::path& directory,
                       const File& requests, const File& output) {
  for (int rank = 0; rank < setup.size;) {
    if (std::filesystem::exists(directory / std::to_string(rank))) {
      ++rank;
      continue;
    }
    CheckHost(setup.check(&setup));
    pollfd waits[] = {{requests.get(), POLLIN}, {output.get(), POLLIN}};
    poll(waits, std::size(waits), kCheckPause.count());
    if (waits[0].revents & POLLIN) ServeSocket(requests);
    if (waits[1].revents) {
      char text[1024];
      int bytes = CheckErrno(read(output.get(), text, sizeof(text)), "mpirun failed");
      while (bytes > 0 && text[bytes - 1] == '\n') --bytes;
      throw Error(PLAIT_ERROR_UNAVAILABLE, std::string("mpirun failed: ").append(text, bytes));
    }
  }
}

// Returns the lifeline.
File StartPrivateJob(const plait_setup& setup, JobDirectory& name) {
  name = {"/dev/shm/plait-mpi-XXXXXX"};
  CheckErrno(mkdtemp(name.data()) ? 0 : -1, "cannot make a directory in /dev/shm");
  const std::filesystem::path directory = name.data();
  File lifeline, requests, output;
  try {
    CheckErrno(mkfifo((directory / "lifeline").c_str(), 0600), "mkfifo");
    lifeline = HoldLifeline(directory);
    int ends[2];
    CheckErrno(pipe2(ends, O_CLOEXEC), "pipe2");
    output = File(ends[0]);
    const File input(ends[1]);
    requests =
        std::async(std::launch::async, SpawnSupervisor, name.data(), setup.size, ends[1]).get();
  } catch (...) {
    std::filesystem::remove_all(directory);  // There is no supervisor to do it.
    throw;
  }
  AwaitPlaceholders(setup, directory, requests, output);
  return lifeline;
}

}  // namespace

PrivateJob JoinPrivateJob(const plait_setup& setup) {
  JobDirectory name{};
  File lifeline;
  if (setup.rank == 0) lifeline = StartPrivateJob(setup, name);
  const std::filesystem::path directory = AllgatherStructs(setup, name)[0].data();
  if (setup.rank != 0) lifeline = HoldLifeline(directory);

  // Shared memory alone, so that no rank listens. Single copy would read a dead peer's memory.
  Variables variables = {{"PMIX_MCA_psec", "native"},
                         {"OMPI_MCA_pml", "ob1"},
                         {"OMPI_MCA_btl", "self,sm"},
                         {"OMPI_MCA_smsc", "^cma,knem,xpmem"},
                         {"OMPI_MCA_osc", "sm"},
                         {"OMPI_MCA_coll", "basic,libnbc,self"},
                         {"OMPI_MCA_accelerator", "null"},
                         {"OMPI_MCA_btl_sm_backing_directory", directory},
                         {"OMPI_MCA_mpi_yield_when_idle", "0"}};
  if (!getenv("HOME")) variables["HOME"] = directory;  // Open MPI cannot start without one.
  std::ifstream file(directory / std::to_string(setup.rank));
  for (std::string key, value; std::getline(file, key, '=') && std::getline(file, value);) {
    variables[key] = value;
  }
  if (!variables.contains("PMIX_RANK")) throw Error(PLAIT_ERROR_SYSTEM, "mpirun has ended");
  // A process can start MPI only once, so none does until all can.
  AllgatherStructs(setup, setup.rank);
  lifeline.Release();
  return {variables, directory};
}

}  // namespace plait::mpi

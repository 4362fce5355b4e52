#include "plugins/nccl/library.h"

#include <dlfcn.h>
#include <unistd.h>

#include <cstdlib>
#include <vector>

#include "plait/error.hpp"
#include "plugins/boundary/own_directory.h"

namespace plait::nccl {
namespace {

// The abort in two steps (communicator.h) has been checked against the source from this version on.
constexpr int kOldestNccl = 22703;
constexpr int kFlags = RTLD_NOW | RTLD_LOCAL;
constexpr const char* kName = "libnccl.so.2";

// If Plait is a Python package: the copies that pip and conda install for its environment.
std::vector<std::string> PythonsCopies() {
  const std::string own = plugin::OwnDirectory();
  const size_t package = own.rfind("/plait/_native/");
  if (package == std::string::npos) return {};
  const std::string site = own.substr(0, package);
  std::vector<std::string> paths{site + "/nvidia/nccl/lib/" + kName};
  if (site.ends_with("/site-packages")) paths.push_back(site + "/../../" + kName);
  return paths;
}

// A copy that is in the process comes first, since two NCCLs on one device can deadlock. Python's
// comes before the system's, since a PyTorch that is imported later must take the same one.
void* OpenNccl() {
  if (void* loaded = dlopen(kName, kFlags | RTLD_NOLOAD)) return loaded;
  const char* const given = std::getenv("PLAIT_NCCL_ROOT");
  const bool chosen = given != nullptr && *given == '/';
  const std::string root = chosen ? given : PLAIT_NCCL_ROOT;
  std::vector<std::string> paths;
  if (!chosen) {
    paths = PythonsCopies();
    std::erase_if(paths, [](const std::string& path) { return access(path.c_str(), F_OK) != 0; });
    paths.emplace_back(kName);
  }
  if (!root.empty()) paths.insert(paths.end(), {root + "/lib/" + kName, root + "/lib64/" + kName});
  std::string first_problem;
  for (const std::string& path : paths) {
    if (void* library = dlopen(path.c_str(), kFlags)) return library;
    if (first_problem.empty()) first_problem = dlerror();
  }
  throw Error(PLAIT_ERROR_UNAVAILABLE,
              first_problem + "; install NCCL, or set PLAIT_NCCL_ROOT to its prefix");
}

template <typename Function>
void Find(void* library, const char* name, Function& function, bool optional = false) {
  function = reinterpret_cast<Function>(dlsym(library, name));
  if (function != nullptr || optional) return;
  throw Error(PLAIT_ERROR_UNAVAILABLE, std::string(dlerror()) + "; install a newer version");
}

// CUDA's header renames some functions, so the name is expanded before it is quoted.
#define PLAIT_QUOTE(name) #name
#define PLAIT_FIND(name) Find(library, PLAIT_QUOTE(name), lib.name);

void FindCuda() {
  void* const library = dlopen("libcuda.so.1", kFlags);
  if (library == nullptr) {
    throw Error(PLAIT_ERROR_UNAVAILABLE, "there is no NVIDIA driver (" + std::string(dlerror()) +
                                             "); it takes a machine with a GPU");
  }
  PLAIT_CUDA_FUNCTIONS(PLAIT_FIND)
  Find(library, "cuStreamGetCaptureInfo_v2", lib.get_capture_info);
  Find(library, "cuGraphAddDependencies", lib.add_dependencies);
  Check(lib.cuInit(0), "find a GPU");
}

void FindNccl() {
  const char* const blocking = std::getenv("NCCL_COMM_BLOCKING");
  if (blocking != nullptr && std::strtol(blocking, nullptr, 0) == 0 && *blocking != '\0') {
    throw Error(PLAIT_ERROR_UNAVAILABLE,
                "NCCL_COMM_BLOCKING is 0, so NCCL would start a thread for each call; unset it");
  }
  void* const library = OpenNccl();
  decltype(&ncclGetVersion) get_version = nullptr;
  Find(library, "ncclGetVersion", get_version);
  get_version(&lib.nccl_version);
  if (lib.nccl_version < kOldestNccl) {
    throw Error(PLAIT_ERROR_UNAVAILABLE, "this process has NCCL " + VersionText(lib.nccl_version) +
                                             "; use " + VersionText(kOldestNccl) + " or later");
  }
  PLAIT_NCCL_FUNCTIONS(PLAIT_FIND)
  Find(library, "ncclAlltoAll", lib.alltoall, true);
  Find(library, "ncclGather", lib.gather, true);
  Find(library, "ncclScatter", lib.scatter, true);
}

}  // namespace

// As std::call_once, which some C libraries cannot unwind.
void LoadCuda() { [[maybe_unused]] static const bool loaded = (FindCuda(), true); }
void LoadNccl() { [[maybe_unused]] static const bool loaded = (FindNccl(), true); }

std::string VersionText(int version) {
  const int unit = version < 10000 ? 1000 : 10000;
  return std::to_string(version / unit) + "." + std::to_string(version % unit / 100) + "." +
         std::to_string(version % 100);
}

CUstream StreamOf(void* stream) {
  if (stream == CU_STREAM_PER_THREAD) {
    throw Error(
        PLAIT_ERROR_INVALID,
        "cudaStreamPerThread is another stream on each of Plait's threads; create a stream");
  }
  return static_cast<CUstream>(stream);
}

void Check(CUresult result, const char* what) {
  if (result == CUDA_SUCCESS) return;
  const char* text = nullptr;
  lib.cuGetErrorString(result, &text);
  throw Error(result == CUDA_ERROR_OUT_OF_MEMORY ? PLAIT_ERROR_LIMIT : PLAIT_ERROR_SYSTEM,
              std::string("CUDA cannot ") + what + ": " +
                  (text != nullptr ? text : "error " + std::to_string(result)));
}

void Check(ncclResult_t result, const char* what) {
  if (result == ncclSuccess) return;
  const std::string detail = lib.ncclGetLastError(nullptr);
  const bool no_room = detail.find("out of memory") != std::string::npos;
  throw Error(result == ncclRemoteError ? PLAIT_ERROR_PEER_LOST
              : no_room                 ? PLAIT_ERROR_LIMIT
                                        : PLAIT_ERROR_SYSTEM,
              std::string("NCCL cannot ") + what + ": " + lib.ncclGetErrorString(result) +
                  (detail.empty() ? "" : ": " + detail));
}

}  // namespace plait::nccl

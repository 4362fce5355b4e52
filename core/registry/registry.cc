#include "core/registry/registry.h"

#include <dlfcn.h>
#include <elf.h>

#include <array>
#include <climits>
#include <cstdlib>
#include <cstring>
#include <filesystem>
#include <fstream>
#include <map>
#include <memory>
#include <mutex>

#include "core/os/descriptor.h"
#include "core/os/process.h"
#include "core/text/text.h"

namespace plait::core {
namespace {

namespace fs = std::filesystem;

constexpr std::string_view kPrefix = "libplait_";
constexpr std::string_view kSuffix = ".so";
constexpr const char* kWithinHosts = "shm";

struct Registry {
  std::map<plait_plugin_entry_function, std::unique_ptr<Backend>> by_entry;
  std::map<std::string, const Backend*> registered;
  // By name and search path. Cached, since a process that is out of descriptors cannot search.
  std::map<std::pair<std::string, std::vector<std::string>>, const Backend*> found;
  std::map<std::pair<const Backend*, const Backend*>, Backend> combined;
};

// The only way to reach the registry. The thread-safety analysis cannot follow its lock, which is
// recursive since a plugin's entry point may load another plugin.
class LockedRegistry {
 public:
  Registry* operator->() const {
    static auto* const registry = new Registry;
    return registry;
  }

 private:
  static inline std::recursive_mutex mutex_;
  std::lock_guard<std::recursive_mutex> lock_{mutex_};
};

const Backend& BackendOf(plait_plugin_entry_function entry, const std::string& path) {
  const LockedRegistry registry;
  std::unique_ptr<Backend>& backend = registry->by_entry[entry];
  if (!backend) backend = std::make_unique<Backend>(entry, path);
  return *backend;
}

// Resolved when the library loads, since its path may be relative and the directory may change.
std::array<char, PATH_MAX> core_path{};
[[gnu::constructor]] void FindCore() {
  Dl_info info{};
  if (dladdr(kWithinHosts, &info) == 0 || realpath(info.dli_fname, core_path.data()) == nullptr) {
    core_path = {};
  }
}

std::vector<std::string> SearchPath() {
  std::vector<std::string> directories = Split(Environment("PLAIT_PLUGIN_PATH").value_or(""), ':');
  if (const fs::path core = core_path.data(); !core.empty()) {
    directories.push_back(core.parent_path() / "plait");
    directories.push_back(core.parent_path());
  }
  return directories;
}

// By name; where two directories have one, the first wins.
std::map<std::string, fs::path> PluginFiles() {
  std::map<std::string, fs::path> files;
  for (const std::string& directory : SearchPath()) {
    std::error_code unreadable;
    for (const fs::path& path : fs::directory_iterator(directory, unreadable)) {
      const std::string file = path.filename();
      if (!file.starts_with(kPrefix) || !file.ends_with(kSuffix)) continue;
      files.emplace(Fold(path.stem().string().substr(kPrefix.size())), path);
    }
    if (errno = unreadable.value(); errno == EMFILE || errno == ENFILE) {
      FailWithErrno("cannot look for plugins in ", Quote(directory));
    }
  }
  return files;
}

// Whether `path` is an ELF file that ends before its segments do. Loading one raises SIGBUS.
bool IsTruncatedElf(const fs::path& path) {
  std::ifstream file(path, std::ios::binary);
  const auto read = [&](auto& into, uint64_t offset) {
    file.seekg(static_cast<std::streamoff>(offset));
    return file.read(reinterpret_cast<char*>(&into), sizeof(into)).good();
  };
  Elf64_Ehdr header{};
  if (!read(header, 0) || std::memcmp(header.e_ident, ELFMAG, SELFMAG) != 0 ||
      header.e_ident[EI_CLASS] != ELFCLASS64) {
    return false;
  }
  const uint64_t size = fs::file_size(path);
  for (uint64_t index = 0; index < header.e_phnum; ++index) {
    Elf64_Phdr segment{};
    if (!read(segment, header.e_phoff + index * header.e_phentsize)) return true;
    if (segment.p_type == PT_LOAD && segment.p_offset + segment.p_filesz > size) return true;
  }
  return false;
}

const Backend& LoadFile(const fs::path& given) {
  const std::string path = fs::absolute(given).lexically_normal();
  if (!fs::exists(path)) Fail(PLAIT_ERROR_NOT_FOUND, "there is no plugin file ", Quote(path));
  if (!fs::is_regular_file(path) || IsTruncatedElf(path)) {
    Fail(PLAIT_ERROR_UNAVAILABLE, "cannot load the plugin ", Quote(path),
         ": it is not a whole shared object; name the file, or copy or build it again");
  }
  // By its real path, from which it may find its own libraries.
  void* library = dlopen(fs::canonical(path).c_str(), RTLD_NOW | RTLD_LOCAL | RTLD_NODELETE);
  if (library == nullptr) {
    Fail(PLAIT_ERROR_UNAVAILABLE, "cannot load the plugin ", Quote(path), ": ", OrEmpty(dlerror()),
         "; it must be a shared object for this machine, with its own libraries installed");
  }
  void* entry = dlsym(library, "plait_plugin_entry");
  if (entry == nullptr) {
    Fail(PLAIT_ERROR_UNAVAILABLE, Quote(path),
         " is not a Plait plugin: it must export plait_plugin_entry, as plait/plugin.h declares");
  }
  return BackendOf(reinterpret_cast<plait_plugin_entry_function>(entry), path);
}

template <typename Predicate>
const Backend* FindLoadedDeviceBackend(Predicate matches) {
  const LockedRegistry registry;
  for (const auto& [entry, backend] : registry->by_entry) {
    if (backend && backend->Has(PLAIT_CAPABILITY_ON_DEVICE) && matches(*backend)) return &*backend;
  }
  return nullptr;
}

}  // namespace

const Backend& CombineWithShm(const Backend* inter_host) {
  const LockedRegistry registry;
  const Backend& intra_host = LoadBackend(kWithinHosts);
  if (inter_host != nullptr && (inter_host == &intra_host || inter_host->intra_host() != nullptr)) {
    Fail(PLAIT_ERROR_INVALID, Quote(Cat(kWithinHosts, "+", inter_host->name())),
         " is not a backend; after the plus, name one plugin that spans hosts, as in shm+ucx");
  }
  if (inter_host != nullptr && inter_host->Has(PLAIT_CAPABILITY_ON_DEVICE)) {
    Fail(PLAIT_ERROR_INVALID, Quote(Cat(kWithinHosts, "+", inter_host->name())),
         " is not a backend, since ", inter_host->name(),
         " moves only device memory; for both kinds of memory, use auto");
  }
  return registry->combined.try_emplace({&intra_host, inter_host}, intra_host, inter_host)
      .first->second;
}

const Backend* FindDeviceBackend(const plait_memory_provider* provider) {
  return FindLoadedDeviceBackend(
      [&](const Backend& backend) { return backend.provider() == provider; });
}

const Backend& LoadDeviceBackend(const std::string& name) {
  const Backend* found =
      FindLoadedDeviceBackend([&](const Backend& backend) { return backend.name() == name; });
  if (found == nullptr && ListBackends().contains(name)) found = &LoadBackend(name);
  if (found == nullptr || !found->Has(PLAIT_CAPABILITY_ON_DEVICE)) {
    Fail(PLAIT_ERROR_NOT_FOUND, "there is no device backend ", Quote(name),
         " here; load it before creating the group, or add its directory to PLAIT_PLUGIN_PATH");
  }
  return *found;
}

const Backend& LoadBackend(std::string_view backend) {
  const LockedRegistry registry;
  backend = Trim(backend);
  if (Fold(backend) == "auto") return CombineWithShm(nullptr);
  if (const size_t plus = backend.find('+');
      plus != std::string_view::npos && Fold(backend.substr(0, plus)) == kWithinHosts) {
    return CombineWithShm(&LoadBackend(backend.substr(plus + 1)));
  }
  if (backend.find('/') != std::string_view::npos || backend.ends_with(kSuffix)) {
    return LoadFile(backend);
  }
  const std::string name = Fold(backend);
  if (name.find('+') != std::string::npos) {
    Fail(PLAIT_ERROR_INVALID, Quote(backend),
         " is not a backend; two levels are written shm+NAME, with shm first");
  }
  if (const auto found = registry->registered.find(name); found != registry->registered.end()) {
    return *found->second;
  }
  const auto search = std::pair(name, SearchPath());
  if (const auto found = registry->found.find(search); found != registry->found.end()) {
    return *found->second;
  }
  const std::map<std::string, fs::path> files = PluginFiles();
  if (const auto file = files.find(name); file != files.end()) {
    return *registry->found.emplace(search, &LoadFile(file->second)).first->second;
  }
  const std::set<std::string> known = ListBackends();
  Fail(PLAIT_ERROR_NOT_FOUND, "unknown backend ", Quote(backend), ": there is no ", kPrefix, name,
       kSuffix, " in ", Join(SearchPath()), ". ",
       known.empty() ? "Add" : Cat("Choose from ", Join(known), ", or add"),
       " its directory to PLAIT_PLUGIN_PATH");
}

void RegisterBackend(plait_plugin_entry_function entry) {
  const LockedRegistry registry;
  const Backend& backend = BackendOf(entry, "");
  if (registry->registered.emplace(backend.name(), &backend).first->second != &backend) {
    Fail(PLAIT_ERROR_INVALID, "another backend is registered as ", Quote(backend.name()),
         "; give this one its own name");
  }
}

std::set<std::string> ListBackends() {
  const LockedRegistry registry;
  std::set<std::string> names;
  for (const auto& [name, backend] : registry->registered) names.insert(name);
  for (const auto& [name, path] : PluginFiles()) names.insert(name);
  return names;
}

}  // namespace plait::core

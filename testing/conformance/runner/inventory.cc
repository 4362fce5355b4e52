#include "testing/conformance/runner/inventory.h"

#include <link.h>
#include <sys/auxv.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <atomic>
#include <cstring>
#include <filesystem>
#include <fstream>
#include <set>
#include <span>

#include <sodium.h>

#include "tools/support/arguments.h"

// From the linker: the bounds of this program's own code.
// NOLINTNEXTLINE(bugprone-reserved-identifier, readability-identifier-naming)
extern "C" const char __executable_start[], etext[];

namespace plait::conformance {
namespace {

// Libraries may also read these without getenv: the loader does, and UCX walks the environment.
constexpr std::array kSteeringPrefixes{"plait_", "ucx_",  "nccl_",     "gloo_",         "ld_",
                                       "cuda_",  "fi_",   "ompi_mca_", "pmix_mca_",     "malloc_",
                                       "mlx5_",  "rocr_", "hip_",      "glibc_tunables"};

struct Variable {
  const char* entry;  // "NAME=value", as the process was given it.
  std::atomic<bool> was_read;
};

// Never freed, since libraries read variables until the process ends.
std::span<Variable> watched_variables;

// Takes no lock and allocates nothing, since an allocator or a signal handler may call it.
char* FindVariable(const char* name, const void* caller) {
  const size_t length = std::strlen(name);
  const bool by_the_suite = caller >= __executable_start && caller < etext;
  for (char** entry = environ; entry != nullptr && *entry != nullptr; ++entry) {
    if (std::strncmp(*entry, name, length) != 0 || (*entry)[length] != '=') continue;
    for (Variable& variable : watched_variables) {
      if (variable.entry == *entry && !by_the_suite) variable.was_read = true;
    }
    return *entry + length + 1;
  }
  return nullptr;
}

std::pair<std::string, std::string> NameAndValue(std::string_view entry) {
  const size_t equals = entry.find('=');
  return {std::string(entry.substr(0, equals)), std::string(entry.substr(equals + 1))};
}

std::string Hex(std::span<const uint8_t> bytes) {
  std::string text(2 * bytes.size() + 1, '\0');
  return sodium_bin2hex(text.data(), text.size(), bytes.data(), bytes.size());
}

std::string BuildId(const dl_phdr_info& library) {
  for (const ElfW(Phdr) & segment : std::span(library.dlpi_phdr, library.dlpi_phnum)) {
    if (segment.p_type != PT_NOTE) continue;
    const uint64_t alignment = std::max<uint64_t>(segment.p_align, 4);
    const auto align = [&](uint64_t at) { return (at + alignment - 1) / alignment * alignment; };
    // NOLINTNEXTLINE(performance-no-int-to-ptr)
    const auto* const notes = reinterpret_cast<const uint8_t*>(library.dlpi_addr + segment.p_vaddr);
    for (uint64_t at = 0; at + sizeof(ElfW(Nhdr)) <= segment.p_memsz;) {
      const auto& note = *reinterpret_cast<const ElfW(Nhdr)*>(notes + at);
      const uint64_t name = at + sizeof(note);
      const uint64_t contents = align(name + note.n_namesz);
      at = align(contents + note.n_descsz);
      if (at <= segment.p_memsz && note.n_type == NT_GNU_BUILD_ID && note.n_namesz == 4 &&
          std::memcmp(notes + name, "GNU", 4) == 0) {
        return Hex({notes + contents, note.n_descsz});
      }
    }
  }
  return "";
}

bool SteersByItsName(const std::string& name, const std::string& backend) {
  const std::string folded = tools::Fold(name);
  return (!backend.empty() && folded.starts_with(backend.substr(backend.find('+') + 1) + "_")) ||
         std::ranges::any_of(kSteeringPrefixes,
                             [&](const char* prefix) { return folded.starts_with(prefix); });
}

}  // namespace

void BeginWatchingVariables() {
  size_t count = 0;
  while (environ[count] != nullptr) ++count;
  auto* const variables = new Variable[count]();
  for (size_t i = 0; i < count; ++i) variables[i].entry = environ[i];
  watched_variables = {variables, count};
}

Inventory TakeInventory() {
  Inventory inventory;
  dl_iterate_phdr(
      [](dl_phdr_info* library, size_t /*size*/, void* found) {
        // The program itself and the kernel's vDSO have no path.
        if (std::strchr(library->dlpi_name, '/') == nullptr) return 0;
        static_cast<Inventory*>(found)->libraries[library->dlpi_name].build_id = BuildId(*library);
        return 0;
      },
      &inventory);
  for (const Variable& variable : watched_variables) {
    if (variable.was_read) inventory.variables.insert(NameAndValue(variable.entry));
  }
  return inventory;
}

Inventory UnreportedInventory(const Inventory& ranks, const std::string& backend,
                              const Secrets& secrets) {
  static std::set<std::string> given_libraries;
  static std::set<std::string> given_variables{"PLAIT_JOB_SECRET"};
  Inventory new_inventory;
  for (auto [path, library] : ranks.libraries) {
    if (!given_libraries.insert(path).second) continue;
    if (library.build_id.empty()) library.sha256 = HashOfFile(path);
    // The real file's name often has the library's version.
    std::error_code gone;
    const std::string real = std::filesystem::canonical(path, gone);
    new_inventory.libraries.emplace(secrets.Hide(gone ? path : real), library);
  }
  for (char** entry = environ; *entry != nullptr; ++entry) {
    const auto [name, value] = NameAndValue(*entry);
    const bool steers = ranks.variables.contains(name) || SteersByItsName(name, backend);
    if (steers && given_variables.insert(name).second) {
      new_inventory.variables[name] = secrets.HideValue(name, value);
    }
  }
  return new_inventory;
}

std::string HashOfFile(const std::string& path) {
  std::ifstream file(path);
  crypto_hash_sha256_state state;
  crypto_hash_sha256_init(&state);
  for (std::array<char, 65536> part; file.read(part.data(), part.size()).gcount() > 0;) {
    crypto_hash_sha256_update(&state, reinterpret_cast<const uint8_t*>(part.data()), file.gcount());
  }
  if (!file.eof()) return "";
  std::array<uint8_t, crypto_hash_sha256_BYTES> hash{};
  crypto_hash_sha256_final(&state, hash.data());
  return Hex(hash);
}

}  // namespace plait::conformance

// The program exports these, so every library that it loads calls them in place of the C library's.
// NOLINTBEGIN(readability-identifier-naming, readability-inconsistent-declaration-parameter-name)
extern "C" [[gnu::visibility("default"), gnu::noinline]] char* getenv(const char* name) noexcept {
  return plait::conformance::FindVariable(name, __builtin_return_address(0));
}

extern "C" [[gnu::visibility("default"), gnu::noinline]] char* secure_getenv(
    const char* name) noexcept {
  if (getauxval(AT_SECURE) != 0) return nullptr;
  return plait::conformance::FindVariable(name, __builtin_return_address(0));
}
// NOLINTEND(readability-identifier-naming, readability-inconsistent-declaration-parameter-name)

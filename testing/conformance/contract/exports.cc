// What the plugin's file exports and links.
#include <link.h>

#include <algorithm>
#include <fstream>

#include "testing/conformance/contract/loader.h"
#include "tools/support/backends.h"

namespace plait::conformance {
namespace {

class ElfFile {
 public:
  explicit ElfFile(const std::string& path) : file_(path) {
    const auto header = Read<ElfW(Ehdr)>(0, sizeof(ElfW(Ehdr))).at(0);
    sections_ = Read<ElfW(Shdr)>(header.e_shoff, header.e_shnum * sizeof(ElfW(Shdr)));
  }

  // Null if there is none.
  const ElfW(Shdr) * Section(uint32_t type) const {
    const auto found = std::ranges::find(sections_, type, &ElfW(Shdr)::sh_type);
    return found != sections_.end() ? &*found : nullptr;
  }

  template <typename Entry>
  std::vector<Entry> Entries(const ElfW(Shdr) & section) {
    return Read<Entry>(section.sh_offset, section.sh_size);
  }

  // The names that the section's entries refer to by offset.
  std::string Names(const ElfW(Shdr) & section) {
    const std::vector<char> bytes = Entries<char>(sections_.at(section.sh_link));
    return {bytes.begin(), bytes.end()};
  }

 private:
  template <typename Entry>
  std::vector<Entry> Read(uint64_t offset, uint64_t bytes) {
    std::vector<Entry> entries(bytes / sizeof(Entry));
    file_.seekg(static_cast<std::streamoff>(offset));
    if (!file_.read(reinterpret_cast<char*>(entries.data()),
                    static_cast<std::streamsize>(entries.size() * sizeof(Entry)))) {
      throw std::runtime_error("the plugin's file cannot be read as a shared object");
    }
    return entries;
  }

  std::ifstream file_;
  std::vector<ElfW(Shdr)> sections_;
};

// A compiler makes weak symbols for templates and inline functions, and some linkers add these.
bool IsAuthorsExport(const ElfW(Sym) & symbol, std::string_view name) {
  constexpr std::array kLinkers{"_init", "_fini", "_edata", "_end", "__bss_start"};
  return ELF64_ST_BIND(symbol.st_info) == STB_GLOBAL && symbol.st_shndx != SHN_ABS &&
         std::ranges::count(kLinkers, name) == 0;
}

CONTRACT_TEST(PLG_1, ExportsItsEntryAndLinksNothingOfPlait, 1, 0) {
  ElfFile file(rank.plugin_path());
  const auto* const symbols = file.Section(SHT_DYNSYM);
  const auto* const dynamic = file.Section(SHT_DYNAMIC);
  if (symbols == nullptr || dynamic == nullptr) return rank.Skip("its file has no section headers");
  const std::string names = file.Names(*symbols);
  std::vector<std::string> exports;
  for (const auto& symbol : file.Entries<ElfW(Sym)>(*symbols)) {
    const std::string name = &names.at(symbol.st_name);
    if (symbol.st_shndx == SHN_UNDEF) {
      EXPECT_FALSE(name.starts_with("plait_"))
          << "the plugin imports " << name << ", but may reach Plait only through plait_host";
    } else if (name != "plait_plugin_entry" && IsAuthorsExport(symbol, name)) {
      exports.push_back(name);
    }
  }
  exports.resize(std::min<size_t>(exports.size(), 5));
  EXPECT_TRUE(exports.empty())
      << "the plugin exports more than plait_plugin_entry, such as " << tools::Listing(exports)
      << ". Another library's symbols could take their place. Link it with the plugin.lds that "
         "`plait new` writes";
  for (const auto& entry : file.Entries<ElfW(Dyn)>(*dynamic)) {
    if (entry.d_tag != DT_NEEDED) continue;
    const std::string library = &names.at(entry.d_un.d_val);
    EXPECT_TRUE(library.find("libplait.so") == std::string::npos) << "the plugin links " << library;
  }
}

}  // namespace
}  // namespace plait::conformance

#include "core/operation/traits.h"
#include "core/text/text.h"

namespace plait::core {
namespace {

template <typename Visitor>
auto VisitTable(plait_vocabulary vocabulary, Visitor visit) {
  switch (vocabulary) {
    case PLAIT_STATUSES:
      return visit(kStatuses, "status");
    case PLAIT_TYPES:
      return visit(kTypes, "type");
    case PLAIT_REDUCTIONS:
      return visit(kReductions, "reduction");
    case PLAIT_KINDS:
      return visit(kKinds, "operation");
    default:
      Fail(PLAIT_ERROR_INVALID, "unknown vocabulary ", vocabulary, "; use one such as PLAIT_TYPES");
  }
}

}  // namespace

const char* FormatName(plait_vocabulary vocabulary, int32_t value) {
  return VisitTable(vocabulary, [&](const auto& table, const char* /*noun*/) {
    return Has(table, value) ? table[value].name : nullptr;
  });
}

int32_t ParseName(plait_vocabulary vocabulary, std::string_view name) {
  return VisitTable(vocabulary, [&](const auto& table, const char* noun) {
    std::vector<const char*> known;
    for (int32_t value = 0; value < std::ssize(table); ++value) {
      if (!Has(table, value)) continue;
      if (Fold(name) == table[value].name) return value;
      known.push_back(table[value].name);
    }
    Fail(PLAIT_ERROR_NOT_FOUND, "unknown ", noun, " ", Quote(name), "; choose from ", Join(known));
  });
}

}  // namespace plait::core

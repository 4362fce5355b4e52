#include "core/group/setup.h"

#include <utility>

#include "core/abi/guard.h"

namespace plait::core {

Setup::Setup(const Options& group_options, Membership& group_membership, std::span<const int> among,
             const Deadline& limit)
    : plait_setup{
          sizeof(plait_setup),
          static_cast<int>(std::ranges::find(among, group_membership.rank()) - among.begin()),
          static_cast<int>(among.size())},
      options(group_options),
      membership(group_membership),
      ranks(among),
      deadline(limit),
      host(membership.mesh()->hub().address().host_port().host) {
  address = host.c_str();
  option_text = [](const plait_setup* self, const char* name) {
    return Of(self).options.Text(OrEmpty(name));
  };
  option_number = [](const plait_setup* self, const char* name) {
    return Of(self).options.Number(OrEmpty(name));
  };
  check = [](const plait_setup* self) {
    return Guard([&] { Of(self).membership.CheckCreation(Of(self).deadline); });
  };
  allgather = [](const plait_setup* self, const void* blob, uint64_t bytes, plait_sink sink,
                 void* context) {
    return Guard([&] {
      std::string own(std::string_view(static_cast<const char*>(blob), bytes));
      for (const std::string& each :
           Of(self).membership.AllgatherAmong(Of(self).ranks, std::move(own), Of(self).deadline)) {
        if (sink != nullptr) sink(context, each.data(), each.size());
      }
    });
  };
}

}  // namespace plait::core

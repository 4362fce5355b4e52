#include "plugins/ucx/partners.h"

#include <algorithm>
#include <set>

#include <gtest/gtest.h>

namespace plait::ucx {
namespace {

struct Coverage {
  size_t pairs_of_hosts;
  size_t most_partners;
};

// Also checks what holds for every layout.
Coverage Cover(const std::vector<int>& ranks_by_host) {
  std::vector<std::string> hosts;
  for (size_t host = 0; host < ranks_by_host.size(); ++host) {
    hosts.insert(hosts.end(), ranks_by_host[host], std::to_string(host));
  }
  std::vector<std::vector<int>> partners(hosts.size());
  for (int rank = 0; rank < std::ssize(hosts); ++rank) partners[rank] = PartnersOf(rank, hosts);
  std::set<std::pair<std::string, std::string>> pairs;
  size_t most = 0;
  for (int rank = 0; rank < std::ssize(hosts); ++rank) {
    EXPECT_FALSE(partners[rank].empty()) << rank;
    most = std::max(most, partners[rank].size());
    for (const int partner : partners[rank]) {
      EXPECT_NE(hosts[rank], hosts[partner]);
      EXPECT_EQ(std::ranges::count(partners[partner], rank), 1) << rank << " and " << partner;
      pairs.insert(std::minmax(hosts[rank], hosts[partner]));
    }
  }
  return {pairs.size(), most};
}

TEST(Partners, JoinEveryTwoHosts) {
  EXPECT_EQ(Cover({1, 1}).pairs_of_hosts, 1);
  EXPECT_EQ(Cover({1, 5, 2, 3, 1, 4, 2}).pairs_of_hosts, 21);
  const Coverage large = Cover(std::vector(16, 64));
  EXPECT_EQ(large.pairs_of_hosts, 120);
  EXPECT_LE(large.most_partners, 4);
}

TEST(Partners, StayFewAmongManySmallHosts) {
  EXPECT_LE(Cover(std::vector(256, 1)).most_partners, 16);
}

}  // namespace
}  // namespace plait::ucx

#include "core/net/secret.h"

#include <sys/stat.h>

#include <cstdlib>
#include <filesystem>
#include <fstream>

#include "testing/harness/errors.h"
#include "testing/harness/ranks.h"

namespace plait::core {
namespace {

using testing::FailsWith;

class KeyFile : public ::testing::Test {
 protected:
  KeyFile() {
    std::filesystem::create_directory(home);
    setenv("HOME", home.c_str(), 1);
    unsetenv("PLAIT_JOB_SECRET");
  }

  void Write(const std::string& text, mode_t mode = 0600) const {
    std::filesystem::create_directory(home + "/.plait");
    std::ofstream(path) << text;
    chmod(path.c_str(), mode);
  }

  const std::string home = testing::FreshPath();
  const std::string path = home + "/.plait/secret";
};

TEST_F(KeyFile, IsMadeOnlyForTheNetwork) {
  EXPECT_EQ(Secret().For(LinkKind::kUnix), "");
  EXPECT_NE(Secret().For(LinkKind::kLoopback), Secret().For(LinkKind::kLoopback));
  EXPECT_TRUE(std::filesystem::is_empty(home));
  const std::string key = Secret().For(LinkKind::kNetwork);
  EXPECT_GT(key.size(), 48U);
  EXPECT_EQ(Secret().For(LinkKind::kLoopback), key);
  using std::filesystem::perms;
  EXPECT_EQ(std::filesystem::status(path).permissions(), perms::owner_read | perms::owner_write);
}

TEST_F(KeyFile, IsTheSameForAllThatMakeItAtOnce) {
  std::vector<pid_t> makers;
  for (int i = 0; i < 16; ++i) {
    makers.push_back(testing::Fork([&] {
      std::ofstream(home + "/" + std::to_string(i)) << Secret().For(LinkKind::kNetwork);
    }));
  }
  for (int i = 0; i < 16; ++i) {
    EXPECT_EQ(testing::Reap(makers[i]), 0);
    std::string key;
    std::getline(std::ifstream(home + "/" + std::to_string(i)), key);
    EXPECT_EQ(key, Secret().For(LinkKind::kNetwork));
  }
  EXPECT_EQ(std::distance(std::filesystem::directory_iterator(home + "/.plait"), {}), 1);
}

TEST_F(KeyFile, ReadsTheSameHoweverItWasSaved) {
  for (const char* text : {"key", "key\n", " key\r\n\r\n", "\xEF\xBB\xBFkey\r\n"}) {
    Write(text);
    EXPECT_EQ(Secret().For(LinkKind::kNetwork), "key");
  }
}

TEST_F(KeyFile, YieldsToTheVariableAndToTheOption) {
  Write("key");
  setenv("PLAIT_JOB_SECRET", "given", 1);
  EXPECT_EQ(Secret().For(LinkKind::kNetwork), "given");
  EXPECT_EQ(Secret(false).For(LinkKind::kNetwork), "");
}

TEST_F(KeyFile, IsRefusedIfItIsNoSecret) {
  const auto use = [] { Secret().For(LinkKind::kNetwork); };
  Write("key", 0644);
  EXPECT_TRUE(FailsWith(use, PLAIT_ERROR_INVALID, {path, "chmod 600"}));
  Write("\n");
  EXPECT_TRUE(FailsWith(use, PLAIT_ERROR_INVALID, {path, "is empty"}));
  std::filesystem::remove(path);
  std::filesystem::create_symlink("absent", path);
  EXPECT_TRUE(FailsWith(use, PLAIT_ERROR_INVALID, {path, "leads nowhere"}));
  setenv("HOME", "/dev/null", 1);
  EXPECT_TRUE(FailsWith(use, PLAIT_ERROR_SYSTEM, {"/dev/null/.plait", "PLAIT_JOB_SECRET"}));
}

}  // namespace
}  // namespace plait::core

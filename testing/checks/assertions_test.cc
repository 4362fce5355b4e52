#include <cassert>

#include <gtest/gtest.h>

TEST(Assertions, AreOnInThisConfiguration) { EXPECT_DEATH(assert(false), "Assertion"); }

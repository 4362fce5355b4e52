// Takes the place of a program whose library the build did not find.
#include <cstdio>

int main() {
  std::fputs(PLAIT_MISSING "\n", stderr);
  return 2;
}

/* together PLUGIN...: uses them all at once, in one process. STORE has the store's URL. */
#include <stdio.h>
#include <stdlib.h>

#include "plait/plait.h"

int main(int argc, char** argv) {
  for (int i = 1; i < argc; ++i) {
    const plait_group_config config = {
        .struct_size = sizeof(config), .backend = argv[i], .rendezvous = getenv("STORE")};
    plait_backend_info info = {.struct_size = sizeof(info)};
    plait_group* group = NULL;
    int32_t sum = i;
    const plait_op op = {sizeof(op), PLAIT_ALLREDUCE, &sum, &sum, 1, PLAIT_INT32};
    if (plait_backend_describe(argv[i], &info) != PLAIT_OK ||
        plait_group_create(&config, &group) != PLAIT_OK ||
        plait_group_run(group, &op, NULL) != PLAIT_OK) {
      puts(plait_error_message());
      return 1;
    }
    printf("%s, for ABI %d.%d, sums to %d\n", info.version, info.abi_major, info.abi_minor, sum);
  }
  return 0;
}

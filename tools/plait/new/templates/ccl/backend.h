/* What plugin.c and provider.c share. */
#ifndef BACKEND_H_
#define BACKEND_H_

#include "ccl.h"
#include "plait/plugin.h"

extern const plait_host* host;
extern const plait_memory_provider provider;

/* Gives the core the reason for a failure. */
static inline plait_status check(cclResult result) {
  if (result == cclSuccess) return PLAIT_OK;
  return host->fail(result == cclOutOfMemory ? PLAIT_ERROR_LIMIT : PLAIT_ERROR_SYSTEM,
                    cclGetErrorString(result));
}

#endif /* BACKEND_H_ */

/* An NCCL-like library and its device runtime. This one is SIMULATED: put yours in its place, and
 * delete simulated_ccl.cc and testing/. */
#ifndef CCL_H_
#define CCL_H_

#include <stddef.h>

#ifdef __cplusplus
extern "C" {
#endif

typedef enum { cclSuccess, cclInProgress, cclOutOfMemory, cclAborted, cclLengthsDiffer } cclResult;

const char* cclGetErrorString(cclResult result);

/* ---- The runtime. Streams and events belong to the thread's device. ------------------------- */

typedef void* cclStream; /* Null is the device's default. */
typedef void* cclEvent;

cclResult cclGetDeviceCount(int* count);
const char* cclGetDeviceName(int device);
cclResult cclGetDevice(int* device); /* -1 if the thread has set none. */
cclResult cclSetDevice(int device);
cclResult cclMalloc(void** memory, size_t bytes);
cclResult cclMallocHost(void** memory, size_t bytes);
cclResult cclFree(void* memory); /* Either kind. */
cclResult cclMemcpyAsync(void* to, const void* from, size_t bytes, cclStream stream);
cclResult cclStreamCreate(cclStream* stream);
cclResult cclStreamDestroy(cclStream stream);
cclResult cclStreamWaitEvent(cclStream stream, cclEvent event);
cclResult cclEventCreate(cclEvent* event);
cclResult cclEventDestroy(cclEvent event);
cclResult cclEventRecord(cclEvent event, cclStream stream);
cclResult cclEventQuery(cclEvent event);

/* ---- Communication. A communicator's kernels run in the order of their calls. --------------- */

typedef struct cclComm cclComm;
typedef struct {
  char internal[64];
} cclUniqueId;

cclResult cclGetUniqueId(cclUniqueId* id);
/* Connects in the background, while the state is cclInProgress. */
cclResult cclCommInit(cclComm** comm, int size, cclUniqueId id, int rank);
cclResult cclCommGetState(cclComm* comm);
/* From any thread. Ends the kernels, and may end a peer's as if its data had come. */
void cclCommAbort(cclComm* comm);
void cclCommDestroy(cclComm* comm);

cclResult cclAllReduceFloatSum(const float* input, float* output, size_t count, cclComm* comm,
                               cclStream stream);
/* Sends and receives are matched in order, and must have equal lengths. They start together, at
 * the next cclGroupEnd. */
cclResult cclSend(const void* input, size_t bytes, int peer, cclComm* comm, cclStream stream);
cclResult cclRecv(void* output, size_t bytes, int peer, cclComm* comm, cclStream stream);
cclResult cclGroupEnd(cclComm* comm);

#ifdef __cplusplus
}
#endif

#endif /* CCL_H_ */

/* Defining these against HIP's own header makes the C compiler check their prototypes. */
#include <hip/hip_runtime_api.h>

#include "record.h"

const char *hipGetErrorString(hipError_t error) { return "mock failure"; }

hipError_t hipModuleLoadData(hipModule_t *module, const void *image) {
  *module = (hipModule_t)0x1100000011;
  return memcmp(image, "\177ELF", 4) ? hipErrorInvalidImage : hipSuccess;
}

hipError_t hipModuleGetFunction(hipFunction_t *function, hipModule_t module, const char *name) {
  strcpy(seen.symbol, name);
  *function = (hipFunction_t)0x2200000022;
  return module == (hipModule_t)0x1100000011 ? hipSuccess : hipErrorInvalidHandle;
}

hipError_t hipModuleLaunchKernel(hipFunction_t function, unsigned gx, unsigned gy, unsigned gz, unsigned bx,
                                 unsigned by, unsigned bz, unsigned shared_bytes, hipStream_t stream,
                                 void **parameters, void **extra) {
  unsigned sizes[] = {gx, gy, gz, bx, by, bz, shared_bytes};
  memcpy(&seen, sizes, sizeof sizes);
  seen.stream = stream, seen.cooperative = 0;
  if (function != (hipFunction_t)0x2200000022 || parameters || gx == 13131) return hipErrorInvalidValue;
  return note_parameters(extra, HIP_LAUNCH_PARAM_BUFFER_POINTER, HIP_LAUNCH_PARAM_BUFFER_SIZE, HIP_LAUNCH_PARAM_END);
}

/* ROCm declares this one from 5.5. */
hipError_t hipModuleLaunchCooperativeKernel(hipFunction_t function, unsigned gx, unsigned gy, unsigned gz, unsigned bx,
                                            unsigned by, unsigned bz, unsigned shared_bytes, hipStream_t stream,
                                            void **parameters) {
  unsigned sizes[] = {gx, gy, gz, bx, by, bz, shared_bytes};
  memcpy(&seen, sizes, sizeof sizes);
  seen.stream = stream, seen.cooperative = 1, seen.listing = parameters, seen.launches++;
  return function == (hipFunction_t)0x2200000022 && parameters ? hipSuccess : hipErrorInvalidValue;
}

hipError_t hipModuleOccupancyMaxActiveBlocksPerMultiprocessor(int *blocks, hipFunction_t function, int threads,
                                                              size_t shared_bytes) {
  *blocks = blocks_that_fit(threads, shared_bytes);
  return function == (hipFunction_t)0x2200000022 ? hipSuccess : hipErrorInvalidHandle;
}

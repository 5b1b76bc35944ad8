/* Five GPUs of different generations, so that choosing between them can be tested on a machine with none. */
#include <cuda.h>

#include "record.h"

static _Thread_local CUcontext current;
int driver_version = 12010;

CUresult cuInit(unsigned flags) { return CUDA_SUCCESS; }
CUresult cuDriverGetVersion(int *version) { return *version = driver_version, CUDA_SUCCESS; }
CUresult cuDeviceGet(CUdevice *device, int index) { return *device = index, CUDA_SUCCESS; }
CUresult cuGetErrorString(CUresult error, const char **text) { return *text = "mock failure", CUDA_SUCCESS; }
CUresult cuCtxPushCurrent(CUcontext context) { return current = context, CUDA_SUCCESS; }
CUresult cuCtxPopCurrent(CUcontext *context) { return *context = current, current = NULL, CUDA_SUCCESS; }

CUresult cuDevicePrimaryCtxRetain(CUcontext *context, CUdevice device) {
  return *context = (CUcontext)(0x3300000000 + device), CUDA_SUCCESS;
}

CUresult cuDeviceGetAttribute(int *value, CUdevice_attribute attribute, CUdevice device) {
  static const int capabilities[][2] = {{6, 1}, {9, 0}, {8, 9}, {12, 0}, {7, 5}};
  if (attribute == CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK_OPTIN)
    return *value = (device == 1 ? 227 : 99) << 10, CUDA_SUCCESS;
  *value = capabilities[device][attribute == CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR];
  return CUDA_SUCCESS;
}

CUresult cuModuleLoadData(CUmodule *module, const void *image) {
  *module = (CUmodule)current;
  return memcmp(image, "\177ELF", 4) ? CUDA_ERROR_INVALID_IMAGE : CUDA_SUCCESS;
}

CUresult cuModuleGetFunction(CUfunction *function, CUmodule module, const char *name) {
  return strcpy(seen.symbol, name), *function = (CUfunction)module, CUDA_SUCCESS;
}

CUresult cuFuncSetAttribute(CUfunction function, CUfunction_attribute attribute, int value) {
  return attribute == CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES ? CUDA_SUCCESS : CUDA_ERROR_INVALID_VALUE;
}

CUresult cuTensorMapEncodeTiled(CUtensorMap *map, CUtensorMapDataType type, cuuint32_t rank, void *address,
                                const cuuint64_t *sizes, const cuuint64_t *strides, const cuuint32_t *box,
                                const cuuint32_t *steps, CUtensorMapInterleave interleave, CUtensorMapSwizzle swizzle,
                                CUtensorMapL2promotion promotion, CUtensorMapFloatOOBfill fill) {
  if ((size_t)map % 64 || !current) return CUDA_ERROR_INVALID_VALUE;
  return map->opaque[0] = (cuuint64_t)address, seen.encodings++, CUDA_SUCCESS;
}

CUresult cuLaunchKernelEx(const CUlaunchConfig *config, CUfunction function, void **parameters, void **extra) {
  unsigned sizes[] = {config->gridDimX,  config->gridDimY,  config->gridDimZ,      config->blockDimX,
                      config->blockDimY, config->blockDimZ, config->sharedMemBytes};
  if ((CUcontext)function != current) return CUDA_ERROR_INVALID_CONTEXT;
  if (!parameters == !extra || config->gridDimX == 13131) return CUDA_ERROR_INVALID_VALUE;
  memcpy(&seen, sizes, sizeof sizes);
  seen.stream = config->hStream, seen.context = current;
  seen.dependent = config->numAttrs == 1 &&
                   config->attrs->id == CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION &&
                   config->attrs->value.programmaticStreamSerializationAllowed == 1;
  if ((seen.listing = parameters)) return seen.launches++, CUDA_SUCCESS;
  return note_parameters(extra, CU_LAUNCH_PARAM_BUFFER_POINTER, CU_LAUNCH_PARAM_BUFFER_SIZE, CU_LAUNCH_PARAM_END);
}
